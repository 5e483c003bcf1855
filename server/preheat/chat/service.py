"""Checks a request against the model, renders it and hands it to the engine."""

import asyncio
import secrets
import time
from collections import deque
from dataclasses import replace
from functools import partial
from itertools import takewhile

from preheat.billing.pins import PinBook
from preheat.billing.prices import Prices
from preheat.cache.keys import Selection
from preheat.cache.stores.folder import erase_stored
from preheat.chat.assessment import Assessment, Assessor
from preheat.chat.completion import Completion
from preheat.chat.metrics import Metrics
from preheat.chat.output import OutputParser, ThinkTokens
from preheat.chat.preheating import Preheater
from preheat.chat.request import ChatRequest
from preheat.chat.served_model import ServedModel
from preheat.engine.client import Engine
from preheat.engine.messages import Erase, Job, LookUp
from preheat.errors import RequestError, StorageError
from preheat_model.errors import PromptTooLongError, TemplateError
from preheat_model.sampling.params import SamplingParams
from preheat_model.text.prompt import Conversation, Prompt
from preheat_model.text.traced import TEMPLATE


class ChatService:
    def __init__(self, model: ServedModel, engine: Engine, prices: Prices, pins: PinBook, *, preheats: bool) -> None:
        self.model, self.engine, self.prices, self.pins, self._preheats = model, engine, prices, pins, preheats
        self.metrics = Metrics(engine)
        self._assessor, self._preheater = Assessor(model, engine, pins, prices), Preheater(model.prompts, engine)
        self._erasures: deque[tuple[float, Selection]] = deque(maxlen=1024)

    async def start(self, request: ChatRequest) -> Completion:
        arrived_at = time.time()
        self.engine.check_accepting()
        prompt, job = await self._prepare(request)

        def was_erased() -> bool:
            """Since the request arrived. Then it must leave nothing behind."""
            later = takewhile(lambda erasure: erasure[0] >= arrived_at, reversed(self._erasures))
            return any(selection.covers(request.scope.owner) for _, selection in later)

        def on_reply(answer: str) -> None:
            if self._preheats and not was_erased():
                self._preheater.note(self._conversation(request), answer, request.scope)

        parser = partial(
            OutputParser, self.model.tokenizer, request.stop, starts_in_reasoning=self._is_reasoning(prompt)
        )
        return Completion(
            parsers=[parser() for _ in range(request.num_choices)],
            metrics=self.metrics,
            arrived_at=arrived_at,
            assess=lambda reuse: self._assessor.assess(
                replace(request, markers=()) if was_erased() else request, prompt, reuse, arrived_at
            ),
            on_reply=on_reply,
            ticket=self.engine.submit(job),
        )

    async def quote(self, request: ChatRequest) -> tuple[Assessment, int]:
        """What the prompt would cost now, and the most tokens that could follow. Nothing is computed or changed."""
        prompt, job = await self._prepare(request)
        reuse = await self.engine.ask(LookUp(request.scope, prompt.token_ids))
        assessment = await self._assessor.assess(request, prompt, reuse, time.time(), is_quote=True)
        return assessment, job.max_tokens * job.num_choices

    async def erase(self, selection: Selection) -> None:
        self._erasures.append((time.time(), selection))
        disk_folder = self.engine.require_info().disk_folder
        self._preheater.forget(selection)
        failure = await self.engine.ask(Erase(selection))
        self.model.prompts.forget()
        await asyncio.to_thread(self.pins.erase, selection)
        if not disk_folder and (data_dir := self.engine.config.cache.data_dir):  # an earlier run may have had one
            await asyncio.to_thread(erase_stored, data_dir, selection)
        if failure:
            raise StorageError(f"Some entries could not be erased: {failure}")

    async def _prepare(self, request: ChatRequest) -> tuple[Prompt, Job]:
        sampling = self._sampling(request)
        # In a thread, so that a long prompt does not hold up the streams.
        prompt = await asyncio.to_thread(self._render, request, self.engine.require_info().max_context)
        # A worker that restarted meanwhile may have found less memory.
        room = self.engine.require_info().max_context - len(prompt.token_ids)
        if room < 1:
            raise _too_long(PromptTooLongError(len(prompt.token_ids)), room + len(prompt.token_ids))
        return prompt, Job(
            prompt=prompt.token_ids,
            max_tokens=room if request.max_tokens is None else min(request.max_tokens, room),
            sampling=sampling,
            scope=request.scope,
            num_choices=request.num_choices,
            stop_token_ids=frozenset() if request.ignore_eos else self.model.stop_token_ids,
        )

    def _sampling(self, request: ChatRequest) -> SamplingParams:
        sampling = replace(self.model.sampling_defaults, **{"seed": secrets.randbits(63), **request.sampling})
        for token_id in sampling.logit_bias:
            if not 0 <= token_id < self.model.vocab_size:
                message = f"logit_bias: {token_id} is not a token id. They run from 0 to {self.model.vocab_size - 1}."
                raise RequestError(message, param="logit_bias")
        return sampling

    def _conversation(self, request: ChatRequest) -> Conversation:
        return replace(
            request.conversation, variables={**self.model.template_variables, **request.conversation.variables}
        )

    def _render(self, request: ChatRequest, max_context: int) -> Prompt:
        try:
            return self.model.prompts.build(
                self._conversation(request), owner=request.scope, max_tokens=max_context - 1
            )
        except PromptTooLongError as error:
            raise _too_long(error, max_context) from None
        except TemplateError as error:
            raise RequestError(str(error), param="messages") from None

    def _is_reasoning(self, prompt: Prompt) -> bool:
        """Whether the template opened the reasoning itself, with at most a line break after the tag."""
        opening, last = ThinkTokens.of(self.model.tokenizer).opening, len(prompt.token_ids) - 1
        if last and self.model.tokenizer.token_bytes(prompt.token_ids[last]).isspace():
            last -= 1
        return prompt.token_ids[last] == opening and prompt.source_of(last)[0] == TEMPLATE


def _too_long(error: PromptTooLongError, max_context: int) -> RequestError:
    # Gateways recognise the first words.
    message = (
        f"This model's maximum context length is {max_context} tokens. The messages come to {error}, "
        "and the reply needs at least one more."
    )
    return RequestError(message, param="messages", code="context_length_exceeded")
