"""One model's request path: prepare a request, hand it to the engine, and see that it is billed."""

import time
from dataclasses import replace

from preheat.billing.keys import Key
from preheat.billing.reservation import TokenEstimate
from preheat.cache.diagnosis import Evidence
from preheat.cache.keys import Selection
from preheat.cache.prefix_cache import TIER_NAMES
from preheat.cache.stores.folder import erase_stored
from preheat.chat.accounts import Accounts
from preheat.chat.assessment import Assessment, Assessor
from preheat.chat.completion import Completion
from preheat.chat.metrics import Metrics
from preheat.chat.output import Output
from preheat.chat.preheating import Preheater
from preheat.chat.preparation import Prepared, Preparer
from preheat.chat.reply_limits import ReplyRoom
from preheat.chat.request import ChatRequest
from preheat.chat.served_model import ServedModel
from preheat.engine.client import Engine
from preheat.engine.messages import Erase, Job, LookUp, Reuse
from preheat.errors import RequestError, StorageError
from preheat.thread_pools import STORAGE, pool_for
from preheat_model.text.prompt import Prompt

MAX_COUNTED_TOKENS = 1 << 20


class ChatService:
    def __init__(self, model: ServedModel, engine: Engine, accounts: Accounts, *, preheats: bool) -> None:
        self.model = model
        self.engine = engine
        self.accounts = accounts
        self.metrics = Metrics(engine)
        self._preheats = preheats
        self._assessor = Assessor(model, engine, accounts.pins)
        self._preheater = Preheater(model.prompts, engine)
        accounts.erasures.add_model(self)

    async def start(self, request: ChatRequest, key: Key, request_id: str) -> Completion:
        arrived_at = time.time()
        self.engine.check_accepting(key.tenant)
        prepared = await self._prepare(request)
        room = ReplyRoom(request, prepared)
        jobs = [each.job for each in prepared]
        reservation = self.accounts.new_reservation(request_id, key, user=request.user, model=self.model.name)
        await reservation.open(_estimate_tokens(jobs, may_pin=bool(request.markers) and request.scope.uses_cache))
        try:
            submission = self.engine.submit(*jobs)
        except RequestError:
            reservation.abandon()
            raise

        async def assess(prompt: Prompt, reuse: Reuse, is_whole: bool) -> Assessment:
            may_pin = is_whole and not self.accounts.erasures.was_erased(request.scope, arrived_at)
            assessed = request if may_pin else replace(request, markers=())
            return await self._assessor.assess(assessed, prompt, reuse, reservation.prices, arrived_at)

        def on_reply(output: Output) -> None:
            conversation = request.conversation
            is_new_turn = conversation and conversation.ending == "new_reply" and not request.truncation
            may_be_kept = request.scope.uses_cache and not self.accounts.erasures.was_erased(request.scope, arrived_at)
            if self._preheats and conversation and is_new_turn and may_be_kept:
                self._preheater.note(conversation, output.as_message(with_reasoning=False), request.scope)
                if output.joined("reasoning"):  # A client may send it back, and the template may write it otherwise.
                    self._preheater.note(conversation, output.as_message(with_reasoning=True), request.scope)

        return Completion(
            prepared=prepared,
            room=room,
            metrics=self.metrics,
            arrived_at=arrived_at,
            submission=submission,
            reservation=reservation,
            assess=assess,
            on_reply=on_reply,
            billing=self.accounts.billing_tasks,
        )

    async def quote(self, request: ChatRequest) -> tuple[Assessment, int]:
        """What the prompt would cost now, and the most tokens that could follow. Nothing is computed or changed."""
        prepared = await self._prepare(request)
        ReplyRoom(request, prepared)  # It refuses what would be refused.
        ((prompt, job, _),) = prepared
        if request.scope.uses_cache:
            reuse = await self.engine.ask(LookUp(request.scope, prompt.token_ids))
        else:
            reuse = Reuse(dict.fromkeys(TIER_NAMES, 0), Evidence())
        prices = self.accounts.prices
        assessment = await self._assessor.assess(request, prompt, reuse, prices, time.time(), is_quote=True)
        return assessment, job.max_tokens * job.num_choices

    async def count_tokens(self, request: ChatRequest) -> int:
        """It counts past the context too, since that is how clients learn to shorten a history."""
        preparer = Preparer(self.model, request, max(self.engine.config.max_context, MAX_COUNTED_TOKENS))
        prompt = await pool_for(request.num_characters).run(preparer.render, request.prompts[0])
        return len(prompt.token_ids)

    async def erase_cache(self, selection: Selection) -> None:
        """Erase from this model only. `Erasures.erase` calls this, and also erases what is kept elsewhere."""
        disk_folder = self.engine.require_info().disk_folder
        self._preheater.forget(selection)
        failure = await self.engine.ask(Erase(selection))
        self.model.prompts.forget()
        if not disk_folder and (data_dir := self.engine.config.cache.data_dir):  # An earlier run may have had one.
            await STORAGE.run(erase_stored, data_dir, selection)
        if failure:
            raise StorageError(f"Some entries could not be erased: {failure}")

    async def _prepare(self, request: ChatRequest) -> list[Prepared]:
        preparer = Preparer(self.model, request, self.engine.require_info().max_context)
        return await pool_for(request.num_characters).run(preparer.prepare)


def _estimate_tokens(jobs: list[Job], *, may_pin: bool) -> TokenEstimate:
    return TokenEstimate(
        prompt_tokens=sum(len(job.prompt) for job in jobs),
        may_pin=may_pin,
        least_output_tokens=sum(job.num_choices for job in jobs if job.max_tokens),
        most_output_tokens=sum(job.num_choices * job.max_tokens for job in jobs),
    )
