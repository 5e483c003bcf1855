"""One request's jobs in the worker: it receives their events, and pauses them when its reader falls behind."""

import asyncio
from typing import TYPE_CHECKING

from preheat.engine.messages import Cancel, Pause, Progress, Withdraw
from preheat.errors import RequestError

if TYPE_CHECKING:
    from preheat.engine.client import Engine

_MAX_BACKLOG = 1024
_MAX_BACKLOG_PER_CHOICE = 8


class Submission:
    """The jobs of one request. Its holder must `close` it.

    The jobs pause while too many of their events wait, here or with the holder.
    """

    def __init__(self, engine: "Engine", job_ids: list[int], tenant: str, num_choices: int) -> None:
        self._engine = engine
        self.job_ids = job_ids
        self.tenant = tenant
        self._events: list[Progress] = []
        self._error: RequestError | None = None
        self._changed = asyncio.Event()
        self._max_backlog = _MAX_BACKLOG + _MAX_BACKLOG_PER_CHOICE * num_choices
        self._num_held = 0
        self._is_paused = False

    async def next_events(self) -> list[Progress]:
        """All that has arrived since the last call."""
        self._apply_backpressure()
        while not self._events:
            if self._error:
                raise self._error
            self._changed.clear()
            await self._changed.wait()
        return self.take_events()

    def take_events(self) -> list[Progress]:
        events = self._events
        self._events = []
        return events

    def hold(self, num_events: int) -> None:
        """Say how many of the events that were taken have not yet been passed on."""
        self._num_held = num_events
        self._apply_backpressure()

    async def withdraw(self, job_id: int) -> int | None:
        """Cancel a job. All of its events have been delivered when this returns what the worker answered."""
        num_computed: int | None = await self._engine.ask(Withdraw(job_id))
        if self._error and self._error.is_our_fault:
            raise self._error
        return num_computed

    def deliver(self, event: Progress | RequestError) -> None:
        if isinstance(event, RequestError):
            self._error = event
        else:
            self._events.append(event)
            self._apply_backpressure()
        self._changed.set()

    def stop_choice(self, job_id: int, choice: int) -> None:
        self._engine.cancel(Cancel(job_id, choice))

    def close(self) -> None:
        for job_id in self.job_ids:
            self._engine.cancel(Cancel(job_id))

    def _apply_backpressure(self) -> None:
        is_behind = len(self._events) + self._num_held > self._max_backlog
        if is_behind != self._is_paused:
            self._is_paused = is_behind
            for job_id in self.job_ids:
                self._engine.pause(Pause(job_id, is_behind))
