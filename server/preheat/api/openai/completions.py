"""POST /v1/completions: text or token ids in, with no template."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from preheat.api.body import Json, aliases, invalid
from preheat.api.json_writer import Items, LazyList, lazy_map
from preheat.api.openai.choices import FINISH_REASONS, ChoicesBody, ChoicesReply
from preheat.api.openai.logprobs import LOWEST_LOGPROB, id_name
from preheat.api.sampling_fields import Heat
from preheat.chat.completion import Completion, Run
from preheat.chat.output import Delta, Output
from preheat.chat.request import ChatRequest
from preheat.chat.scored_tokens import ScoredToken
from preheat.chat.served_model import ServedModel
from preheat_model.sampling.params import MAX_TOP_LOGPROBS, Logprobs
from preheat_model.text.detokenizer import Detokenizer
from preheat_model.text.prompt import RawPrompt

MAX_REPLIES = 512


def _check_prompts(prompt: Any) -> Any:
    """Check the shape directly, since pydantic would try each shape in turn on a long list."""
    prompts = prompt if _is_batch(prompt) else [prompt]
    if not all(isinstance(each, str) or (isinstance(each, list) and set(map(type, each)) == {int}) for each in prompts):
        raise ValueError("must be a string, a list of token ids, or a list of either")
    return prompt


def _is_batch(prompt: Any) -> bool:
    return isinstance(prompt, list) and bool(prompt) and not isinstance(prompt[0], int)


MaybeScored = tuple[int, Logprobs | None]
TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]


class CompletionBody(ChoicesBody):
    id_prefix = "cmpl-"
    default_max_tokens = 16

    prompt: Annotated[
        Any, BeforeValidator(_check_prompts, json_schema_input_type=str | list[str] | list[int] | list[list[int]])
    ]
    add_special_tokens: bool = Field(True, validation_alias=aliases("add_special_tokens add_bos_token"))
    temperature: Heat | None = None
    echo: bool = False
    logprobs: TopCount | None = None
    n_probs: TopCount = 0
    prompt_logprobs: TopCount | None = None
    post_sampling_probs: bool = False
    best_of: int | None = None

    def neutral(self, tenant: str) -> ChatRequest:
        if self.logprobs is None and self.n_probs:
            self.logprobs = self.n_probs
        is_batch = _is_batch(self.prompt)
        if is_batch:
            by_path = {f"prompt[{i}]": each for i, each in enumerate(self.prompt)}
        else:
            by_path = {"prompt": self.prompt}
        if len(by_path) * self.n > MAX_REPLIES:
            raise invalid(["prompt"], f"the prompts times `n` may be at most {MAX_REPLIES}")
        if (self.best_of or 1) > self.n:
            raise invalid(["best_of"], "is not supported above `n`")
        counts = [count for count in (self.prompt_logprobs, self.logprobs if self.echo else None) if count is not None]
        options = self.choice_options(tenant, self.logprobs)
        options["sampling"]["reports_chances"] = self.post_sampling_probs
        return ChatRequest(
            prompts=[RawPrompt(content, path, self.add_special_tokens) for path, content in by_path.items()],
            prompt_logprobs=max(counts, default=None),
            echoes_prompt=self.echo,
            **options,
        )


@dataclass
class _PromptTokens:
    """A prompt's tokens with their logprobs, of which the first has none, and then any others."""

    run: Run
    then: Items[ScoredToken] = ()

    def __len__(self) -> int:
        return 1 + len(self.run.prompt_logprobs) + len(self.then)

    def __iter__(self) -> Iterator[MaybeScored]:
        yield self.run.prompt.token_ids[0], None
        yield from self.run.prompt_logprobs
        yield from self.then


@dataclass
class _TextCursor:
    """Finds where each of a choice's tokens starts in the prompt and the text that has been sent."""

    detokenizer: Detokenizer
    position: int
    end: int

    def advance(self, token: ScoredToken) -> int:
        offset = min(self.position, self.end)  # The tokens of a stop string have no text.
        self.position += len(self.detokenizer.push(token.token_id))
        return offset


