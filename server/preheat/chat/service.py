"""Checks a request against the model, renders it and hands it to the engine."""

import asyncio
import secrets
import time
from dataclasses import replace

from preheat.billing.prices import Prices
from preheat.billing.receipt import PROMPT_SOURCES
from preheat.chat.completion import Completion
from preheat.chat.metrics import Metrics
from preheat.chat.output import OutputParser, ThinkTokens
from preheat.chat.request import ChatRequest
from preheat.chat.served_model import ServedModel
from preheat.engine.client import Engine
from preheat.engine.messages import Job
from preheat.errors import RequestError
from preheat_model.errors import PromptTooLongError, TemplateError
from preheat_model.sampling.params import SamplingParams
from preheat_model.text.prompt import Prompt
from preheat_model.text.traced import TEMPLATE


class ChatService:
    def __init__(self, model: ServedModel, engine: Engine, prices: Prices) -> None:
        self.model, self.engine, self.prices = model, engine, prices
        self.metrics = Metrics(engine)

    async def start(self, request: ChatRequest) -> Completion:
        arrived_at = time.perf_counter()
        max_context = self.engine.check_accepting().max_context
        sampling = self._sampling(request)
        # In a thread, so that a long prompt does not hold up the streams.
        prompt = await asyncio.to_thread(self._render, request, max_context)
        # A worker that restarted meanwhile may have found less memory.
        room = self.engine.check_accepting().max_context - len(prompt.token_ids)
        if room < 1:
            raise _too_long(PromptTooLongError(len(prompt.token_ids)), room + len(prompt.token_ids))
        job = Job(
            prompt=prompt.token_ids,
            max_tokens=min(request.max_tokens or room, room),
            sampling=sampling,
            scope=request.scope,
            num_choices=request.num_choices,
            stop_token_ids=frozenset() if request.ignore_eos else self.model.stop_token_ids,
        )
        counts, in_reasoning = prompt.count_by_kind(), self._ends_in_reasoning(prompt)
        tokenizer, choices = self.model.tokenizer, range(request.num_choices)
        return Completion(
            parsers=[OutputParser(tokenizer, request.stop, starts_in_reasoning=in_reasoning) for _ in choices],
            prompt_breakdown={kind: counts[kind] for kind in PROMPT_SOURCES},
            prices=self.prices,
            metrics=self.metrics,
            arrived_at=arrived_at,
            ticket=self.engine.submit(job),
        )

    def _sampling(self, request: ChatRequest) -> SamplingParams:
        sampling = replace(self.model.sampling_defaults, **{"seed": secrets.randbits(63), **request.sampling})
        for token_id in sampling.logit_bias:
            if not 0 <= token_id < self.model.vocab_size:
                message = f"logit_bias: {token_id} is not a token id. They run from 0 to {self.model.vocab_size - 1}."
                raise RequestError(message, param="logit_bias")
        return sampling

    def _render(self, request: ChatRequest, max_context: int) -> Prompt:
        variables = {**self.model.template_variables, **request.conversation.variables}
        conversation = replace(request.conversation, variables=variables)
        try:
            return self.model.prompts.build(conversation, owner=request.scope, max_tokens=max_context - 1)
        except PromptTooLongError as error:
            raise _too_long(error, max_context) from None
        except TemplateError as error:
            raise RequestError(str(error), param="messages") from None

    def _ends_in_reasoning(self, prompt: Prompt) -> bool:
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
