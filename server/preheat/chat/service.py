"""The one path of every request: prepare it, hand it to the engine, and see that it is billed."""

import asyncio
import contextlib
import time
from collections import deque
from dataclasses import replace
from itertools import takewhile
from typing import Any

from preheat.billing.bookkeeper import Bookkeeper
from preheat.billing.keys import Key
from preheat.billing.pins import PinBook
from preheat.billing.prices import Prices
from preheat.billing.rates import RateLimiter
from preheat.billing.tab import Needs, Tab
from preheat.cache.diagnosis import Evidence
from preheat.cache.keys import Selection
from preheat.cache.prefix_cache import TIER_NAMES
from preheat.cache.stores.folder import erase_stored
from preheat.chat.assessment import Assessment, Assessor
from preheat.chat.completion import Completion
from preheat.chat.history import HistoryStore, LocalHistoryStore
from preheat.chat.metrics import Metrics
from preheat.chat.output import Output
from preheat.chat.preheating import Preheater
from preheat.chat.preparation import Prepared, Preparer
from preheat.chat.reply_limits import ReplyRoom
from preheat.chat.request import ChatRequest
from preheat.chat.served_model import ServedModel
from preheat.chat.shared_state import ErasureBoard, SharedHistoryStore
from preheat.engine.client import Engine
from preheat.engine.messages import Erase, Job, LookUp, Reuse
from preheat.errors import RequestError, StorageError
from preheat.thread_pools import STORAGE, pool_for
from preheat_model.text.prompt import Prompt

MAX_COUNTED_TOKENS = 1 << 20
_BILLING_SECONDS, _ERASURE_POLL_SECONDS = 5, 1


