"""Reasoning that stands between two markers, at the start of a reply."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from preheat.chat.formats.parts.markers import ANY_TEXT, Markers, any_token_except
from preheat.chat.formats.parts.reply import Reply, Thinking
from preheat.chat.formats.parts.stream import TrailingBlanks, Wait, shown
from preheat.chat.json_rules import Rules
from preheat.engine.thinking import ThinkingBudget
from preheat_model.text.template import Message


class ReasoningTags(NamedTuple):
    opening: str
    closing: str
    lead: str = ""
    """Text that follows the opening and is no part of the reasoning."""
    before_closing: str = ""
    """Text that a spent budget puts before the closing marker. Without it, a model may not see that it has ended."""
    is_verbatim: bool = False
    """Otherwise the line breaks around the reasoning belong to the template, which puts them back."""
    may_be_spelled: bool = False
    """Otherwise a model reasons only if both markers are tokens."""

    def read(self, reply: Reply) -> Wait[str]:
        """Returns any blanks that it took and that belong to the answer."""
        stream = reply.stream
        expected = reply.expected
        if expected.thinking == "possible":
            blanks = yield from stream.skip()
            if not (yield from stream.accept(self.opening)):
                return blanks
            reply.start_reasoning()
            reply.add_reasoning_marker(blanks + self.opening)
            reply.add_reasoning_marker((yield from stream.accept(self.lead)))
        reply.start_reasoning()
        trims = not (self.is_verbatim or expected.reasons_inline)
        if trims and not (expected.thinking == "open" and expected.continues_text):
            yield from stream.skip("\n")
        breaks = TrailingBlanks("\n" if trims else "")
        yield from stream.pass_until([self.closing], lambda run: reply.add_reasoning(breaks.push(shown(run))))
        reply.add_reasoning_marker((yield from stream.accept(self.closing)))
        reply.place = "text"
        if not expected.reasons_inline:
            yield from stream.skip("\n")
        return ""

    def put_into_text(self, message: Message, gap: str = "") -> Message:
        """The message as the model wrote it, for a template that has no place for reasoning."""
        if not message.get("reasoning_content"):
            return message
        reasoning = self.opening + self.lead + message["reasoning_content"] + self.closing
        return message | {"content": reasoning + gap + message["content"]}

    def state_after(self, last_turn: Sequence[int], continues_text: bool, markers: Markers) -> Thinking:
        """By the last marker of the turn."""
        if self.opening in markers.ids:
            for token_id in reversed(last_turn):
                if token_id == markers.ids[self.opening]:
                    return "open"
                if token_id == markers.ids.get(self.closing):
                    return "over"
                if token_id in markers.tokenizer.special_ids:
                    break
        elif continues_text:
            text = markers.tokenizer.spell(last_turn)
            if text.rfind(self.opening.encode()) > text.rfind(self.closing.encode()):
                return "open"
        return "over" if continues_text else "possible"

    def budget(self, max_tokens: int, thinking: Thinking, markers: Markers) -> ThinkingBudget:
        closing = markers.pattern(self.closing)
        forced = markers.encode(self.before_closing, self.closing)
        if thinking == "open":
            return ThinkingBudget(max_tokens, (), closing, forced)
        num_lead_tokens = len(markers.encode(self.lead))
        return ThinkingBudget(num_lead_tokens + max_tokens, markers.pattern(self.opening), closing, forced)

    def rules(self, thinking: Thinking, markers: Markers, stop_token_ids: Collection[int]) -> Rules:
        """The rule `start`, which ends with `answer`."""
        closing = markers.rule(self.closing)
        if self.closing in markers.ids:
            rules = {"reasoning": f"{any_token_except([markers.ids[self.closing], *stop_token_ids])}* {closing}"}
        else:
            rules = {"reasoning[lazy]": f"{ANY_TEXT} {closing}"}
        rules["thoughts"] = r"reasoning /\n{1,2}/?"
        if thinking == "open":
            return rules | {"start": "thoughts answer"}
        return rules | {"start": f"({markers.rule(self.opening)} thoughts)? answer"}
