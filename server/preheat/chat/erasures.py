"""Erases a tenant's prompts everywhere: from each model's cache, the pins, the stored replies and other servers."""

import asyncio
import contextlib
import time
from collections import deque
from itertools import takewhile
from typing import NamedTuple, Protocol

from preheat.billing.database import Database
from preheat.billing.pins import PinStore
from preheat.cache.keys import Scope, Selection
from preheat.chat.history import HistoryStore
from preheat.chat.shared_state import ErasureLog
from preheat.engine.client import Engine
from preheat.errors import RequestError
from preheat.thread_pools import STORAGE

_POLL_SECONDS = 1
_MAX_RECENT = 1024


class CachingModel(Protocol):
    engine: Engine

    async def erase_cache(self, selection: Selection) -> None: ...


class _Erasure(NamedTuple):
    started_at: float
    selection: Selection


class Erasures:
    def __init__(self, database: Database, pins: PinStore, histories: HistoryStore) -> None:
        self._pins = pins
        self._histories = histories
        self._log = ErasureLog(database) if database.is_remote else None
        self._models: list[CachingModel] = []
        self._recent: deque[_Erasure] = deque(maxlen=_MAX_RECENT)

    def add_model(self, model: CachingModel) -> None:
        self._models.append(model)

    async def erase(self, selection: Selection) -> None:
        await self._erase_caches(selection)
        await STORAGE.run(self._pins.erase, selection)
        await STORAGE.run(self._histories.erase, selection)
        if self._log:
            await STORAGE.run(self._log.post, selection)

    async def follow_other_servers(self) -> None:
        """Repeat here what was erased on other servers, until cancelled."""
        while self._log:
            with contextlib.suppress(RequestError):  # The database or a worker is down, so it is tried again.
                for number, selection in await STORAGE.run(self._log.pending):
                    if selection:
                        await self._erase_caches(selection)
                    await STORAGE.run(self._log.note_done, number)
            await asyncio.sleep(_POLL_SECONDS)

    def was_erased(self, scope: Scope, since: float) -> bool:
        """A request whose scope has been erased since it arrived must leave nothing behind."""
        later = takewhile(lambda erasure: erasure.started_at >= since, reversed(self._recent))
        return any(erasure.selection.covers(scope.owner) for erasure in later)

    async def _erase_caches(self, selection: Selection) -> None:
        for model in self._models:
            model.engine.require_info()  # Nothing is erased unless every worker is ready.
        self._recent.append(_Erasure(time.time(), selection))
        for model in self._models:
            await model.erase_cache(selection)
