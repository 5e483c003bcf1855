"""Llama 3 writes a JSON object with no tags around it.

{"name": "weather", "parameters": {"city": "Oslo"}}
"""

from collections.abc import Mapping

from preheat.chat.formats.base import Clues
from preheat.chat.formats.parts.inline import InlineFormat
from preheat.chat.formats.parts.json_calls import JSON_FILLER, json_call_rule, read_json_call
from preheat.chat.formats.parts.reply import Reply
from preheat.chat.formats.parts.stream import Wait
from preheat.chat.json_rules import Rules
from preheat_model.text.tools import CALL_CLOSING, CALL_OPENING


class Llama3(InlineFormat):
    openings = ()
    closings = (CALL_CLOSING,)
    bare_opening = "{"
    filler = JSON_FILLER

    @classmethod
    def is_used_by(cls, clues: Clues) -> bool:
        return '{"name": "probe", "parameters"' in clues.rendered_call and CALL_OPENING not in clues.rendered_call

    def read_call(self, reply: Reply, opening: str) -> Wait[None]:
        yield from read_json_call(reply, is_bare=True)

    def call_rule(self, name: str, arguments: str) -> str:
        return json_call_rule(name, arguments, key="parameters")

    def call_rules(self, arguments: Mapping[str, str], is_single: bool) -> Rules:
        announcement = self.tokenizer.control_id("<|python_tag|>")
        opening = "" if announcement is None else f"<[{announcement}]>?"
        others = "" if is_single else rf"(/; |\n/ {opening} call)*"
        call = " | ".join(self.call_rule(name, rule) for name, rule in arguments.items())
        return {"calls": f"{opening} call {others}", "call": call}

    def free_rules(self) -> Rules:
        return {"answer": "PROSE | calls", "PROSE": r"/\s*[^{\s](?s:.*)/"}
