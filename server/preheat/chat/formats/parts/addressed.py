"""A reply that is a series of messages. The header of each says whether it is reasoning, text or a call."""

from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import ClassVar, Literal, NamedTuple

from preheat.chat.formats.base import Allowed, ReplyFormat
from preheat.chat.formats.parts.markers import any_token_except
from preheat.chat.formats.parts.reply import Expectation, Reply, Thinking
from preheat.chat.formats.parts.stream import Wait, shown
from preheat.chat.json_rules import Rules
from preheat.engine.thinking import ThinkingBudget

START = "<|start|>"
MESSAGE = "<|message|>"


class Address(NamedTuple):
    kind: Literal["reasoning", "text", "call"]
    tool: str = ""


class AddressedFormat(ReplyFormat):
    """The prompt ends with `<|start|>assistant`, so a reply begins inside its first header.

    The first of `pauses` ends a message that another follows.
    """

    header_markers: ClassVar[tuple[str, ...]] = ()
    reasoning_header: ClassVar[tuple[str, ...]]
    """Its markers and texts, from after the role to before `<|message|>`."""

    @abstractmethod
    def address_of(self, header: str) -> Address: ...

    @abstractmethod
    def read_call(self, reply: Reply, tool: str) -> Wait[None]:
        """The body of a message to a tool."""

    @abstractmethod
    def header_rules(self) -> Rules:
        """The rules `answer_header`, and `preamble_header` for text before a call."""

    @abstractmethod
    def call_rules(self, arguments: Mapping[str, str], is_single: bool) -> Rules:
        """The rule `calls`, from the first one's header on. The rule `next` leads from a body to a header."""

    def list_markers(self) -> Collection[str]:
        return [START, MESSAGE, *self.header_markers, *self.pauses, *self.endings]

    @property
    def body_endings(self) -> list[str]:
        return [START, *self.header_markers[:1], *self.pauses, *self.endings]

    def thinking_after(self, last_turn: Sequence[int], continues_text: bool) -> Thinking:
        last_message = self.tokenizer.spell(last_turn).decode(errors="replace").rpartition(START)[2]
        header, has_body, _ = last_message.partition(MESSAGE)
        if not has_body:
            return "over" if continues_text else "possible"
        return "open" if self.address_of(header).kind == "reasoning" else "over"

    def thinking_budget(self, max_tokens: int, thinking: Thinking) -> ThinkingBudget:
        header = self.markers.encode(*self.reasoning_header, MESSAGE) if thinking == "possible" else ()
        return ThinkingBudget(
            max_tokens,
            opening=tuple(frozenset([token_id]) for token_id in header),
            closing=self.markers.pattern(self.pauses[0]),
            forced_closing=self.markers.encode(self.pauses[0]),
            reopening=self.markers.encode(START, "assistant", *self.reasoning_header),
        )

    def read(self, reply: Reply) -> Wait[None]:
        stream = reply.stream
        if reply.expected.thinking != "possible":
            yield from self._read_body(reply, Address("reasoning" if reply.expected.thinking == "open" else "text"))
        while (yield from stream.peek()):
            reply.place = "markup"
            if (yield from stream.accept(*self.pauses, *self.endings)):
                continue
            if not (yield from stream.find(START, MESSAGE, *self.header_markers, " to=", "to=")):
                yield from self._read_body(reply, Address("text"))
                continue
            header = yield from stream.read_until(MESSAGE)
            if (yield from stream.accept(MESSAGE)):
                yield from self._read_body(reply, self.address_of(header), header + MESSAGE)

    def _read_body(self, reply: Reply, address: Address, header: str = "") -> Wait[None]:
        stream = reply.stream
        if address.kind == "reasoning":
            reply.start_reasoning()
            reply.add_reasoning_marker(header)
            yield from stream.pass_until(self.body_endings, lambda run: reply.add_reasoning(shown(run)))
            reply.add_reasoning_marker((yield from stream.accept(*self.pauses)))
        elif address.kind == "call" and reply.expected.tools:
            yield from self.read_call(reply, address.tool)
            yield from stream.read_until(*self.body_endings)
        else:
            yield from stream.pass_until(self.body_endings, reply.add_symbols)
        reply.place = "markup"

    def reply_rules(self, allowed: Allowed, expected: Expectation, stop_token_ids: Collection[int]) -> Rules:
        rule = self.markers.rule
        is_in_answer = expected.thinking == "over"
        header = "" if is_in_answer else "answer_header"
        answers = []
        if allowed.text != "none":
            answers.append(f"{header} PROSE?" if allowed.text == "free" else f"{header} formatted")
        rules = self.header_rules() | {"PROSE": "/(?s:.+)/", "next": rule(self.pauses[0], START, "assistant")}
        if allowed.arguments:
            rules |= self.call_rules(allowed.arguments, expected.ends_after_one_call)
            answers.append("next calls" if is_in_answer else "calls")
            if allowed.text == "free":
                answers.append("PROSE next calls" if is_in_answer else "preamble_header PROSE next calls")
        starts = {
            "possible": f"({rule(*self.reasoning_header, MESSAGE)} thoughts)? answer",
            "open": "thoughts answer",
            "over": "answer",
        }
        return rules | {
            "start": starts[expected.thinking],
            "thoughts": f"{any_token_except([*self.markers.by_id, *stop_token_ids])}* next",
            "answer": " | ".join(answers),
        }
