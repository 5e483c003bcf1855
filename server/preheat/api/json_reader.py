"""Parses a request's JSON, unless that would take far more memory than its bytes do."""

import codecs
import contextlib
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from pydantic_core import from_json

from preheat.errors import RequestError, TooLargeError
from preheat.sizes import format_bytes

MAX_CONTAINERS = 150_000
MAX_STRINGS = 400_000
MAX_VALUES = 2_000_000
MAX_WIDE_BYTES = 12 << 20
"""This limits the strings that are not plain ASCII. One emoji makes Python store a string in four bytes a character."""

# Each limit has the characters that count towards it, and how many of them make one. An empty object is two bytes
# of JSON, and over 500 once it has been validated as a part of a message.
_LIMITS = (
    ("objects and lists", b"{[", 1, MAX_CONTAINERS),
    ("strings", b'"', 2, MAX_STRINGS),
    ("values", b",:", 1, MAX_VALUES),
)
_ALWAYS_FITTING_BYTES = min(limit for *_, limit in _LIMITS)
_SLICE_BYTES = 256 << 10
_MAX_EXAMINED_BYTES = 4 << 20
_STRING = re.compile(rb'"[^"]*"')
_SURROGATE = re.compile("[\ud800-\udfff]")


class LoneSurrogateError(ValueError):
    def __init__(self, location: list[str | int]) -> None:
        self.location = location


def parse_json(data: bytes) -> Any:
    """A large body takes a while, so call this in a thread."""
    data = data.removeprefix(codecs.BOM_UTF8)
    # Most bodies fit even if the punctuation within their strings is counted, which is much quicker.
    if len(data) > _ALWAYS_FITTING_BYTES and _passed_limit([data]) and (limit := _passed_limit(_structure_of(data))):
        raise TooLargeError(f"The request body holds more than {limit}.", code="body_too_large")
    if len(data) > MAX_WIDE_BYTES and _count_wide_bytes(data) > MAX_WIDE_BYTES:
        message = f"The request body holds more than {format_bytes(MAX_WIDE_BYTES)} of strings that are not all ASCII."
        raise TooLargeError(message, code="body_too_large")
    try:
        return from_json(data)
    except ValueError as error:
        if len(data) <= _MAX_EXAMINED_BYTES and (location := _locate_surrogate(data)) is not None:
            raise LoneSurrogateError(location) from None
        raise RequestError(f"The request body is not valid JSON: {error}") from None


def _passed_limit(slices: Iterable[bytes]) -> str | None:
    counts = Counter[str]()
    for data in slices:
        for name, characters, per_item, limit in _LIMITS:
            counts[name] += sum(map(data.count, characters))
            if counts[name] > limit * per_item:
                return f"{limit:,} JSON {name}"
    return None


def _structure_of(data: bytes) -> Iterator[bytes]:
    """The JSON with its strings emptied, a slice at a time."""
    unescaped = _without_escaped_quotes(data)
    num_quotes = 0
    for start in range(0, len(unescaped), _SLICE_BYTES):
        parts = unescaped[start : start + _SLICE_BYTES].split(b'"')
        yield b"".join(parts[num_quotes % 2 :: 2]) + b'"' * (len(parts) - 1)
        num_quotes += len(parts) - 1


def _count_wide_bytes(data: bytes) -> int:
    strings = (match[0] for match in _STRING.finditer(_without_escaped_quotes(data)))
    return sum(len(string) for string in strings if not string.isascii() or b"\\u" in string)


def _without_escaped_quotes(data: bytes) -> bytes:
    """Remove escaped quotes, so that each remaining quote opens or closes a string."""
    return data.replace(b"\\\\", b"_").replace(b'\\"', b"_")


def _locate_surrogate(data: bytes) -> list[str | int] | None:
    """The string that holds one, or the object that has one in a key. Python's own parser lets them through."""
    with contextlib.suppress(ValueError, RecursionError):
        return _find_surrogate(json.loads(data.decode()))
    return None


def _find_surrogate(value: Any) -> list[str | int] | None:
    if isinstance(value, str):
        return [] if _SURROGATE.search(value) else None
    entries: Iterable[tuple[str | int, Any]] = ()
    if isinstance(value, list):
        entries = enumerate(value)
    elif isinstance(value, dict):
        if any(map(_SURROGATE.search, value)):
            return []
        entries = value.items()
    for key, item in entries:
        if (location := _find_surrogate(item)) is not None:
            return [key, *location]
    return None
