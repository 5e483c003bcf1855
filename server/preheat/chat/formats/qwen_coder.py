"""Tagged arguments, as Qwen3-Coder, Qwen3.5 and later, and Nemotron 3 write them.

<tool_call>
<function=weather>
<parameter=city>
Oslo
</parameter>
</function>
</tool_call>
"""

from collections.abc import Mapping

from preheat.chat.formats.base import Clues
from preheat.chat.formats.parts.inline import InlineFormat
from preheat.chat.formats.parts.reasoning import ReasoningTags
from preheat.chat.formats.parts.reply import Reply
from preheat.chat.formats.parts.stream import Wait
from preheat.chat.formats.parts.tagged_values import ValueTags
from preheat.chat.formats.parts.unquoted_rules import TaggedRules
from preheat.chat.json_rules import Order, Rules
from preheat.chat.schemas import Enforceable
from preheat_model.text.tools import CALL_CLOSING, CALL_OPENING

_FUNCTION = "<function="
_TAGS = ValueTags("<parameter=", ">", "</parameter>", "</function>", padding="\n")


class QwenCoder(InlineFormat):
    reasoning = ReasoningTags("<think>", "</think>", before_closing="\n")
    openings = (CALL_OPENING, _FUNCTION)  # Qwen3-Coder often leaves the first tag out.
    closings = (CALL_CLOSING,)
    separator = "\n"

    @classmethod
    def is_used_by(cls, clues: Clues) -> bool:
        return "<function=probe>" in clues.rendered_call

    def read_call(self, reply: Reply, opening: str) -> Wait[None]:
        stream = reply.stream
        if opening == CALL_OPENING:
            yield from stream.skip()
            if not (yield from stream.accept(_FUNCTION)):
                return
        name = yield from stream.read_until(">", "\n", CALL_CLOSING)
        is_call = name in reply.expected.tools or (name and opening == CALL_OPENING)
        if is_call and (yield from stream.accept(">")):
            yield from _TAGS.read(reply, name, CALL_CLOSING)

    def call_rule(self, name: str, arguments: str) -> str:
        """From the name on, where both openings meet."""
        return rf'{self.markers.rule(name + ">")} "\n" {arguments} "\n" {self.markers.rule(CALL_CLOSING)}'

    def call_rules(self, arguments: Mapping[str, str], is_single: bool) -> Rules:
        rules = super().call_rules(arguments, is_single)
        return rules | {
            "named_call": rules["call"],
            "call": rf'"\n{_FUNCTION}" named_call',
        }

    def rule_after(self, opening: str) -> str:
        """Nemotron also writes a line break after its last call."""
        return r'after_opening "\n"?' if opening == CALL_OPENING else "named_call others"

    def argument_rules(self, name: str, schema: Enforceable, order: Order) -> Rules:
        return TaggedRules(name, schema.definitions, order, _TAGS).write(schema.root)
