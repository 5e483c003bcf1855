"""Runs a store behind the scheduler's back: writes trail the computing, and loads overlap it.

Only the scheduler's thread changes nodes. The tier's threads read them, and `post` their results back.
A page is not held while it is written out, so a slow disk never costs a request its memory. Instead, the
writer checks afterwards that the page stayed put.
"""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

from preheat.cache.index import PrefixIndex
from preheat.cache.keys import Retention, Selection
from preheat.cache.nodes import FULL_PAGE_BYTES, PageNode
from preheat.cache.stores.base import Buffer, PageMover, Store
from preheat_model.errors import first_line

logger = logging.getLogger(__name__)

Post = Callable[[Callable[[], None]], None]
"""Has a function called on the scheduler's thread."""

_GATHER_SECONDS = 1  # A write waits this long, so that others can join its batch.
_BATCH_BYTES = 32 << 20
_BURST_SECONDS = 400  # This many seconds' worth of the write rate may be used at once.
_MAX_PENDING = 1 << 18
_NEGLIGIBLE_SECONDS = 0.02
_RATE_LIFETIME_SECONDS = 120  # After this long, a tier that was too slow gets another try.
_COMPLAINT_SECONDS = 60


class Tier:
    def __init__(self, store: Store, index: PrefixIndex, mover: PageMover, post: Post, write_rate: float) -> None:
        """`write_rate` is in bytes a second."""
        self.store = store
        self.name = store.name
        self._index = index
        self._mover = mover
        self._post = post
        self._write_rate = write_rate
        self._written_until = -math.inf
        self.is_worth_writing = True
        self._seconds_per_page = 0.0
        self._measured_at = -math.inf
        self._complained_at = -math.inf

        self._changed = threading.Condition()
        self._pending: dict[PageNode, None] = {}
        self._erasures: list[tuple[Selection, Future[None]]] = []
        self._flushes: list[Future[None]] = []
        self._due_at = math.inf
        self._is_closing = False
        self._unposted: set[PageNode] = set()  # These are saved, but the scheduler's thread does not know it yet.
        self._loader = ThreadPoolExecutor(1, f"{self.name} loader")
        self._writer = threading.Thread(target=self._write_behind, name=f"{self.name} writer", daemon=True)
        self._writer.start()

    # The methods below run on the scheduler's thread.

    def offer(self, nodes: Iterable[PageNode], *, urgent: bool) -> None:
        """Bring the store up to date on these nodes: save, touch or drop them."""
        with self._changed:
            if len(self._pending) < _MAX_PENDING:
                self._pending.update(dict.fromkeys(nodes))
            if (due_at := time.monotonic() + (0 if urgent else _GATHER_SECONDS)) < self._due_at:
                self._due_at = due_at
                self._changed.notify()

    def beats(self, num_pages: int, compute_seconds: float) -> bool:
        """Whether loading is quicker than computing, as far as either has been measured."""
        return num_pages * self._recent_seconds_per_page() <= max(compute_seconds, _NEGLIGIBLE_SECONDS)

    def weigh(self, compute_seconds_per_page: float) -> None:
        self.is_worth_writing = self._recent_seconds_per_page() <= compute_seconds_per_page

    def load(self, nodes: Sequence[PageNode], pages: Sequence[int], done: Callable[[int], None]) -> None:
        """`done` gets the number of pages that arrived."""

        def work() -> None:
            # This wait is not timed, since it says nothing of the store's rate.
            self._attempt(self._mover.begin_load, None)
            started_at = time.monotonic()
            count = self._attempt(partial(self.store.load, nodes, pages), 0)
            self._post(partial(finish, count, time.monotonic() - started_at))

        def finish(count: int, seconds: float) -> None:
            if seconds > _NEGLIGIBLE_SECONDS and count >= 8:  # Smaller loads measure only the latency.
                self._seconds_per_page = seconds / count
                self._measured_at = time.monotonic()
            # The missing pages will be computed, and so saved again.
            self._note([], [node.key for node in nodes[count:]])
            done(count)

        self._loader.submit(work)

    def erase(self, selection: Selection) -> Future[None]:
        with self._changed:
            self._erasures.append((selection, erased := Future[None]()))
            self._changed.notify()
        return erased

    def flush(self) -> Future[None]:
        """The future is done when all offered nodes have been handled, as far as the write rate allows."""
        with self._changed:
            self._flushes.append(flushed := Future[None]())
            self._due_at = -math.inf
            self._changed.notify()
        return flushed

    def close(self, seconds: float) -> None:
        """Write what is pending, at any rate, for at most this long."""
        with self._changed:
            self._is_closing = True
            self._changed.notify()
        self._writer.join(seconds)

    def _recent_seconds_per_page(self) -> float:
        if time.monotonic() < self._measured_at + _RATE_LIFETIME_SECONDS:
            return self._seconds_per_page
        return 0.0

    def _note(self, saved: list[PageNode], gone: list[bytes]) -> None:
        for node in filter(None, map(self._index.nodes.get, gone)):
            if self.name in node.tiers:
                node.tiers = tuple(name for name in node.tiers if name != self.name)
                if self.store.retention == Retention.DISK:
                    # It may have been erased, so only a new request that allows the disk may bring it back.
                    node.retention = min(node.retention, Retention.MEMORY)
                self._index.note_moved(node)
        for node in saved:
            if self.name not in node.tiers:
                node.tiers += (self.name,)
            if node in self._index:
                self._index.note_moved(node)
        self._unposted.difference_update(saved)

    def _keep_only(self, keys: set[bytes]) -> None:
        """Note which pages the store still has, since pages expire and other servers evict them."""
        self._note([], [key for key, node in self._index.nodes.items() if self.name in node.tiers and key not in keys])

    # The methods below run on the writer's thread.

    def _write_behind(self) -> None:
        tidy_at = 0.0
        while True:
            with self._changed:
                while (
                    not (self._erasures or self._is_closing)
                    and (wait := min(self._due_at, tidy_at) - time.monotonic()) > 0
                ):
                    self._changed.wait(wait)
                erasures = self._erasures
                flushes = self._flushes
                self._erasures = []
                self._flushes = []
                nodes = list(self._pending)
                self._pending = {}
                self._due_at = math.inf
                is_last_round = self._is_closing
            for selection, erased in erasures:
                try:
                    self.store.erase(selection)
                    erased.set_result(None)
                except Exception as error:
                    erased.set_exception(error)
            self._attempt(partial(self._update, nodes), None)
            if not is_last_round and time.monotonic() >= tidy_at:
                self._attempt(lambda: self._post(partial(self._keep_only, self.store.tidy())), None)
                tidy_at = time.monotonic() + self.store.tidy_seconds
            for flushed in flushes:
                flushed.set_result(None)
            if is_last_round:
                return

    def _update(self, nodes: list[PageNode]) -> None:
        stored = []
        unstored = []
        dropped = []
        for node in nodes:
            is_stored = self.name in node.tiers or node in self._unposted
            if node not in self._index:
                if is_stored and node.key not in self._index.nodes:
                    dropped.append(node.key)
            elif is_stored:
                stored.append(node)
            elif self._should_save(node):
                unstored.append(node)
        if dropped:
            self.store.drop(dropped)
        if stored and (gone := self.store.touch(stored)):
            self._post(partial(self._note, [], gone))
        unstored.sort(key=lambda node: node.depth)  # A page is of no use without those before it.
        batch_size = max(1, _BATCH_BYTES // self._mover.page_bytes)
        for first in range(0, len(unstored), batch_size):
            if self._erasures or (not self._is_closing and self._written_until > time.monotonic()):
                return self._postpone(unstored[first:])
            saved, evicted = self.store.save(unstored[first : first + batch_size], self._fetch)
            self._unposted.update(saved)
            self._post(partial(self._note, saved, evicted))
            seconds = len(saved) * self._mover.page_bytes / self._write_rate
            self._written_until = max(self._written_until, time.monotonic() - _BURST_SECONDS) + seconds
        return None

    def _should_save(self, node: PageNode) -> bool:
        if node.retention < self.store.retention:
            return False
        is_growing = node.num_users and len(node.tokens) < FULL_PAGE_BYTES
        return node.page is not None and not is_growing and (self.is_worth_writing or node.pinned_until > time.time())

    def _postpone(self, nodes: list[PageNode]) -> None:
        with self._changed:
            self._pending.update(dict.fromkeys(nodes))
            self._due_at = min(self._due_at, self._written_until)

    def _fetch(self, node: PageNode, target: Buffer) -> bool:
        num_moves = node.num_moves
        page = node.page
        if page is None or node.root.is_erased:
            return False
        self._mover.read_page(page, node.num_tokens, target)
        return node.num_moves == num_moves

    def _attempt(self, work: Callable[[], Any], fallback: Any) -> Any:
        """Return `fallback` if the work fails, so that a failing tier costs only cache hits."""
        try:
            return work()
        except Exception as error:
            if time.monotonic() > self._complained_at + _COMPLAINT_SECONDS:
                self._complained_at = time.monotonic()
                logger.warning(
                    "The %s cache failed, and prompts may be computed again: %s", self.name, first_line(error)
                )
            return fallback
