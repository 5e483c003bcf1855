"""Writes JSON a piece at a time, so that a large reply is never whole in memory and never holds up the event loop."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any, Protocol, TypeVar

from fastapi import Response
from fastapi.responses import StreamingResponse
from pydantic_core import to_json

Item = TypeVar("Item")
Item_co = TypeVar("Item_co", covariant=True)

_BATCH_ITEMS = 64
_CHUNK_BYTES = 64 << 10
_PLACEHOLDER = secrets.token_hex(16)  # Nobody can guess it, so no text holds it.
_QUOTED_PLACEHOLDER = to_json(_PLACEHOLDER)


class Items(Protocol[Item_co]):
    """A collection that has a length and can be iterated more than once."""

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Item_co]: ...


class LazyList:
    """A JSON list whose items are made while it is written. As a dataclass, pydantic would write its fields."""

    def __init__(self, convert: Callable[[Any], Any], sources: Iterable[Any], batch_size: int = _BATCH_ITEMS) -> None:
        self._convert = convert
        self._sources = sources
        self.batch_size = batch_size

    def __iter__(self) -> Iterator[Any]:
        return map(self._convert, self._sources)


def lazy_map(
    convert: Callable[[Item], Any], sources: Items[Item], batch_size: int = _BATCH_ITEMS
) -> list[Any] | LazyList:
    """A short list is made at once, which is quicker."""
    if len(sources) <= batch_size:
        return list(map(convert, sources))
    return LazyList(convert, sources, batch_size)


def json_pieces(value: Any, *, ensure_ascii: bool = False) -> Iterator[bytes]:
    lazy_lists: list[LazyList] = []

    def postpone(lazy_list: LazyList) -> str:
        lazy_lists.append(lazy_list)
        return _PLACEHOLDER

    outline = to_json(value, ensure_ascii=ensure_ascii, inf_nan_mode="null", fallback=postpone)
    if not lazy_lists:
        yield outline
        return
    first, *others = outline.split(_QUOTED_PLACEHOLDER)
    del outline
    yield first
    for lazy_list, following in zip(lazy_lists, others, strict=True):
        yield from _list_pieces(lazy_list, ensure_ascii)
        yield following


def in_chunks(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Joins small pieces, so that each write to a socket is worth its cost."""
    waiting: list[bytes] = []
    size = 0
    for piece in pieces:
        waiting.append(piece)
        size += len(piece)
        if size >= _CHUNK_BYTES:
            yield b"".join(waiting)
            waiting.clear()
            size = 0
    if size:
        yield b"".join(waiting)


def json_response(body: Mapping[str, Any], status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    chunks = in_chunks(json_pieces(body))
    opening = list(islice(chunks, 2))
    if len(opening) == 1:
        return Response(opening[0], status, headers, "application/json")
    return StreamingResponse(_taking_turns(chain(opening, chunks)), status, headers, "application/json")


def _list_pieces(lazy_list: LazyList, ensure_ascii: bool) -> Iterator[bytes]:
    items = iter(lazy_list)
    separator = b""
    yield b"["
    while batch := list(islice(items, lazy_list.batch_size)):
        pieces = json_pieces(batch, ensure_ascii=ensure_ascii)
        # Each batch is written as a list, whose own brackets are left out.
        previous = next(pieces)[1:]
        yield separator
        for piece in pieces:
            yield previous
            previous = piece
        yield previous[:-1]
        separator = b","
    yield b"]"


async def _taking_turns(chunks: Iterable[bytes]) -> AsyncIterator[bytes]:
    for chunk in chunks:
        yield chunk
        await asyncio.sleep(0)  # A send to a quick reader never waits, so nothing else would run.