class CompletionReply(ChoicesReply):
    whole_object = chunk_object = "text_completion"

    def __init__(self, body: CompletionBody, completion: Completion, model: ServedModel) -> None:
        super().__init__(body, completion, model)
        self._body = body
        self._cursors: dict[int, _TextCursor] = {}  # There is one for each choice that has begun.

    def whole_choice(self, index: int, output: Output) -> Json:
        choice = self._choice(index, output.joined("text"), output.logprobs, FINISH_REASONS[output.ending])
        return choice | self.token_ids(output.token_ids)

    def changes(self, delta: Delta) -> list[Json]:
        text = "".join(text for _, text in delta.pieces)
        token_ids = self.token_ids(delta.token_ids)
        if not (text or delta.logprobs or delta.ending or token_ids):
            return []
        return [self._choice(delta.choice, text, delta.logprobs, FINISH_REASONS[delta.ending]) | token_ids]

    def _choice(self, index: int, text: str, tokens: Items[ScoredToken], finish_reason: str | None) -> Json:
        body = self._body
        run = self.completion.runs[index // body.n]
        scored: Items[MaybeScored] = tokens
        prompt_offsets: list[int] = []
        extra: Json = {}
        echoed = ""
        if index not in self._cursors:
            # An added beginning-of-text token is no part of the caller's text.
            start = run.prompt.spans[0].start if run.prompt.spans else len(run.prompt.text)
            length = len(run.prompt.text) - start
            self._cursors[index] = _TextCursor(self.completion.prepared[0].reading.detokenizer(), length, length)
            extra = self.token_ids(run.prompt.token_ids, "prompt_token_ids")
            if body.echo:
                echoed = run.prompt.text[start:]
                scored = _PromptTokens(run, then=tokens)
                prompt_offsets = (run.prompt.offsets[:, 0] - start).clip(0).tolist()
            if body.prompt_logprobs is not None:
                extra["prompt_logprobs"] = lazy_map(self._prompt_logprobs, _PromptTokens(run))
        choice: Json = {"index": index, "text": echoed + text, "logprobs": None, "finish_reason": finish_reason}
        if body.logprobs is not None:
            # A choice's chunks are written in order, each before the next is made, so the cursor carries over.
            cursor = self._cursors[index]
            cursor.end += len(text)
            text_offsets = LazyList(int, chain(prompt_offsets, map(cursor.advance, tokens)))
            choice["logprobs"] = self._logprobs(scored, body.logprobs) | {"text_offset": text_offsets}
            if body.post_sampling_probs:
                choice["logprobs"]["draws"] = lazy_map(self._draw, tokens)
        return choice | extra

    def _logprobs(self, scored: Items[MaybeScored], count: int) -> dict[str, list[Any] | LazyList]:
        def drawn(token: MaybeScored) -> float | None:
            _, scores = token
            return scores and max(scores.drawn, LOWEST_LOGPROB)

        def top(token: MaybeScored) -> dict[str, float] | None:
            token_id, scores = token
            return scores and {
                self._name(each): value for each, value in _top_and_chosen(token_id, scores, count).items()
            }

        return {
            "tokens": lazy_map(lambda token: self._name(token[0]), scored),
            "token_logprobs": lazy_map(drawn, scored),
            "top_logprobs": lazy_map(top, scored),
        }

    def _draw(self, token: ScoredToken) -> Json:
        top = [
            {"id": top_id, "token": self._name(top_id), "probability": math.exp(logprob), "chance": chance}
            for (top_id, logprob), chance in zip(token.logprobs.top, token.logprobs.chances, strict=True)
        ]
        return {"id": token.token_id, "rivals": top}

    def _prompt_logprobs(self, token: MaybeScored) -> Json | None:
        """A prompt token's logprobs in vLLM's shape. A token has a rank only if it is among the top logprobs."""
        token_id, scores = token
        if scores is None:
            return None
        ranks = {top_id: rank for rank, (top_id, _) in enumerate(scores.top, 1)}
        return {
            str(top_id): {"logprob": value, "rank": ranks.get(top_id), "decoded_token": self._name(top_id)}
            for top_id, value in _top_and_chosen(token_id, scores, self._body.prompt_logprobs or 0).items()
        }

    def _name(self, token_id: int) -> str:
        """Parts of a character get distinct names, since names are keys here."""
        if self._body.return_tokens_as_token_ids:
            return id_name(token_id)
        data = self.tokenizer.token_bytes(token_id)
        try:
            return data.decode()
        except UnicodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _top_and_chosen(token_id: int, scores: Logprobs, count: int) -> dict[int, float]:
    return {each: max(value, LOWEST_LOGPROB) for each, value in [*scores.top[:count], (token_id, scores.drawn)]}
