"""Gemma 4 writes a notation like JSON, with bare keys and a token for the quote.

<|channel>thought
Why
<channel|><|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:2}<tool_call|>
"""

import json
from collections.abc import Sequence
from typing import Any

from pydantic_core import from_json

from preheat.chat.formats.base import Clues
from preheat.chat.formats.parts.inline import InlineFormat
from preheat.chat.formats.parts.markers import Markers, lacking
from preheat.chat.formats.parts.reasoning import ReasoningTags
from preheat.chat.formats.parts.reply import Reply
from preheat.chat.formats.parts.stream import Wait
from preheat.chat.formats.parts.tagged_values import PYTHON_WORDS, in_json_string
from preheat.chat.formats.parts.unquoted_rules import UnquotedRules
from preheat.chat.json_rules import JsonRules, Order, Rules, literal
from preheat.chat.schemas import Enforceable, Keywords, Schema
from preheat_model.errors import GrammarError
from preheat_model.text.template import Message, Tool
from preheat_model.text.tools import text_before_calls

_OPENING = "<|tool_call>"
_CLOSING = "<tool_call|>"
_QUOTE = '<|"|>'


class Gemma4(InlineFormat):
    reasoning = ReasoningTags("<|channel>", "<channel|>", lead="thought\n", before_closing="\n")
    openings = (_OPENING,)
    closings = (_CLOSING,)
    inner_markers = (_QUOTE,)
    endings = ("<turn|>", "<|tool_response>")

    @classmethod
    def is_used_by(cls, clues: Clues) -> bool:
        return f"{_OPENING}call:probe" in clues.rendered_call

    def adapt_messages(self, messages: list[Message], tools: Sequence[Tool]) -> list[Message]:
        """The template would put a message's text after the results of its calls, and end the turn there."""
        return text_before_calls(messages)

    def read_call(self, reply: Reply, opening: str) -> Wait[None]:
        if not (yield from reply.stream.accept("call:")):
            return
        name = yield from reply.stream.read_until("{", "\n", _CLOSING)
        if name and (yield from reply.stream.accept("{")):
            reply.start_call(name)
            yield from _read_arguments(reply)
            reply.end_call()

    def call_rule(self, name: str, arguments: str) -> str:
        return f"{self.markers.rule('call:' + name)} {arguments} {self.markers.rule(_CLOSING)}"

    def argument_rules(self, name: str, schema: Enforceable, order: Order) -> Rules:
        """The template sorts keys by name, so the model is not held to the schema's order."""
        return _Rules(name, schema.definitions, self.markers).write(schema.root)


def _read_arguments(reply: Reply) -> Wait[None]:
    """Turns the notation into JSON as it comes, from after the first brace."""
    stream = reply.stream
    reply.add_arguments("{")
    brackets = ["{"]
    expects_key = True
    while brackets:
        yield from stream.skip()
        if not (yield from stream.peek()) or (yield from stream.find(_CLOSING)):
            return
        if (yield from stream.accept(_QUOTE)):
            reply.add_arguments('"')
            yield from stream.pass_until([_QUOTE], lambda run: reply.add_arguments(in_json_string("".join(run))))
            if (yield from stream.accept(_QUOTE)):
                reply.add_arguments('"')
        elif mark := (yield from stream.accept(*"{}[],:")):
            reply.add_arguments(mark + " " if mark in ",:" else mark)
            if mark in "{[":
                brackets.append(mark)
            elif mark in "}]":
                brackets.pop()
            expects_key = mark in "{," and brackets[-1] == "{"
        elif expects_key:
            key = yield from stream.read_until(":", "}", _CLOSING)
            reply.add_arguments(f'"{in_json_string(key.strip())}"')
        else:
            word = yield from stream.read_until(",", "}", "]", _CLOSING)
            reply.add_arguments(_word_as_json(word.strip()))


def _word_as_json(word: str) -> str:
    word = PYTHON_WORDS.get(word, word)
    try:
        from_json(word, allow_inf_nan=False)
    except ValueError:
        return f'"{in_json_string(word)}"'
    return word


class _Rules(UnquotedRules):
    any_key = r"/[^\s:,{}\[\]<]+( [^\s:,{}\[\]<]+)*/"

    def __init__(self, prefix: str, definitions: dict[str, Schema], markers: Markers) -> None:
        super().__init__(prefix, definitions, "any")
        self._markers = markers

    def key_terminal(self, key: str) -> str:
        return literal(key)

    def text_rule(self, name: str, terminal: str) -> str:
        quote = self._markers.rule(_QUOTE)
        if _QUOTE in self._markers.ids:
            self.rules[name.upper()] = terminal
            return f"{quote} {name.upper()} {quote}"
        self.rules[name.upper()] = f"{quote} ({terminal} & {lacking(_QUOTE)}) {quote}"
        return name.upper()

    def constant_rule(self, value: Any) -> str:
        if isinstance(value, str):
            return self._markers.rule(_QUOTE, value, _QUOTE)
        if isinstance(value, list):
            return f'"[" {" comma ".join(map(self.constant_rule, value))} "]"'
        if isinstance(value, dict):
            members = [self.member_rule(literal(key), self.constant_rule(value[key])) for key in sorted(value)]
            return f'"{{" {" comma ".join(members)} "}}"'
        return literal(json.dumps(value))

    def json_rule(self, schema: Keywords) -> str | None:
        if schema["type"] in ("object", "array"):
            raise GrammarError(
                "this model's calls cannot follow `prefixItems`, `patternProperties`, a count of properties, "
                "or more than 64 required ones"
            )
        return JsonRules.delegated_rule(self, "", schema)
