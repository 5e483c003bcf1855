"""What Chat Completions and Completions share: numbered choices, and a stream of chunks with the usage last."""

from abc import abstractmethod
from collections.abc import AsyncIterator, Iterable
from typing import ClassVar

from pydantic import Field

from preheat.api.body import Json, WireModel, aliases
from preheat.api.errors import openai_error
from preheat.api.generation_fields import GenerationBody, OutputFormat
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
    max_completion_tokens: int | None = Field(None, ge=0)
    max_tokens: int | None = Field(None, ge=0, description="Zero only warms the cache.")
    n_predict: int | None = Field(None, validation_alias=aliases("n_predict max_new_tokens"))
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream_options: StreamOptions = StreamOptions()
    response_format: OutputFormat = OutputFormat()

    def choice_options(self, tenant: str, top_logprobs: int | None, default_max_tokens: int = -1) -> Json:
        limits = (self.max_completion_tokens, self.max_tokens, self.n_predict, default_max_tokens)
        max_tokens = next(limit for limit in limits if limit is not None)
        options = self.common_options(tenant, self.response_format.neutral("response_format"), top_logprobs)
        return options | {"max_tokens": max_tokens if max_tokens >= 0 else None, "num_choices": self.n}


class ChoicesReply(Reply):
    names_events = False
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: ChoicesBody, completion: Completion, model: ServedModel) -> None:
        super().__init__(completion)
        self.tokenizer, self._streams_usage = model.tokenizer, body.stream_options.include_usage
        kind = self.chunk_object if body.stream else self.whole_object
        self._envelope: Json = {"id": self.id, "object": kind, "created": self.created_at, "model": model.name}

    @abstractmethod
    def whole_choice(self, index: int, output: Output) -> Json: ...

    @abstractmethod
    def changes(self, delta: Delta) -> list[Json]:
        """Each is the choice of one chunk."""

    def openings(self) -> list[Json]:
        return []

    def receipt(self, assessment: Assessment) -> Json:
        return completion_receipt(assessment)

    async def whole(self, assessment: Assessment) -> Json:
        outputs = self.completion.outputs
        choices = lazy_map(lambda index: self.whole_choice(index, outputs[index]), range(len(outputs)), batch_size=1)
        return self._envelope | {"choices": choices} | self.receipt(assessment)

    async def events(self) -> AsyncIterator[Iterable[Json]]:
        envelope = self._envelope | ({"usage": None} if self._streams_usage else {})
        yield [envelope | {"choices": [choice]} for choice in self.openings()]
        async for deltas in self.completion.deltas():
            yield (envelope | {"choices": [choice]} for delta in deltas for choice in self.changes(delta))
        assessment = await self.completion.settle()
        if self._streams_usage:
            yield [envelope | {"choices": []} | self.receipt(assessment)]

    def failure(self, error: RequestError) -> Json:
        return openai_error(error)
