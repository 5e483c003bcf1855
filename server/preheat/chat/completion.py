"""A request from its submission to its bill."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from dataclasses import dataclass, field, replace
from typing import Any

from preheat.billing.ledger import Outcome
from preheat.billing.tab import Tab
from preheat.chat.assessment import Assessment
from preheat.chat.metrics import Metrics
from preheat.chat.output import Delta, Output
from preheat.chat.parser import OutputParser
from preheat.chat.preparation import Prepared
from preheat.chat.request_log import log_ending
from preheat.engine.client import Ticket
from preheat.engine.messages import Admitted, Prefilled, Reuse, Scored, Token
from preheat.errors import RequestError
from preheat_model.sampling.params import Logprobs
from preheat_model.text.prompt import Prompt


@dataclass
class Run:
    """One of the request's prompts."""

    prompt: Prompt
    first_choice: int
    parsers: list[OutputParser]
    prompt_logprobs: list[Logprobs] = field(default_factory=list)
    reuse: Reuse | None = None
    assessing: asyncio.Task[Assessment] | None = None
    """From the first token on, beside the stream."""


@dataclass(kw_only=True)
class Completion:
    """Whoever starts one must `close` it, however it ends."""

    prepared: list[Prepared]
    ticket: Ticket
    metrics: Metrics
    arrived_at: float
    tab: Tab
    assess: Callable[[Prompt, Reuse, bool], Coroutine[Any, Any, Assessment]]
    """The flag says whether the whole prompt has been computed. Only then are its pins made."""
    on_reply: Callable[[Output], None]
    """Gets the first choice, if the request runs to its end."""
    billing: set[asyncio.Task[Assessment]]
    """Holds the task that settles this request's bill, while it runs."""

    def __post_init__(self) -> None:
        self.runs = [
            Run(prompt, index * job.num_choices, [OutputParser(reading) for _ in range(job.num_choices)])
            for index, (prompt, job, reading) in enumerate(self.prepared)
        ]
        self.outputs = [parser.output for run in self.runs for parser in run.parsers]
        self._runs_by_job = dict(zip(self.ticket.job_ids, self.runs, strict=True))
        self._first_token_at: float | None = None
        self._last_token_at: float | None = None
        self._num_unfinished = len(self.outputs)
        self._num_allowed_tokens, self._has_failed = 0, False
        self._settling: asyncio.Task[Assessment] | None = None
        self.id = self.tab.request_id

    async def deltas(self) -> AsyncIterator[list[Delta]]:
        """Yields whenever the worker has reported, with at most one delta for each choice."""
        while self._num_unfinished:
            try:
                events = await self.ticket.next_events()
            except RequestError as error:
                self._has_failed = error.is_our_fault
                raise
            deltas: dict[int, Delta] = {}
            for event in events:
                if isinstance(event, Token):
                    await self._take_token(event, deltas)
                else:
                    self._take_news(event, deltas)
            if deltas:
                self._time_tokens()
                self._num_unfinished -= sum(delta.ending is not None for delta in deltas.values())
                yield list(deltas.values())

    async def assessment(self) -> Assessment:
        """The receipt so far, and the cache report."""
        total = Assessment.of_nothing(self.tab.prices)
        for run in self.runs:
            if run.assessing:
                total += await asyncio.shield(run.assessing)
        num_tokens = sum(output.num_tokens for output in self.outputs)
        reasoning = sum(output.num_reasoning_tokens for output in self.outputs)
        return replace(total, receipt=replace(total.receipt, output_tokens=num_tokens, reasoning_tokens=reasoning))

    async def settle(self) -> Assessment:
        """The receipt and the cache report, after the last delta. They are in the ledger when this returns."""
        self.close()
        assert self._settling
        return await asyncio.shield(self._settling)

    def close(self) -> None:
        """Stop any work that remains, and bill what was used. A failure of ours costs nothing."""
        if self._settling is None:
            outcome: Outcome = "failed" if self._has_failed else "cancelled" if self._num_unfinished else "completed"
            self._settling = asyncio.create_task(self._settle(outcome))
            self.billing.add(self._settling)
            self._settling.add_done_callback(self.billing.discard)

    async def _settle(self, outcome: Outcome) -> Assessment:
        total = Assessment.of_nothing(self.tab.prices)
        try:
            if outcome == "completed" and self.outputs[0].num_tokens:
                self.on_reply(self.outputs[0])
            with contextlib.closing(self.ticket):
                cut_short = await self._withdraw() if outcome == "cancelled" else []
            if outcome != "failed":
                total = sum([await self._assess_part(*each) for each in cut_short], await self.assessment())
        except RequestError:  # the worker has failed meanwhile
            outcome = "failed"
        finally:
            self.metrics.add(outcome, total)
            log_ending(self.id, self.tab.key, outcome, total, self.arrived_at, self._first_token_at)
            await self.tab.settle(outcome, total.receipt)
        return total

    async def _withdraw(self) -> list[tuple[Run, int]]:
        """The prompts that were begun but have yielded no token, and how much of each is now in the cache."""
        unanswered = {job_id: run for job_id, run in self._runs_by_job.items() if not run.assessing}
        counts = await asyncio.gather(*map(self.ticket.withdraw, unanswered))
        for event in self.ticket.take_events():
            if isinstance(event, Admitted):
                self._runs_by_job[event.job_id].reuse = event.reuse
        return [
            (run, len(run.prompt.token_ids) if count is None else count)
            for run, count in zip(unanswered.values(), counts, strict=True)
            if run.reuse
        ]

    async def _assess_part(self, run: Run, num_computed: int) -> Assessment:
        assert run.reuse
        whole = await self.assess(run.prompt, run.reuse, False)
        return replace(whole, receipt=replace(whole.receipt, prompt=whole.receipt.prompt.cut(num_computed)))

    async def _take_token(self, token: Token, deltas: dict[int, Delta]) -> None:
        run = self._runs_by_job[token.job_id]
        parser = run.parsers[token.choice]
        if parser.output.ending:  # tokens past a stop are not billed
            return
        delta = self._delta_of(run, token.choice, deltas)
        is_first = not parser.output.num_tokens  # which was reserved with the prompt
        if is_first or self._num_allowed_tokens < self.tab.allowance or await self.tab.extend():
            self._num_allowed_tokens += not is_first
            parser.push(token, delta)
        else:
            parser.cut_short(delta)
        if delta.ending and not token.finish_reason:
            self.ticket.stop_choice(token.job_id, token.choice)

    def _take_news(self, event: Admitted | Scored | Prefilled, deltas: dict[int, Delta]) -> None:
        run = self._runs_by_job[event.job_id]
        match event:
            case Admitted(_, reuse):
                run.reuse = reuse
                self.metrics.queue_seconds.observe(time.time() - self.arrived_at)
            case Scored(_, logprobs):
                run.prompt_logprobs += logprobs
            case Prefilled():
                for choice, parser in enumerate(run.parsers):
                    parser.end("max_tokens", self._delta_of(run, choice, deltas))

    def _delta_of(self, run: Run, choice: int, deltas: dict[int, Delta]) -> Delta:
        if run.assessing is None:
            assert run.reuse
            run.assessing = asyncio.create_task(self.assess(run.prompt, run.reuse, True))
        if (index := run.first_choice + choice) not in deltas:
            deltas[index] = Delta(index)
        return deltas[index]

    def _time_tokens(self) -> None:
        now = time.time()
        latency = self.metrics.token_gap_seconds if self._last_token_at else self.metrics.first_token_seconds
        latency.observe(now - (self._last_token_at or self.arrived_at))
        self._first_token_at, self._last_token_at = self._first_token_at or now, now
