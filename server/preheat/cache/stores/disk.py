"""KV on disk, where it outlives the process."""

import functools
import logging
import math
import shutil
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from queue import SimpleQueue
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar

from preheat.cache.keys import Retention, Selection
from preheat.cache.nodes import PageNode
from preheat.cache.stores.base import Buffer, Fetch, PageMover, Row, tidy_interval
from preheat.cache.stores.damage import may_be_damage
from preheat.cache.stores.folder import HEADER_BYTES, CacheFolder

logger = logging.getLogger(__name__)

_DEFAULT_MAX_BYTES = 20 << 30
_MAX_RESERVE_BYTES = 2 << 30
_BLOCK_BYTES = 4096
_ROW_BYTES = 512
_NUM_READERS = 2


class DiskSettings(NamedTuple):
    data_dir: Path
    max_bytes: int | None
    expiry_seconds: float


def entry_bytes(page_bytes: int) -> int:
    """What a page takes on disk: its file, in whole blocks, and its row in the catalog."""
    return math.ceil((page_bytes + HEADER_BYTES) / _BLOCK_BYTES) * _BLOCK_BYTES + _ROW_BYTES


_P = ParamSpec("_P")
_T = TypeVar("_T")


def _retried_after_damage(
    method: Callable[Concatenate["DiskStore", _P], _T],
) -> Callable[Concatenate["DiskStore", _P], _T]:
    @functools.wraps(method)
    def attempt(store: "DiskStore", /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        try:
            return method(store, *args, **kwargs)
        except Exception as error:
            if not may_be_damage(error):
                raise
        store.folder.reopen()
        return method(store, *args, **kwargs)

    return attempt


class DiskStore:
    name = "disk"
    retention = Retention.DISK

    def __init__(self, settings: DiskSettings, model_key: bytes, mover: PageMover) -> None:
        self._settings = settings
        self._model_key = model_key
        self._mover = mover
        self.folder = CacheFolder(settings.data_dir)
        self.tidy_seconds = tidy_interval(settings.expiry_seconds)
        self._rows_at_start = self.folder.catalog.rows(model_key)
        self._entry_bytes = entry_bytes(mover.page_bytes)
        self.max_bytes = settings.max_bytes or min(_DEFAULT_MAX_BYTES, self._room() // 4)
        self.capacity_pages = min(self.max_bytes, self._room()) // self._entry_bytes
        self._write_buffer, *for_readers = mover.host_buffers(1 + _NUM_READERS)
        self._read_buffers: SimpleQueue[Buffer] = SimpleQueue()
        for buffer in for_readers:
            self._read_buffers.put(buffer)
        self._readers = ThreadPoolExecutor(_NUM_READERS, "disk reader")
        self._was_full = False

    def take_rows(self) -> list[Row]:
        """What earlier runs of this model left. Their KV has not been read."""
        rows = self._rows_at_start
        self._rows_at_start = []
        return rows

    @_retried_after_damage
    def save(self, nodes: Sequence[PageNode], fetch: Fetch) -> tuple[list[PageNode], list[bytes]]:
        folder = self.folder
        catalog = self.folder.catalog
        cap = self._cap()
        with catalog.transaction():
            catalog.add(nodes, self._model_key, self._entry_bytes)
            folder.remove(evicted := catalog.over(cap, time.time()))
        saved = []
        try:
            for node in nodes:
                if catalog.has(node.key) and fetch(node, self._write_buffer):
                    folder.write(node.key, self._write_buffer)
                    saved.append(node)
        finally:
            with catalog.transaction():
                # Another process may have removed a row while its file was being written.
                saved = [node for node in saved if catalog.has(node.key)]
                folder.remove([node.key for node in set(nodes).difference(saved)])
        return saved, evicted

    def load(self, nodes: Sequence[PageNode], pages: Sequence[int]) -> int:
        first_missing = len(nodes)

        def read_share(first: int) -> int:
            nonlocal first_missing
            buffer = self._read_buffers.get()
            try:
                for index in range(first, len(nodes), _NUM_READERS):
                    if index > first_missing or not self.folder.read(nodes[index].key, buffer):
                        first_missing = min(index, first_missing)  # This only spares the other threads work.
                        return index
                    self._mover.write_pages([pages[index]], [buffer])
                return len(nodes)
            finally:
                self._read_buffers.put(buffer)

        shares = [self._readers.submit(read_share, first) for first in range(_NUM_READERS)]
        wait(shares)  # Even if one share fails, no page may be written to after this returns.
        return min(share.result() for share in shares)

    @_retried_after_damage
    def touch(self, nodes: Sequence[PageNode]) -> list[bytes]:
        catalog = self.folder.catalog
        with catalog.transaction():
            if catalog.touch(nodes) == len(nodes):
                return []
            return [node.key for node in nodes if not catalog.has(node.key)]

    @_retried_after_damage
    def drop(self, keys: Sequence[bytes]) -> None:
        with self.folder.catalog.transaction():
            self.folder.remove(keys)

    def erase(self, selection: Selection) -> None:
        self.folder.reopen()  # A damaged row or index could hide pages without any error.
        self.folder.erase(selection)

    @_retried_after_damage
    def tidy(self) -> set[bytes]:
        """Expire and evict pages. This is also how the entries of other models and versions age out."""
        catalog = self.folder.catalog
        now = time.time()
        self.folder.expire(now, self._settings.expiry_seconds)
        with catalog.transaction():
            self.folder.remove(catalog.over(self._cap(), now))
        return catalog.keys()

    def _room(self) -> int:
        """What the cache could take and still leave the disk a reserve."""
        disk = shutil.disk_usage(self.folder.path)
        return max(self.folder.catalog.total_bytes + disk.free - min(_MAX_RESERVE_BYTES, disk.total // 10), 0)

    def _cap(self) -> int:
        room = self._room()
        is_full = room < min(self.max_bytes, self.folder.catalog.total_bytes + 64 * self._entry_bytes)
        if is_full and not self._was_full:
            logger.warning("The disk that holds %s is nearly full, so the cache there is cut short.", self.folder.path)
        self._was_full = is_full
        return min(self.max_bytes, room)
