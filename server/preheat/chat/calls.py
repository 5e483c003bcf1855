"""Finds tool calls in an answer's text as it comes, and passes their arguments on while they are being written."""

import contextlib
import json
import re
from collections.abc import Collection, Iterator
from functools import partial
from typing import Any, Literal, NamedTuple

from pydantic_core import from_json, to_json

from preheat_model.text.tools import CALL_CLOSING, CALL_OPENING

_HEADER = re.compile(
    r'\s*\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\\x00-\x1f]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{'
)
_FIRST_KEYS = ('{"name"', '{"type"', '{"parameters"')
_BETWEEN_CALLS = " \t\r\n;,}"


class Found(NamedTuple):
    kind: Literal["text", "name", "arguments"]
    text: str


class CallSyntax(NamedTuple):
    names: Collection[str]
    opener: Literal["token", "text", "brace"]
    """A call starts with the token `<tool_call>`, with that text, or with no more than its JSON."""
    may_follow_text: bool
    is_required: bool = False
    """Then what is not a call can only be the start of one, cut short, and is dropped."""


def read_arguments(text: str, *, keeps_cut_string: bool = False) -> dict[str, Any] | None:
    """As far as they go. A line break in a string, which models often leave unescaped, is let through."""
    as_far_as_it_goes = partial(from_json, allow_partial="trailing-strings" if keeps_cut_string else True)
    for parse in (as_far_as_it_goes, _parse_leniently):
        with contextlib.suppress(ValueError, RecursionError):
            return dict(parse(text or "{}"))
    return None


def _parse_leniently(text: str) -> Any:
    value = json.loads(text, strict=False)
    to_json(value)  # which refuses a lone surrogate
    return value


class _Call:
    """A JSON object that is being written."""

    def __init__(self, lead: str) -> None:
        self.lead, self.written = lead, list[str]()
        self.depth = 0
        self.has_nested = self.has_name = self.is_in_arguments = False
        self.is_in_string = self._is_escaped = False

    def take(self, character: str) -> None:
        if not self.has_name:  # From then on it is passed along as it comes.
            self.written.append(character)
        if self._is_escaped:
            self._is_escaped = False
        elif self.is_in_string:
            self._is_escaped, self.is_in_string = character == "\\", character != '"'
        else:
            self.is_in_string = character == '"'
            self.depth += (character in "{[") - (character in "}]")


class CallReader:
    """What turns out not to be a call comes out as text, just as it was written. Blanks around calls are dropped."""

    def __init__(self, syntax: CallSyntax) -> None:
        self._syntax = syntax
        self._blanks: list[str] = []
        """They are kept apart from `_held`, or each one of a long run would copy the whole run."""
        self._held = ""
        """What follows the blanks, and may become a tag."""
        self._call: _Call | None = None
        self._has_text = self._follows_call = False
        self.num_calls = 0
        """Those that have ended."""

    @property
    def is_in_call(self) -> bool:
        return self._call is not None or self._follows_call

    def push(self, text: str) -> Iterator[Found]:
        for character in text:
            yield from self._read_call(self._call, character) if self._call else self._read_text(character)

    def push_tag(self, tag: str) -> Iterator[Found]:
        """A token that opens or closes a call."""
        if self._call and self._call.is_in_string:
            yield from self.push(tag)
            return
        if self._call:
            yield from self._end_call(self._call)
        if tag == CALL_OPENING and self._may_open:
            self._open(self._release() + tag)
        elif not self._follows_call:
            yield from self.push(tag)

    def flush(self) -> Iterator[Found]:
        if self._call:
            yield from self._end_call(self._call)
        held = self._release()
        if held and not self._syntax.is_required and not (self._follows_call and CALL_CLOSING.startswith(held)):
            yield self._text(held)

    @property
    def _may_open(self) -> bool:
        return self._syntax.may_follow_text or not self._has_text

    def _open(self, lead: str) -> None:
        self._call = _Call(lead)

    def _release(self) -> str:
        held = "".join(self._blanks) + self._held
        self._blanks.clear()
        self._held = ""
        return held

    def _text(self, text: str) -> Found:
        self._has_text, self._follows_call = True, False
        return Found("text", text)

    def _read_text(self, character: str) -> Iterator[Found]:
        if self._follows_call and not (self._held or self._blanks) and character in _BETWEEN_CALLS:
            return
        if self._may_open and not self._held and character.isspace():
            self._blanks.append(character)
            return
        tail = self._held + character
        opener = self._syntax.opener
        if self._may_open and opener == "brace" and tail == "{":
            self._open(self._release())
            yield from self.push(character)
        elif self._may_open and opener == "text" and tail == CALL_OPENING:
            self._open(self._release() + character)
        elif self._follows_call and tail == CALL_CLOSING:
            self._release()
        elif self._may_open and self._may_become_tag(tail):
            self._held = tail
        elif self._may_open and self._held:  # the character that spoilt one tag may start another
            yield self._text(self._release())
            yield from self.push(character)
        else:
            yield self._text(self._release() + character)

    def _may_become_tag(self, tail: str) -> bool:
        opens = self._syntax.opener == "text" and CALL_OPENING.startswith(tail)
        return opens or (self._follows_call and CALL_CLOSING.startswith(tail))

    def _read_call(self, call: _Call, character: str) -> Iterator[Found]:
        is_stray = not call.is_in_string and (character == "<" if call.depth else character not in "{ \t\r\n")
        if is_stray:
            yield from self._end_call(call)
            yield from self.push(character)
            return
        depth = call.depth
        call.take(character)
        is_first_nesting = (depth, call.depth) == (1, 2) and not call.has_nested
        call.has_nested |= is_first_nesting
        if is_first_nesting and (header := _HEADER.fullmatch("".join(call.written))) and self._is_callable(header[1]):
            call.has_name = call.is_in_arguments = True
            yield Found("name", header[1])
        if call.is_in_arguments:
            call.is_in_arguments = call.depth > 1
            yield Found("arguments", character)
        if (depth and not call.depth) or self._is_plain_json(call):
            yield from self._end_call(call)

    def _is_callable(self, name: object) -> bool:
        """Between tags, a name that the model made up is still a call. The client will tell it so."""
        return isinstance(name, str) and bool(name) and (self._syntax.opener != "brace" or name in self._syntax.names)

    def _is_plain_json(self, call: _Call) -> bool:
        """An answer in JSON is let through as soon as its first key shows that it is no call."""
        if self._syntax.opener != "brace" or len(call.written) > 32:
            return False
        start = "".join("".join(call.written).split())
        return not any(start.startswith(key) or key.startswith(start) for key in _FIRST_KEYS)

    def _end_call(self, call: _Call) -> Iterator[Found]:
        self._call = None
        if not call.has_name:
            written = "".join(call.written)
            if not (parsed := self._parse(written)):
                if not self._syntax.is_required:
                    yield self._text(call.lead + written)
                return
            yield from parsed
        self._follows_call = True
        self.num_calls += 1

    def _parse(self, written: str) -> list[Found]:
        """A call that could not be streamed: its keys are in another order, or its arguments missing or quoted."""
        try:
            fields = from_json(written)
            name, arguments = fields.pop("name"), fields.pop("arguments", None) or fields.pop("parameters", None) or {}
            arguments = from_json(arguments) if isinstance(arguments, str) else arguments
        except (ValueError, KeyError):
            return []
        is_answer = self._syntax.opener == "brace" and fields.keys() - {"type", "parameters"}
        if is_answer or not self._is_callable(name) or not isinstance(arguments, dict):
            return []
        return [Found("name", name), Found("arguments", to_json(arguments, inf_nan_mode="null").decode())]
