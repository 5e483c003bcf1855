"""Writes to the ledger for the event loop. Queued writes share one transaction, and are retried until they succeed."""

import asyncio
import contextlib
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from preheat.billing import ledger
from preheat.billing.database import Database
from preheat.billing.ledger import Entry, Grant, ReservationRequest
from preheat.billing.liveness import LivenessLock
from preheat.errors import StorageError, UnavailableError

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 0.25
_MAINTENANCE_SECONDS = 2
_MAX_BATCH = 500
_MAX_BACKLOG = 100_000


@dataclass
class _Task:
    work: ReservationRequest | Entry | str
    """A string names a request whose reservation is to be released."""
    is_awaited_in_outage: bool
    done: asyncio.Future[Any] = field(default_factory=lambda: asyncio.get_running_loop().create_future())


class LedgerWriter:
    def __init__(self, database: Database) -> None:
        self.database = database
        self._liveness = LivenessLock(database.data_dir)
        self._thread = ThreadPoolExecutor(1, "ledger")
        self._tasks: list[_Task] = []
        self._has_tasks = asyncio.Event()
        self._is_idle = asyncio.Event()
        self._has_reserved = False
        self._maintained_at = 0.0
        self.is_failing = False

    def require_working(self) -> None:
        if self.is_failing:
            raise _unavailable()

    async def reserve(self, request: ReservationRequest, *, waits_out_outage: bool) -> Grant:
        self._has_reserved = True
        grant: Grant | None = await asyncio.shield(self._add(request, waits_out_outage))
        if grant is None:
            self.release(request.request_id)
            raise _unavailable()
        return grant

    def release(self, request_id: str) -> None:
        self._add(request_id, False)

    async def record(self, entry: Entry, *, waits_out_outage: bool) -> None:
        """Write the entry. Without `waits_out_outage`, this returns during an outage and the entry is written later."""
        if waits_out_outage or len(self._tasks) < _MAX_BACKLOG:
            done = self._add(entry, waits_out_outage)
            if waits_out_outage or not self.is_failing:
                await asyncio.shield(done)

    async def run(self) -> None:
        """Write what is queued, until cancelled."""
        while True:
            batch = self._tasks[:_MAX_BATCH]
            try:
                grants = await asyncio.get_running_loop().run_in_executor(self._thread, self._write, batch)
            except Exception as error:  # Whatever the error was, the entries must not be lost.
                self._note_outage(error)
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            if self.is_failing:
                logger.info("The ledger can be written again.")
            self.is_failing = False
            del self._tasks[: len(batch)]
            for task, grant in zip(batch, grants, strict=True):
                if not task.done.done():
                    task.done.set_result(grant)
            if not self._tasks:
                self._has_tasks.clear()
                self._is_idle.set()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._has_tasks.wait(), _MAINTENANCE_SECONDS)

    async def flush(self) -> None:
        """Entries that cannot be written in time go to the log, where an operator can find them."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._is_idle.wait(), _MAINTENANCE_SECONDS)
        for task in self._tasks:
            if isinstance(task.work, Entry):
                logger.error("Not written to the ledger: %r", task.work.row())

    def _add(self, work: ReservationRequest | Entry | str, is_awaited_in_outage: bool) -> asyncio.Future[Any]:
        self._tasks.append(_Task(work, is_awaited_in_outage))
        self._has_tasks.set()
        self._is_idle.clear()
        return self._tasks[-1].done

    def _note_outage(self, error: Exception) -> None:
        if not self.is_failing:
            logger.error("%s The ledger will be tried again.", error, exc_info=not isinstance(error, StorageError))
        self.is_failing = True
        for task in self._tasks:
            if not (task.is_awaited_in_outage or task.done.done()):
                task.done.set_result(None)

    def _write(self, batch: list[_Task]) -> list[Grant | None]:
        is_due = time.monotonic() > self._maintained_at + _MAINTENANCE_SECONDS
        dead = self._liveness.dead_server_ids() if is_due else []
        needs_maintenance = is_due and bool(dead or self._has_reserved)
        if not (batch or needs_maintenance):
            return []
        works = [task.work for task in batch]
        server_id = self._liveness.server_id
        if self._has_reserved:
            self._liveness.acquire()
        with self.database.transaction(writes="ledger") as connection:
            if needs_maintenance:
                ledger.maintain_reservations(connection, server_id, dead)
            grants = [
                ledger.reserve(connection, work, server_id) if isinstance(work, ReservationRequest) else None
                for work in works
            ]
            ledger.record(connection, [work for work in works if isinstance(work, Entry)])
            ledger.release(connection, [work for work in works if isinstance(work, str)])
        if is_due:
            self._liveness.forget(dead)
            self._maintained_at = time.monotonic()
        return grants


def _unavailable() -> UnavailableError:
    return UnavailableError("The ledger cannot be written just now. Try again shortly.", code="ledger_unavailable")
