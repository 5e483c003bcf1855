"""What Chat Completions and Completions share: numbered choices, and a stream of chunks with the usage last."""

from abc import abstractmethod
from array import array
from collections.abc import AsyncIterator, Iterable
from typing import ClassVar

from pydantic import Field

from preheat.api.body import Json, WireModel, aliases
from preheat.api.errors import openai_error
from preheat.api.generation_fields import GenerationBody
from preheat.api.json_writer import lazy_map
from preheat.api.replies import Reply
from preheat.api.usage import completion_receipt
from preheat.chat.assessment import Assessment
from preheat.chat.completion import Completion
from preheat.chat.output import Delta, Ending, Output
from preheat.chat.served_model import ServedModel
from preheat.errors import RequestError

MAX_CHOICES = 128
FINISH_REASONS: dict[Ending | None, str | None] = {
    "stop": "stop",
    "stop_string": "stop",
    "calls": "tool_calls",
    "max_tokens": "length",
    "context": "length",
    None: None,
}


class StreamOptions(WireModel):
    include_usage: bool = False


class ChoicesBody(GenerationBody):
    n: int = Field(1, ge=1, le=MAX_CHOICES, validation_alias=aliases("n n_cmpl"))
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    return_prompt_token_ids: bool = False
    return_tokens: bool = False
    return_tokens_as_token_ids: bool = False

    @property
    def returns_token_ids(self) -> bool:
        return self.return_token_ids or self.return_prompt_token_ids or self.return_tokens

    def choice_options(self, tenant: str, top_logprobs: int | None) -> Json:
        options = self.common_options(tenant, top_logprobs=top_logprobs)
        return options | {"num_choices": self.n, "returns_token_ids": self.returns_token_ids}


class ChoicesReply(Reply):
    names_events = False
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: ChoicesBody, completion: Completion, model: ServedModel) -> None:
        super().__init__(completion)
        self.tokenizer = model.tokenizer
        self._streams_usage = body.stream_options.include_usage
        kind = self.chunk_object if body.stream else self.whole_object
        self._envelope: Json = {"id": self.id, "object": kind, "created": self.created_at, "model": model.name}
        self._returns_token_ids = body.returns_token_ids

    @abstractmethod
    def whole_choice(self, index: int, output: Output) -> Json: ...

    @abstractmethod
    def changes(self, delta: Delta) -> list[Json]:
        """Each is the choice of one chunk."""

    def openings(self) -> list[Json]:
        return []

    def preamble(self) -> Json:
        """The fields that a stream has in its first chunk only."""
        return self.caveats

    def token_ids(self, token_ids: "array[int]", key: str = "token_ids") -> Json:
        if self._returns_token_ids:
            return {key: lazy_map(int, token_ids, batch_size=4096)}
        return {}

    def receipt(self, assessment: Assessment) -> Json:
        return completion_receipt(assessment)

    async def whole(self, assessment: Assessment) -> Json:
        outputs = self.completion.outputs
        choices = lazy_map(lambda index: self.whole_choice(index, outputs[index]), range(len(outputs)), batch_size=1)
        return self._envelope | self.preamble() | {"choices": choices} | self.receipt(assessment)

    async def events(self) -> AsyncIterator[Iterable[Json]]:
        envelope = self._envelope | ({"usage": None} if self._streams_usage else {})
        preamble = self.preamble()

        def chunk(choice: Json) -> Json:
            fields = envelope | preamble | {"choices": [choice]}
            preamble.clear()
            return fields

        yield list(map(chunk, self.openings()))
        async for deltas in self.completion.deltas():
            yield (chunk(choice) for delta in deltas for choice in self.changes(delta))
        assessment = await self.completion.settle()
        if self._streams_usage:
            yield [envelope | {"choices": []} | self.receipt(assessment)]

    def failure(self, error: RequestError) -> Json:
        return openai_error(error)
