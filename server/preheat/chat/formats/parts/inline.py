"""The most common shape of a reply: reasoning between markers, and then text in which a marker opens each call."""

from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import ClassVar

from preheat.chat.formats.base import Allowed, ReplyFormat
from preheat.chat.formats.parts.reasoning import ReasoningTags
from preheat.chat.formats.parts.reply import Expectation, Reply, Thinking
from preheat.chat.formats.parts.stream import BLANKS, TrailingBlanks, Wait, shown
from preheat.chat.json_rules import Rules
from preheat.engine.thinking import ThinkingBudget


class InlineFormat(ReplyFormat):
    """What turns out not to be a call comes out as text, just as it was written. Blanks around calls are dropped."""

    reasoning: ClassVar[ReasoningTags] = ReasoningTags("<think>", "</think>")
    openings: ClassVar[tuple[str, ...]]
    """The markers that may begin a call. The first is the usual one."""
    closings: ClassVar[tuple[str, ...]] = ()
    inner_markers: ClassVar[tuple[str, ...]] = ()
    bare_opening: ClassVar[str] = ""
    """The first character of a call that has no marker. No text may come before such a call."""
    separator: ClassVar[str] = ""
    """What the model writes between two calls."""
    filler: ClassVar[str] = BLANKS
    """The characters that are dropped after a call."""

    @abstractmethod
    def read_call(self, reply: Reply, opening: str) -> Wait[None]:
        """Reads what follows an opening marker. What it takes without starting a call becomes text."""

    @abstractmethod
    def call_rule(self, name: str, arguments: str) -> str:
        """Lark for what follows the opening marker. `arguments` is the name of their rule."""

    def list_markers(self) -> Collection[str]:
        return [self.reasoning.opening, self.reasoning.closing, *self.openings, *self.closings, *self.inner_markers]

    @property
    def call_token_ids(self) -> frozenset[int]:
        return frozenset(self.markers.ids[opening] for opening in self.openings if opening in self.markers.ids)

    @cached_property
    def can_reason(self) -> bool:
        tags = self.reasoning
        is_spelled = tags.may_be_spelled and self.template.mentions(tags.opening)
        return is_spelled or self.markers.ids.keys() >= {tags.opening, tags.closing}

    def thinking_after(self, last_turn: Sequence[int], continues_text: bool) -> Thinking:
        return self.reasoning.state_after(last_turn, continues_text, self.markers) if self.can_reason else "over"

    def thinking_budget(self, max_tokens: int, thinking: Thinking) -> ThinkingBudget:
        return self.reasoning.budget(max_tokens, thinking, self.markers)

    def read(self, reply: Reply) -> Wait[None]:
        blanks = ""
        if reply.expected.thinking != "over":
            blanks = yield from self.reasoning.read(reply)
        yield from self.read_answer(reply, blanks)

    def read_answer(self, reply: Reply, blanks: str) -> Wait[None]:
        stream = reply.stream
        while reply.expected.tools and (not reply.has_text or self._may_follow_text(reply)):
            blanks += yield from stream.skip()
            is_bare = not reply.has_text and (yield from stream.find(self.bare_opening))
            if not is_bare and self._may_follow_text(reply):
                blanks = yield from self._read_text(reply, blanks)
            opening = yield from stream.accept(*self.openings)
            if not (opening or is_bare):
                break
            yield from self._try_call(reply, opening, blanks)
            blanks = ""
        if (yield from stream.peek()) or reply.place == "text":
            reply.add_text(blanks)
        yield from reply.read_text()

    def _may_follow_text(self, reply: Reply) -> bool:
        return bool(self.openings) and not reply.expected.has_formatted_answer

    def _read_text(self, reply: Reply, blanks: str) -> Wait[str]:
        """Up to a call. Returns the blanks at its end."""
        held = TrailingBlanks()
        held.push(blanks)
        yield from reply.stream.pass_until(self.openings, lambda run: reply.add_text(held.push(shown(run))))
        return held.release()

    def _try_call(self, reply: Reply, opening: str, blanks: str) -> Wait[None]:
        stream = reply.stream
        reply.place = "markup"
        stream.recording = [blanks, opening]
        yield from self.read_call(reply, opening)
        if stream.recording is None:
            yield from self._skip_closings(reply)
        else:
            reply.add_text("".join(stream.recording))
            stream.recording = None

    def _skip_closings(self, reply: Reply) -> Wait[None]:
        has_skipped = True
        while has_skipped:
            yield from reply.stream.skip(self.filler)
            has_skipped = bool((yield from reply.stream.accept(*self.closings)))
            for closing in self.closings:
                has_skipped |= yield from reply.stream.accept_spelled(closing)

    def reply_rules(self, allowed: Allowed, expected: Expectation, stop_token_ids: Collection[int]) -> Rules:
        rules = {"start": "answer"}
        if expected.thinking != "over":
            rules = self.reasoning.rules(expected.thinking, self.markers, stop_token_ids)
        if not allowed.arguments:
            return rules | {"answer": "formatted"}
        rules |= self.call_rules(allowed.arguments, expected.ends_after_one_call)
        if allowed.text == "free":
            return rules | self.free_rules()
        return rules | {"answer": "calls" if allowed.text == "none" else "formatted | calls"}

    def call_rules(self, arguments: Mapping[str, str], is_single: bool) -> Rules:
        """The rules `calls`, and `after_opening` for all of them that follows the first marker."""
        others = f"({self.markers.rule(self.separator, self.openings[0])} call)*"
        return {
            "calls": " | ".join(f"{self.markers.rule(each)} {self.rule_after(each)}" for each in self.openings),
            "after_opening": "call others",
            "others": '""' if is_single else others,
            "call": " | ".join(self.call_rule(name, rule) for name, rule in arguments.items()),
        }

    def rule_after(self, opening: str) -> str:
        return "after_opening"

    def free_rules(self) -> Rules:
        """The rule `answer`: any text, until an opening marker binds the model to the rules for calls."""
        rules = {"PROSE": "/(?s:.+)/"}
        answers = ["PROSE?"]
        for index, opening in enumerate(self.openings):
            lead = f"PROSE? {self.markers.rule(opening)}"
            if opening not in self.markers.ids:
                rules[f"lead_{index}[lazy]"] = lead
                lead = f"lead_{index}"
            answers.append(f"{lead} {self.rule_after(opening)}")
        return rules | {"answer": " | ".join(answers)}
