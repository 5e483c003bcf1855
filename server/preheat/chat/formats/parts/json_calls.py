"""Calls that are written as JSON. Their arguments are passed on as they come, and just as they were written."""

import json
import re
from collections.abc import Mapping

from pydantic_core import from_json, to_json

from preheat.chat.formats.parts.inline import InlineFormat
from preheat.chat.formats.parts.reply import Reply
from preheat.chat.formats.parts.stream import BLANKS, MarkerToken, Wait
from preheat.chat.json_rules import Rules, literal

JSON_FILLER = BLANKS + ";,}"

_HEADER = re.compile(
    r'\s*\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\\x00-\x1f]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{'
)
_FIRST_KEYS = ('{"name"', '{"type"', '{"parameters"', '{"arguments"')
_MAX_FIRST_KEY_END = 32


class _Nesting:
    """Follows the brackets and strings of a JSON object."""

    def __init__(self) -> None:
        self.depth = 0
        self._is_in_string = False
        self._is_escaped = False

    def admits(self, symbol: str) -> bool:
        """False for what shows that the model has left the object unfinished, or has not begun one."""
        if not symbol or self._is_in_string:
            return bool(symbol)
        if self.depth:
            return symbol != "<" and not isinstance(symbol, MarkerToken)
        return symbol in "{" + BLANKS

    def take(self, symbol: str) -> str:
        if self._is_escaped:
            self._is_escaped = False
        elif self._is_in_string:
            self._is_escaped = symbol == "\\"
            self._is_in_string = symbol != '"'
        else:
            self._is_in_string = symbol == '"'
            self.depth += (symbol in "{[") - (symbol in "}]")
        return symbol


def read_json_arguments(reply: Reply) -> Wait[None]:
    """An object, in a call that has been started. A call that has none gets an empty one, unless it was cut short."""
    yield from reply.stream.skip()
    if (yield from reply.stream.accept("{")):
        nesting = _Nesting()
        reply.add_arguments(nesting.take("{"))
        yield from _pass_arguments(reply, nesting, outer_depth=0)
    elif (yield from reply.stream.peek()):
        reply.add_arguments("{}")
    reply.end_call()


def _pass_arguments(reply: Reply, nesting: _Nesting, *, outer_depth: int) -> Wait[None]:
    while nesting.depth > outer_depth and nesting.admits((yield from reply.stream.peek())):
        reply.add_arguments(nesting.take(reply.stream.take()))


def read_json_call(reply: Reply, *, is_bare: bool, is_spaced: bool = False) -> Wait[bool]:
    """An object with a name and arguments. With no marker before it, it must name one of the tools.

    After a marker, a name that the model made up is still a call. The client will tell it so.
    Arguments that cannot be streamed are written anew, with a space after commas and colons if `is_spaced`.
    """
    stream = reply.stream
    nesting = _Nesting()
    written: list[str] = []
    has_nested = False
    while nesting.admits((yield from stream.peek())):
        depth = nesting.depth
        written.append(nesting.take(stream.take()))
        if nesting.depth == 2 and not has_nested:
            has_nested = True
            header = _HEADER.fullmatch("".join(written))
            if header and (not is_bare or header[1] in reply.expected.tools):
                yield from _stream_call(reply, header[1], nesting)
                return True
        if (depth and not nesting.depth) or (is_bare and _is_plain_json(written)):
            break
    return _add_whole_call(reply, "".join(written), is_bare, is_spaced)


def _stream_call(reply: Reply, name: str, nesting: _Nesting) -> Wait[None]:
    reply.start_call(name)
    reply.add_arguments("{")
    yield from _pass_arguments(reply, nesting, outer_depth=1)
    while nesting.depth and nesting.admits((yield from reply.stream.peek())):
        nesting.take(reply.stream.take())
    reply.end_call()


def _is_plain_json(written: list[str]) -> bool:
    """An answer in JSON is let through as soon as its first key shows that it is no call."""
    if len(written) > _MAX_FIRST_KEY_END:
        return False
    start = "".join("".join(written).split())
    return not any(start.startswith(key) or key.startswith(start) for key in _FIRST_KEYS)


def _add_whole_call(reply: Reply, written: str, is_bare: bool, is_spaced: bool) -> bool:
    """A call that could not be streamed: its keys are in another order, or its arguments missing or quoted."""
    try:
        fields = from_json(written)
        name = fields.pop("name")
        arguments = fields.pop("arguments", None) or fields.pop("parameters", None) or {}
        if isinstance(arguments, str):
            arguments = from_json(arguments)
    except (ValueError, KeyError):
        return False
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        return False
    if is_bare and (name not in reply.expected.tools or fields.keys() - {"type", "parameters"}):
        return False
    reply.start_call(name)
    text = to_json(arguments, inf_nan_mode="null").decode()
    reply.add_arguments(json.dumps(json.loads(text), ensure_ascii=False) if is_spaced else text)
    reply.end_call()
    return True


def json_call_rule(name: str, arguments: str, key: str = "arguments") -> str:
    header = literal(f'{{"name": {literal(name)}, "{key}": ')
    return f'{header} {arguments} "}}"'


class JsonListFormat(InlineFormat):
    """One marker, and then a JSON list of all the calls. Models often leave the marker out."""

    bare_opening = "["
    filler = JSON_FILLER + "]"

    def read_call(self, reply: Reply, opening: str) -> Wait[None]:
        stream = reply.stream
        yield from stream.skip()
        yield from stream.accept("[")
        yield from stream.skip()
        while (yield from read_json_call(reply, is_bare=not opening, is_spaced=True)):
            yield from stream.skip(JSON_FILLER)
            if not (yield from stream.find("{")):
                return
            stream.recording = []

    def call_rule(self, name: str, arguments: str) -> str:
        return json_call_rule(name, arguments)

    def call_rules(self, arguments: Mapping[str, str], is_single: bool) -> Rules:
        others = "" if is_single else '(", " call)*'
        calls = f'" "? "[" call {others} "]" {self.markers.rule(*self.closings[:1])}'
        return super().call_rules(arguments, is_single) | {"after_opening": calls}

    def free_rules(self) -> Rules:
        """A reply that starts with a list of objects could be read as calls, so it must follow their rules."""
        rules = super().free_rules()
        return rules | {
            "PROSE": rules["PROSE"] + r" & ~/\s*\[\s*\{(?s:.*)/",
            "answer": rules["answer"] + " | after_opening",
        }
