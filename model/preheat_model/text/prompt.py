"""From messages to token ids that know their source."""

import sys
import threading
from array import array
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any, Literal, NamedTuple

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from preheat_model.errors import PromptTooLongError, TemplateError
from preheat_model.text.controls import ControlGuard
from preheat_model.text.fitting import FittedTemplate, TemplateAdapter
from preheat_model.text.prefill import continued_fields, render_prefill
from preheat_model.text.slicing import encode_in_slices
from preheat_model.text.template import REASONING_FIELDS, ChatTemplate, Message, Tool
from preheat_model.text.tokenizer import Encoded, Tokenizer
from preheat_model.text.traced import TEMPLATE, Source, Span, Traced

LONG_CHARACTERS_PER_TOKEN = 8
MAX_CONTROLS = 150_000

_MEMO_BYTES = 64 << 20
_ENTRY_OVERHEAD = 1024

Ending = Literal["new_reply", "open_message", "closed_message"]


@dataclass(frozen=True)
class Conversation:
    """Messages and tools in OpenAI's shape, each `content` one string. No string holds a lone surrogate."""

    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    variables: Mapping[str, Any] = field(default_factory=dict)
    """For the template, such as `enable_thinking`."""
    ending: Ending = "new_reply"
    """With `open_message`, the model goes on from where the last message's text ends."""


class RawPrompt(NamedTuple):
    """Text in which control strings are control tokens, or token ids. No template is applied."""

    content: str | Sequence[int]
    path: str = "prompt"
    adds_opening: bool = True
    """Whether text gets the tokenizer's beginning-of-text token, unless it has it."""
    parses_controls: bool = True


@dataclass(frozen=True)
class Prompt:
    text: str
    token_ids: "array[int]"
    offsets: NDArray[np.int32]  # [tokens, 2], each token's range in `text`
    spans: Sequence[Span]

    @cached_property
    def span_indices(self) -> NDArray[np.intp]:
        """[tokens]: the first span that each token touches, or `len(spans)` for the template's own tokens."""
        starts, stops = np.array([*(span[:2] for span in self.spans), (2**31, 2**31)]).T
        indices = stops.searchsorted(self.offsets[:, 0], side="right")
        return np.where(starts[indices] < self.offsets[:, 1], indices, len(self.spans))

    def source_of(self, token: int) -> tuple[Source, int]:
        """The source of the token at this index, and the offset there of its first character."""
        index = self.span_indices[token]
        if index == len(self.spans):
            return TEMPLATE, 0
        span = self.spans[index]
        return span.source, span.offset + max(int(self.offsets[token, 0]) - span.start, 0)

    def count_tokens_before(self, position: int) -> int:
        """The tokens that end at or before this character of `text`."""
        return int(self.offsets[:, 1].searchsorted(position, side="right"))

    def count_by_kind(self) -> Counter[str]:
        counts = Counter[str]()
        for index, count in enumerate(np.bincount(self.span_indices).tolist()):
            counts[(self.spans[index].source if index < len(self.spans) else TEMPLATE).kind] += count
        return counts


