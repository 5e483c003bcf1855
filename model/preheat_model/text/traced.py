"""A string that remembers where its characters came from while a template trims, splits and joins it."""

from collections.abc import Iterable
from typing import Any, NamedTuple, SupportsIndex

_MAX_PIECES = 150_000


class Source(NamedTuple):
    kind: str
    """A message's role, `tools`, or `template`."""
    path: str = ""
    """The request's field, such as `messages[2].content`."""
    item: int = 0
    """The message's or the tool's index."""


TEMPLATE = Source("template")


class Span(NamedTuple):
    """Characters `start` to `stop` are those of `source` from `offset` on."""

    start: int
    stop: int
    source: Source
    offset: int = 0


class Traced(str):
    """Characters outside every span are the template's own, as are the results of methods not defined here."""

    spans: list[Span]

    @classmethod
    def whole(cls, text: str, source: Source) -> "Traced":
        return cls.with_spans(text, [Span(0, len(text), source)] if text else [])

    @classmethod
    def with_spans(cls, text: str, spans: list[Span]) -> "Traced":
        traced = cls(text)
        traced.spans = spans
        return traced

    def __str__(self) -> str:
        return self

    def __add__(self, other: str) -> str:
        return concat((self, other))

    def __radd__(self, other: str) -> str:
        return concat((other, self))

    def __getitem__(self, key: SupportsIndex | slice) -> str:
        text = super().__getitem__(key)
        if not isinstance(key, slice) or key.step not in (None, 1):
            return text
        first, last, _ = key.indices(len(self))
        spans = [
            Span(max(start - first, 0), min(stop, last) - first, source, offset + max(first - start, 0))
            for start, stop, source, offset in self.spans
            if max(start, first) < min(stop, last)
        ]
        return Traced.with_spans(text, spans)

    def lstrip(self, chars: str | None = None, /) -> str:
        return self[len(self) - len(super().lstrip(chars)) :]

    def rstrip(self, chars: str | None = None, /) -> str:
        return self[: len(super().rstrip(chars))]

    def strip(self, chars: str | None = None, /) -> str:
        return self.lstrip(chars).rstrip(chars)

    def split(self, sep: str | None = None, maxsplit: SupportsIndex = -1) -> list[str]:
        return self._locate(super().split(sep, maxsplit), sep)

    def rsplit(self, sep: str | None = None, maxsplit: SupportsIndex = -1) -> list[str]:
        return self._locate(super().rsplit(sep, maxsplit), sep)

    def replace(self, old: str, new: str, /, count: SupportsIndex = -1) -> str:
        if old:
            return join(self.split(old, count), new)
        return super().replace(old, new, count)

    def _locate(self, pieces: list[str], separator: str | None) -> list[str]:
        if len(pieces) > _MAX_PIECES:  # Each takes hundreds of bytes once it knows its source.
            raise ValueError(f"a text holds {separator!r} more than {_MAX_PIECES:,} times")
        located = []
        cursor = 0
        for piece in pieces:
            cursor = self.index(piece, cursor)
            located.append(self[cursor : cursor + len(piece)])
            cursor += len(piece) + len(separator or "")
        return located


def concat(pieces: Iterable[str]) -> Traced:
    pieces = list(pieces)
    spans = []
    shift = 0
    for piece in pieces:
        if isinstance(piece, Traced):
            spans += [Span(start + shift, stop + shift, source, offset) for start, stop, source, offset in piece.spans]
        shift += len(piece)
    return Traced.with_spans("".join(pieces), spans)


def join(pieces: Iterable[Any], separator: str = "") -> str:
    return concat([part for piece in pieces for part in (separator, str(piece))][1:])


def describe(text: str, value: Any) -> str:
    """Credit `text`, which spells out `value`, to the source of the first traced string inside `value`."""
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, Traced) and item.spans:
            return Traced.whole(text, item.spans[0].source)
        if isinstance(item, dict):
            pending += reversed([part for pair in item.items() for part in pair])
        elif isinstance(item, list | tuple):
            pending += reversed(item)
    return text
