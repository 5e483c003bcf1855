"""POST /v1/completions: text or token ids in, with no template."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from preheat.api.body import Json, invalid
from preheat.api.generation_fields import Refused
from preheat.api.json_writer import Items, LazyList, lazy_map
from preheat.api.openai.choices import FINISH_REASONS, ChoicesBody, ChoicesReply
from preheat.api.openai.logprobs import LOWEST_LOGPROB
from preheat.api.sampling_fields import Heat
from preheat.chat.completion import Completion, Run
from preheat.chat.output import Delta, Output
from preheat.chat.request import ChatRequest
from preheat.chat.scored_tokens import ScoredToken
from preheat.chat.served_model import ServedModel
from preheat_model.sampling.params import MAX_TOP_LOGPROBS, Logprobs
from preheat_model.text.prompt import RawPrompt

MAX_REPLIES = 512
_DEFAULT_MAX_TOKENS = 16


def _check_prompts(prompt: Any) -> Any:
    """By hand, since pydantic would try each shape in turn on a long list."""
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

    prompt: Annotated[
        Any, BeforeValidator(_check_prompts, json_schema_input_type=str | list[str] | list[int] | list[list[int]])
    ]
    add_special_tokens: bool = True
    temperature: Heat | None = None
    echo: bool = False
    logprobs: TopCount | None = None
    prompt_logprobs: TopCount | None = None
    post_sampling_probs: bool = False
    best_of: int | None = None
    suffix: Refused = None

    def neutral(self, tenant: str) -> ChatRequest:
        is_batch = _is_batch(self.prompt)
        by_path = {f"prompt[{i}]": each for i, each in enumerate(self.prompt)} if is_batch else {"prompt": self.prompt}
        if len(by_path) * self.n > MAX_REPLIES:
            raise invalid(["prompt"], f"the prompts times `n` may be at most {MAX_REPLIES}")
        if (self.best_of or 1) > self.n:
            raise invalid(["best_of"], "is not supported above `n`")
        counts = [count for count in (self.prompt_logprobs, self.logprobs if self.echo else None) if count is not None]
        options = self.choice_options(tenant, self.logprobs, _DEFAULT_MAX_TOKENS)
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


class CompletionReply(ChoicesReply):
    whole_object = chunk_object = "text_completion"

    def __init__(self, body: CompletionBody, completion: Completion, model: ServedModel) -> None:
        super().__init__(body, completion, model)
        self._body = body
        self._next_offsets: dict[int, int] = {}  # for each choice that has begun

    def whole_choice(self, index: int, output: Output) -> Json:
        return self._choice(index, output.joined("text"), output.logprobs, FINISH_REASONS[output.ending])

    def changes(self, delta: Delta) -> list[Json]:
        text = "".join(text for _, text in delta.pieces)
        if not (text or delta.logprobs or delta.ending):
            return []
        return [self._choice(delta.choice, text, delta.logprobs, FINISH_REASONS[delta.ending])]

    def _choice(self, index: int, text: str, tokens: Items[ScoredToken], finish_reason: str | None) -> Json:
        body = self._body
        run = self.completion.runs[index // body.n]
        scored: Items[MaybeScored] = tokens
        prompt_offsets: list[int] = []
        extra = {}
        if index not in self._next_offsets:
            start = run.prompt.spans[0].start  # an added beginning-of-text token is no part of the caller's text
            self._next_offsets[index] = len(run.prompt.text) - start
            if body.echo:
                text = run.prompt.text[start:] + text
                scored = _PromptTokens(run, then=tokens)
                prompt_offsets = (run.prompt.offsets[:, 0] - start).clip(0).tolist()
            if body.prompt_logprobs is not None:
                extra = {"prompt_logprobs": lazy_map(self._prompt_logprobs, _PromptTokens(run))}
        choice: Json = {"index": index, "text": text, "logprobs": None, "finish_reason": finish_reason}
        if body.logprobs is not None:
            text_offsets = self._text_offsets(index, prompt_offsets, tokens)
            choice["logprobs"] = self._logprobs(scored, body.logprobs) | {"text_offset": text_offsets}
            if body.post_sampling_probs:
                choice["logprobs"]["draws"] = lazy_map(self._draw, tokens)
        return choice | extra

    def _text_offsets(self, index: int, of_prompt: list[int], tokens: Items[ScoredToken]) -> LazyList:
        """A choice's chunks are written in order, each before the next is made, so the offset carries over."""

        def advance(token: ScoredToken) -> int:
            offset = self._next_offsets[index]
            self._next_offsets[index] += sum(byte >> 6 != 2 for byte in self.tokenizer.token_bytes(token.token_id))
            return offset

        return LazyList(int, chain(of_prompt, map(advance, tokens)))

    def _logprobs(self, scored: Items[MaybeScored], count: int) -> dict[str, list[Any] | LazyList]:
        def drawn(token: MaybeScored) -> float | None:
            _, scores = token
            return scores and max(scores.drawn, LOWEST_LOGPROB)

        def top(token: MaybeScored) -> dict[str, float] | None:
            token_id, scores = token
            return scores and {self._name(each): value for each, value in _with_rivals(token_id, scores, count).items()}

        return {
            "tokens": lazy_map(lambda token: self._name(token[0]), scored),
            "token_logprobs": lazy_map(drawn, scored),
            "top_logprobs": lazy_map(top, scored),
        }

    def _draw(self, token: ScoredToken) -> Json:
        rivals = [
            {"id": rival, "token": self._name(rival), "probability": math.exp(logprob), "chance": chance}
            for (rival, logprob), chance in zip(token.logprobs.top, token.logprobs.chances, strict=True)
        ]
        return {"id": token.token_id, "rivals": rivals}

    def _prompt_logprobs(self, token: MaybeScored) -> Json | None:
        """In vLLM's shape. A token has a rank only if it is among the rivals."""
        token_id, scores = token
        if scores is None:
            return None
        ranks = {rival: rank for rank, (rival, _) in enumerate(scores.top, 1)}
        return {
            str(rival): {"logprob": value, "rank": ranks.get(rival), "decoded_token": self._name(rival)}
            for rival, value in _with_rivals(token_id, scores, self._body.prompt_logprobs or 0).items()
        }

    def _name(self, token_id: int) -> str:
        """Parts of a character get distinct names, since names are keys here."""
        data = self.tokenizer.token_bytes(token_id)
        try:
            return data.decode()
        except UnicodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _with_rivals(token_id: int, scores: Logprobs, count: int) -> dict[int, float]:
    return {each: max(value, LOWEST_LOGPROB) for each, value in [*scores.top[:count], (token_id, scores.drawn)]}
