"""Arguments that are written one to a tag. A string stands there as it is, so only the schema can tell its type."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from pydantic_core import from_json

from preheat.chat.formats.parts.reply import Reply
from preheat.chat.formats.parts.schema_types import type_of, types_of_property
from preheat.chat.formats.parts.stream import Wait

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
"""Jinja writes these, so models have learnt to."""

_LONGEST_WORD = len("false")


def in_json_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


class ValueTags(NamedTuple):
    before_key: str
    after_key: str
    after_value: str
    after_all: str
    padding: str = ""
    """What stands on both sides of a value and is no part of it."""

    def read(self, reply: Reply, name: str, *other_endings: str) -> Wait[None]:
        """All the arguments of a call. If the reply ends among them, their JSON stays unfinished."""
        stream = reply.stream
        reply.start_call(name)
        reply.add_arguments("{")
        separator = ""
        endings = (self.after_all, *other_endings)
        while (yield from stream.pass_until([self.before_key, *endings], lambda _: None)) == self.before_key:
            yield from stream.accept(self.before_key)
            key = yield from stream.read_until(self.after_key)
            if not (yield from stream.accept(self.after_key)):
                break
            reply.add_arguments(f'{separator}"{in_json_string(key)}": ')
            separator = ", "
            yield from stream.accept(self.padding)
            yield from self._read_value(reply, _Value(reply, reply.expected.tools.get(name), key), endings)
        if (yield from stream.peek()):
            yield from stream.accept(self.after_all)
            reply.add_arguments("}")
        reply.end_call()

    def _read_value(self, reply: Reply, value: "_Value", endings: tuple[str, ...]) -> Wait[None]:
        """A closing tag is part of the value unless another argument, or the call's end, follows it."""
        stream = reply.stream
        closings = (self.padding + self.after_value, self.after_value)
        while (yield from stream.pass_until(closings, lambda run: value.add("".join(run)))):
            closing = yield from stream.accept(*closings)
            blanks = yield from stream.skip()
            if (yield from stream.find(self.before_key, *endings)) or not (yield from stream.peek()):
                value.end()
                return
            # The blanks are read again, since the last of them may be the padding before the true closing tag.
            value.add(closing)
            stream.unread.extendleft(reversed(blanks))


class _Value:
    """Is streamed once it can only be a string."""

    def __init__(self, reply: Reply, parameters: Mapping[str, Any] | None, key: str) -> None:
        self._reply = reply
        self._types = types_of_property(parameters, key)
        self._is_string_or_word = self._types - {"null", "boolean"} == {"string"}
        self._held: list[str] = []
        self._is_streaming = False

    def add(self, text: str) -> None:
        if self._is_streaming:
            self._reply.add_arguments(in_json_string(text))
            return
        self._held += text
        if self._is_string_or_word and len(self._held) > _LONGEST_WORD:
            self._is_streaming = True
            self._reply.add_arguments('"' + in_json_string("".join(self._held)))

    def end(self) -> None:
        self._reply.add_arguments('"' if self._is_streaming else self._as_json("".join(self._held)))

    def _as_json(self, text: str) -> str:
        """Text that fits none of the schema's types is passed on unchecked, as JSON if it is that."""
        as_string = f'"{in_json_string(text)}"'
        bare = text if self._is_string_or_word else text.strip()
        bare = PYTHON_WORDS.get(bare, bare)
        try:
            kind = type_of(from_json(bare, allow_inf_nan=False))
        except ValueError:
            return as_string
        if "string" not in self._types:
            return bare
        fits = kind in self._types or (kind == "integer" and "number" in self._types)
        return bare if fits and kind != "string" else as_string
