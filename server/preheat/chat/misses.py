"""Says why a prompt missed the cache. Earlier prompts only locate the place: no text of theirs is reported."""

import re
from array import array
from typing import Literal, NamedTuple

import numpy as np

from preheat.cache.diagnosis import recurring
from preheat.chat.openings import Change, Opening
from preheat.chat.served_model import ServedModel
from preheat.engine.messages import Reuse
from preheat_model.text.prompt import Conversation, Prompt
from preheat_model.text.traced import Span

Reason = Literal["changed", "template", "evicted", "expired"]

HINTS: dict[Reason, str] = {
    "changed": "Move changing text to the end.",
    "template": "The chat template renders this part differently than it did, or the reply tokenizes differently. "
    "A pause between turns lets the server prepare for that.",
    "evicted": "The cache made room for other prompts. Pin this prefix, or give the cache more room.",
    "expired": "This prefix went unused for longer than the cache keeps entries.",
}
_TOOLS_HINT = "Send the same tools, in the same order, with every request."
_HISTORY_HINT = "Add new messages at the end, and leave earlier ones as they were."
_OPENING_REPORTS: dict[Change, tuple[str, str]] = {
    "tools_removed": ("tools", f"Tools were removed since an earlier request. {_TOOLS_HINT}"),
    "tools_added": ("tools", f"Tools were added since an earlier request. {_TOOLS_HINT}"),
    "system_removed": ("system", "The system prompt was removed since an earlier request. Send it with every request."),
}

# These two count tokens other than the template's.
_MIN_RECURRING = 32
_MIN_DROPPED = 16
_DEEP_IN_TEMPLATE = 4  # This many tokens of the template's own text are more than a role's name.
_NEAR_CHARACTERS = 24
_OPENING_TOKENS = 8192  # This much of an earlier prompt is enough to tell what it began with.
_LEADING_REASONING = re.compile(rb"\A.*?</think>", re.DOTALL)


class Miss(NamedTuple):
    reason: Reason
    path: str
    offset: int
    tokens_lost: int
    near: str
    hint: str


def diagnose(prompt: Prompt, reuse: Reuse, model: ServedModel, conversation: Conversation | None) -> Miss | None:
    """The miss that lost the most tokens."""
    if not prompt.spans:
        return None
    finder = _MissFinder(prompt, model, conversation)
    evidence = reuse.evidence
    misses = [finder.compare(evidence.num_known, continuation) for continuation in evidence.continuations]
    if evidence.loss and finder.is_callers[reuse.cached_tokens : evidence.num_known].sum() >= _MIN_DROPPED:
        position = int(prompt.offsets[reuse.cached_tokens, 0])
        misses.append(finder.report(evidence.loss, position, evidence.num_known - reuse.cached_tokens))
    return max(filter(None, misses), key=lambda miss: miss.tokens_lost, default=None)


class _MissFinder:
    def __init__(self, prompt: Prompt, model: ServedModel, conversation: Conversation | None) -> None:
        self._prompt = prompt
        self._tokenizer = model.tokenizer
        self._opening = Opening(model.prompts, conversation, prompt) if conversation else None
        self._spans = [span for span in prompt.spans if span.source.path]
        self.is_callers = np.array([*(bool(span.source.path) for span in prompt.spans), False])[prompt.span_indices]

    def compare(self, divergence: int, continuation: "array[int]") -> Miss | None:
        """`continuation` is how an earlier prompt went on from the token at index `divergence`."""
        prompt = self._prompt
        lost = int((recurring(prompt.token_ids[divergence:], continuation) & self.is_callers[divergence:]).sum())
        position = self._first_difference(divergence, continuation)
        if num_rewritten := self._rewritten_reply(divergence, continuation):
            return self.report("template", position, max(lost, num_rewritten))
        if lost < _MIN_RECURRING:
            return None
        lost = min(lost, len(continuation))
        if change := self._opening_change(divergence, position, continuation):
            path, hint = _OPENING_REPORTS[change]
            return Miss("changed", path, 0, lost, "", hint)
        return self.report("template" if self._is_deep_in_template(divergence) else "changed", position, lost)

    def report(self, reason: Reason, position: int, tokens_lost: int) -> Miss | None:
        """Report a miss at the field that holds this character of the prompt, or ends at it, or else comes next."""
        span = next((span for span in self._spans if span.stop >= position), self._spans[-1] if self._spans else None)
        if span is None:
            return None
        position = min(max(position, span.start), span.stop)
        near = self._prompt.text[
            max(position - _NEAR_CHARACTERS, span.start) : min(position + _NEAR_CHARACTERS, span.stop)
        ]
        hint = HINTS[reason]
        if reason == "changed" and span.source.kind == "tools":
            hint = _TOOLS_HINT
        elif reason == "changed" and self._is_history(span):
            hint = _HISTORY_HINT
        return Miss(reason, span.source.path, span.offset + position - span.start, tokens_lost, near, hint)

    def _opening_change(self, divergence: int, position: int, continuation: "array[int]") -> Change | None:
        if not (self._opening and self._opening.holds(position)):
            return None
        shared = self._prompt.text[: self._prompt.offsets[divergence, 0]]
        earlier = shared + self._tokenizer.spell(continuation[:_OPENING_TOKENS]).decode(errors="replace")
        return self._opening.find_change(earlier, position)

    def _is_history(self, span: Span) -> bool:
        return span.source.kind != "system" and span.source.item < self._spans[-1].source.item

    def _first_difference(self, divergence: int, continuation: "array[int]") -> int:
        """Tokens can differ before their text does. This is the first character that differs."""
        old = self._tokenizer.spell(continuation[:64])
        prompt = self._prompt
        for index in range(divergence, min(divergence + 64, len(prompt.token_ids))):
            new = self._tokenizer.token_bytes(prompt.token_ids[index])
            if not old.startswith(new):
                same = next(count for count in range(len(new)) if new[count : count + 1] != old[count : count + 1])
                # Bytes that continue a UTF-8 character are 10xxxxxx.
                return int(prompt.offsets[index, 0]) + sum(byte >> 6 != 2 for byte in new[1 : same + 1])
            old = old[len(new) :]
        return int(prompt.offsets[divergence, 0])

    def _rewritten_reply(self, divergence: int, continuation: "array[int]") -> int:
        """The tokens of a reply that came back with the text that the model wrote, but not with its tokens."""
        prompt = self._prompt
        if not self.is_callers[divergence:].any():
            return 0
        first = divergence + int(self.is_callers[divergence:].argmax())
        index = prompt.span_indices[first]
        if prompt.spans[index].source.kind != "assistant":
            return 0
        stop = first + int((prompt.span_indices[first:] == index).sum())
        ending = next(
            (i for i, token_id in enumerate(continuation) if token_id in self._tokenizer.special_ids), len(continuation)
        )
        old = self._tokenizer.spell(continuation[:ending])
        new = self._tokenizer.spell(prompt.token_ids[first:stop]).strip()
        for written in (old.strip(), _LEADING_REASONING.sub(b"", old).strip()):
            # The cache lacks a reply's last token, and may have a few past its stop string.
            if written and new and (new.startswith(written) or written.startswith(new)):
                return stop - first
        return 0

    def _is_deep_in_template(self, divergence: int) -> bool:
        window = slice(max(divergence - _DEEP_IN_TEMPLATE, 0), divergence + 1)
        has_control = not self._tokenizer.special_ids.isdisjoint(self._prompt.token_ids[window])
        return divergence >= _DEEP_IN_TEMPLATE and not (has_control or self.is_callers[window].any())