class ChatService:
    def __init__(
        self, model: ServedModel, engine: Engine, prices: Prices, bookkeeper: Bookkeeper, *, preheats: bool
    ) -> None:
        self.model, self.engine, self.prices, self.bookkeeper, self._preheats = (
            model,
            engine,
            prices,
            bookkeeper,
            preheats,
        )
        self.pins = pins = PinBook(bookkeeper.database, min_tokens=engine.config.cache.min_tokens)
        self.limiter, self._billing = RateLimiter(), set[asyncio.Task[Assessment]]()
        self.metrics, database = Metrics(engine), bookkeeper.database
        self.histories: HistoryStore = SharedHistoryStore(database) if database.is_remote else LocalHistoryStore()
        self._board = ErasureBoard(database) if database.is_remote else None
        self._assessor, self._preheater = Assessor(model, engine, pins), Preheater(model.prompts, engine)
        self._erasures: deque[tuple[float, Selection]] = deque(maxlen=1024)

    async def start(self, request: ChatRequest, key: Key, request_id: str) -> Completion:
        arrived_at = time.time()
        self.engine.check_accepting(key.tenant)
        prepared = await self._prepare(request)
        room = ReplyRoom(request, prepared)
        jobs = [each.job for each in prepared]
        accounts: dict[str, Any] = {"prices": self.prices, "bookkeeper": self.bookkeeper, "limiter": self.limiter}
        tab = Tab(request_id=request_id, key=key, user=request.user, model=self.model.name, **accounts)
        await tab.open(_needs(jobs, may_pin=bool(request.markers) and request.scope.uses_cache))
        try:
            ticket = self.engine.submit(*jobs)
        except RequestError:
            tab.abandon()
            raise

        async def assess(prompt: Prompt, reuse: Reuse, is_whole: bool) -> Assessment:
            may_pin = is_whole and not self.was_erased(request, arrived_at)
            return await self._assessor.assess(
                request if may_pin else replace(request, markers=()), prompt, reuse, tab.prices, arrived_at
            )

        def on_reply(output: Output) -> None:
            conversation = request.conversation
            is_new_turn = conversation and conversation.ending == "new_reply" and not request.truncation
            may_be_kept = request.scope.uses_cache and not self.was_erased(request, arrived_at)
            if self._preheats and conversation and is_new_turn and may_be_kept:
                self._preheater.note(conversation, output.as_message(with_reasoning=False), request.scope)
                if output.joined("reasoning"):  # A client may send it back, and the template may write it otherwise.
                    self._preheater.note(conversation, output.as_message(with_reasoning=True), request.scope)

        return Completion(
            prepared=prepared,
            room=room,
            metrics=self.metrics,
            arrived_at=arrived_at,
            ticket=ticket,
            tab=tab,
            assess=assess,
            on_reply=on_reply,
            billing=self._billing,
        )

    async def finish_billing(self) -> None:
        if self._billing:
            await asyncio.wait(self._billing, timeout=_BILLING_SECONDS)

    async def quote(self, request: ChatRequest) -> tuple[Assessment, int]:
        """What the prompt would cost now, and the most tokens that could follow. Nothing is computed or changed."""
        prepared = await self._prepare(request)
        ReplyRoom(request, prepared)  # It refuses what would be refused.
        ((prompt, job, _),) = prepared
        if request.scope.uses_cache:
            reuse = await self.engine.ask(LookUp(request.scope, prompt.token_ids))
        else:
            reuse = Reuse(dict.fromkeys(TIER_NAMES, 0), Evidence())
        assessment = await self._assessor.assess(request, prompt, reuse, self.prices, time.time(), is_quote=True)
        return assessment, job.max_tokens * job.num_choices

    async def count_tokens(self, request: ChatRequest) -> int:
        """Also past the context, since that is how clients learn to shorten a history."""
        preparer = Preparer(self.model, request, max(self.engine.config.max_context, MAX_COUNTED_TOKENS))
        prompt = await pool_for(request.num_characters).run(preparer.render, request.prompts[0])
        return len(prompt.token_ids)

    async def erase(self, selection: Selection) -> None:
        await self._erase_here(selection)
        await STORAGE.run(self.pins.erase, selection)
        await STORAGE.run(self.histories.erase, selection)
        if self._board:
            await STORAGE.run(self._board.post, selection)

    async def follow_erasures(self) -> None:
        """Repeat here what was erased on other servers, until cancelled."""
        while self._board:
            with contextlib.suppress(RequestError):  # the database or the worker is down, so it is tried again
                for number, selection in await STORAGE.run(self._board.undone):
                    if selection:
                        await self._erase_here(selection)
                    await STORAGE.run(self._board.note_done, number)
            await asyncio.sleep(_ERASURE_POLL_SECONDS)

    async def _erase_here(self, selection: Selection) -> None:
        disk_folder = self.engine.require_info().disk_folder
        self._erasures.append((time.time(), selection))
        self._preheater.forget(selection)
        failure = await self.engine.ask(Erase(selection))
        self.model.prompts.forget()
        if not disk_folder and (data_dir := self.engine.config.cache.data_dir):  # an earlier run may have had one
            await STORAGE.run(erase_stored, data_dir, selection)
        if failure:
            raise StorageError(f"Some entries could not be erased: {failure}")

    def was_erased(self, request: ChatRequest, arrived_at: float) -> bool:
        """Since the request arrived. Then it must leave nothing behind."""
        later = takewhile(lambda erasure: erasure[0] >= arrived_at, reversed(self._erasures))
        return any(selection.covers(request.scope.owner) for _, selection in later)

    async def _prepare(self, request: ChatRequest) -> list[Prepared]:
        preparer = Preparer(self.model, request, self.engine.require_info().max_context)
        return await pool_for(request.num_characters).run(preparer.prepare)


def _needs(jobs: list[Job], *, may_pin: bool) -> Needs:
    return Needs(
        prompt_tokens=sum(len(job.prompt) for job in jobs),
        may_pin=may_pin,
        least_output_tokens=sum(job.num_choices for job in jobs if job.max_tokens),
        most_output_tokens=sum(job.num_choices * job.max_tokens for job in jobs),
    )
