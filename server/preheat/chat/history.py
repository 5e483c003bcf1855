"""Remembers replies with the messages that led to them, so that a later request can go on from one by its id."""

import threading
from collections import defaultdict
from typing import Any, NamedTuple, Protocol

from cachetools import LRUCache
from pydantic_core import from_json, to_json

from preheat.cache.keys import Owner, Scope, Selection
from preheat_model.text.template import Message

MAX_BYTES_PER_TENANT = 64 << 20
_ENTRY_OVERHEAD = 512


class History(NamedTuple):
    messages: list[Message]
    reply: dict[str, Any]

    @classmethod
    def decode(cls, data: bytes) -> "History":
        return cls(*from_json(data))

    def encode(self) -> bytes:
        """A long list in the reply may be any iterable."""
        return to_json(self, inf_nan_mode="null", fallback=list)


class HistoryStore(Protocol):
    """Its methods block, so call them in a thread."""

    def put(self, scope: Scope, reply_id: str, history: History) -> None: ...

    def get(self, tenant: str, reply_id: str) -> History | None: ...

    def delete(self, tenant: str, reply_id: str) -> bool: ...

    def erase(self, selection: Selection) -> None: ...


class _Entry(NamedTuple):
    owner: Owner
    data: bytes

    @property
    def size(self) -> int:
        return len(self.data) + _ENTRY_OVERHEAD


class LocalHistoryStore:
    """Keeps histories in memory. Each tenant's least recently used are dropped first."""

    def __init__(self, max_bytes: int = MAX_BYTES_PER_TENANT) -> None:
        self._max_bytes = max_bytes
        self._lock = threading.Lock()
        self._tenants = defaultdict[str, LRUCache[str, _Entry]](lambda: LRUCache(max_bytes, lambda entry: entry.size))

    def put(self, scope: Scope, reply_id: str, history: History) -> None:
        entry = _Entry(scope.owner, history.encode())
        if entry.size <= self._max_bytes:
            with self._lock:
                self._tenants[scope.tenant][reply_id] = entry

    def get(self, tenant: str, reply_id: str) -> History | None:
        with self._lock:
            entry = self._tenants[tenant].get(reply_id)
        return History.decode(entry.data) if entry else None

    def delete(self, tenant: str, reply_id: str) -> bool:
        with self._lock:
            return self._tenants[tenant].pop(reply_id, None) is not None

    def erase(self, selection: Selection) -> None:
        with self._lock:
            for entries in self._tenants.values():
                for reply_id in [key for key in list(entries) if selection.covers(entries[key].owner)]:
                    del entries[reply_id]