class PromptBuilder:
    """Safe to call from several threads."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        template: ChatTemplate,
        *,
        default_variables: Mapping[str, Any] | None = None,
        adapter: TemplateAdapter | None = None,
    ) -> None:
        self._tokenizer = tokenizer
        self._default_variables = default_variables or {}
        self.template = FittedTemplate(template, self._default_variables, adapter)
        self._guard = ControlGuard(tokenizer.controls)
        self._memo = LRUCache[Hashable, tuple[Encoded, int]](_MEMO_BYTES, getsizeof=lambda entry: entry[1])
        self._memo_lock = threading.Lock()

    def build(self, source: Conversation | RawPrompt, *, owner: Hashable = None, max_tokens: int = 2**31) -> Prompt:
        """Runs of text are remembered for each `owner` apart, so that timing tells nothing of others' prompts.

        With no owner, nothing is remembered.
        """
        if isinstance(source, Conversation):
            if not (rendered := self._render(source)):
                raise TemplateError("The model's chat template made an empty prompt of the messages.")
            return self._tokenize(rendered, owner, max_tokens)
        if isinstance(source.content, str):
            text = source.content
            opening_ids = self._tokenizer.opening_ids if source.adds_opening else []
            if text.startswith(self._tokenizer.spell(opening_ids).decode()):
                opening_ids = []
            traced = Traced.with_spans(text, [] if source.parses_controls else [Span(0, len(text), Source("user"))])
            # The text is tokenized alone, since SentencePiece marks its first word only where nothing comes before.
            prompt = self._tokenize(traced, owner, max_tokens)
            if opening_ids:
                prompt = _followed_by(self._spell(opening_ids, max_tokens), prompt)
            if len(prompt.token_ids) > max_tokens:
                raise PromptTooLongError(len(prompt.token_ids))
            start = len(prompt.text) - len(text)
        else:
            prompt = self._spell(source.content, max_tokens)
            start = 0
        return replace(prompt, spans=[Span(start, len(prompt.text), Source("user", source.path))])

    def render(self, conversation: Conversation) -> Traced:
        """The prompt's text alone."""
        rendered = self._render(conversation)
        return Traced.with_spans(self._guard.restore(rendered), rendered.spans)

    def _spell(self, token_ids: Sequence[int], max_tokens: int) -> Prompt:
        if len(token_ids) > max_tokens:
            raise PromptTooLongError(len(token_ids))
        token_ids = array("i", token_ids)
        data, edges = self._tokenizer.spell_each(token_ids)
        # Bytes that continue a UTF-8 character are 10xxxxxx.
        characters = (edges - np.flatnonzero(data >> 6 == 2).searchsorted(edges)).astype(np.int32)
        starts = np.minimum(characters[:-1], characters[1:] - 1).clip(0)
        return Prompt(data.tobytes().decode(errors="replace"), token_ids, np.stack([starts, characters[1:]], 1), [])

    def _tokenize(self, rendered: Traced, owner: Hashable, max_tokens: int) -> Prompt:
        controls = list(islice(self._guard.find(rendered), min(max_tokens, MAX_CONTROLS) + 1))
        if len(controls) > max_tokens:
            raise PromptTooLongError(len(controls), exact=False)
        if len(controls) > MAX_CONTROLS:
            raise TemplateError(f"The prompt holds more than {MAX_CONTROLS:,} control tokens.")
        text = self._guard.restore(rendered)
        starts = [0, *(stop for _, stop, _ in controls)]
        stops = [*(start for start, _, _ in controls), len(text)]
        runs = [(text[start:stop], start > 0) for start, stop in zip(starts, stops, strict=True)]

        token_ids = array("i")
        encoded = self._encode(runs, owner, max_tokens)
        places = list[int]()
        if (num_tokens := len(controls) + sum(len(run.token_ids) for run in encoded)) > max_tokens:
            raise PromptTooLongError(num_tokens)
        for run, (_, _, control_id) in zip(encoded, controls, strict=False):
            token_ids += run.token_ids
            places.append(len(token_ids) - len(places))
            token_ids.append(control_id)
        token_ids += encoded[-1].token_ids
        offsets = np.concatenate([run.offsets for run in encoded])
        offsets += np.array(starts, np.int32).repeat([len(run.token_ids) for run in encoded])[:, None]
        ranges = np.array([control[:2] for control in controls], np.int32).reshape(-1, 2)
        return Prompt(text, token_ids, np.insert(offsets, places, ranges, axis=0), rendered.spans)

    def forget(self) -> None:
        """Drop all remembered text."""
        with self._memo_lock:
            self._memo.clear()

    def _render(self, conversation: Conversation) -> Traced:
        trace = self._guard.tracer()
        try:
            tools = [
                trace(tool, Source("tools", f"tools[{index}]", index)) for index, tool in enumerate(conversation.tools)
            ]
            messages = [
                _trace_message(self.template.adapt_arguments(message, has_tools=bool(tools)), index, trace)
                for index, message in enumerate(conversation.messages)
            ]
            stated = {**self._default_variables, **conversation.variables}
            variables = {name: trace(value, TEMPLATE) for name, value in stated.items()}
        except RecursionError:
            raise TemplateError("The messages or tools are nested too deeply.") from None
        render = partial(self.template.render, tools=tools, variables=variables)
        if conversation.ending != "open_message":
            return render(messages, opens_reply=conversation.ending == "new_reply")
        if not continued_fields(messages[-1]):
            return render(messages[:-1])
        return render_prefill(messages, partial(render, opens_reply=False))

    def _encode(self, runs: list[tuple[str, bool]], owner: Hashable, max_tokens: int) -> list[Encoded]:
        with self._memo_lock:
            known = {run: entry[0] for run in runs if (entry := self._memo.get((owner, run)))}
        if new := list(dict.fromkeys(run for run in runs if run not in known)):
            known |= zip(new, encode_in_slices(self._tokenizer, new, max_tokens), strict=True)
            with self._memo_lock:
                for run in new:
                    size = sys.getsizeof(run[0]) + 12 * len(known[run].token_ids) + _ENTRY_OVERHEAD
                    if owner is not None and size <= self._memo.maxsize:
                        self._memo[owner, run] = known[run], size
        return [known[run] for run in runs]


def _trace_message(message: Message, index: int, trace: Callable[[Any, Source], Any]) -> Message:
    role = message["role"]
    traced = {
        key: value if key == "role" else trace(value, Source(role, f"messages[{index}].{key}", index))
        for key, value in message.items()
    }
    if "reasoning_content" in traced:
        traced |= dict.fromkeys(REASONING_FIELDS, traced["reasoning_content"])
    return traced


def _followed_by(first: Prompt, second: Prompt) -> Prompt:
    offsets = np.concatenate([first.offsets, second.offsets + len(first.text)])
    return Prompt(first.text + second.text, first.token_ids + second.token_ids, offsets, [])
