"""A request from its submission to its bill."""

import asyncio
import operator
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

from preheat.chat.assessment import Assessment
from preheat.chat.metrics import Metrics
from preheat.chat.output import Delta, Output
from preheat.chat.parser import OutputParser
from preheat.chat.preparation import Prepared
from preheat.engine.client import Ticket
from preheat.engine.messages import Admitted, Prefilled, Progress, Reuse, Scored, Token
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
    assess: Callable[[Prompt, Reuse], Coroutine[Any, Any, Assessment]]
    on_reply: Callable[[Output], None]
    """Gets the first choice, if the request runs to its end."""

    def __post_init__(self) -> None:
        self.runs = [
            Run(prompt, index * job.num_choices, [OutputParser(reading) for _ in range(job.num_choices)])
            for index, (prompt, job, reading) in enumerate(self.prepared)
        ]
        self.outputs = [parser.output for run in self.runs for parser in run.parsers]
        self._runs_by_job = dict(zip(self.ticket.job_ids, self.runs, strict=True))
        self._last_token_at: float | None = None
        self._num_unfinished = len(self.outputs)
        self._has_failed = self._is_closed = False

    async def deltas(self) -> AsyncIterator[list[Delta]]:
        """Yields whenever the worker has reported, with at most one delta for each choice."""
        while self._num_unfinished:
            try:
                events = await self.ticket.next_events()
            except RequestError:
                self._has_failed = True
                raise
            deltas: dict[int, Delta] = {}
            for event in events:
                self._take(event, deltas)
            if deltas:
                self._time_tokens()
                self._num_unfinished -= sum(delta.ending is not None for delta in deltas.values())
                yield list(deltas.values())

    async def assessment(self) -> Assessment:
        """The receipt so far, and the cache report. Call it after the first delta."""
        await asyncio.wait(self._assessing)
        return self._total()

    async def settle(self) -> Assessment:
        """The receipt and the cache report, after the last delta."""
        assessment = await self.assessment()
        self.close()
        return assessment

    def close(self) -> None:
        """Stop any work that remains, and bill. A failure costs nothing, nor does a hang-up before any token."""
        if self._is_closed:
            return
        self._is_closed = True
        self.ticket.close()
        outcome = "failed" if self._has_failed else "cancelled" if self._num_unfinished else "completed"
        self.metrics.requests.labels(outcome).inc()
        if self._assessing and not self._has_failed:
            self._bill()
        if outcome == "completed" and self.outputs[0].num_tokens:
            self.on_reply(self.outputs[0])

    @property
    def _assessing(self) -> list[asyncio.Task[Assessment]]:
        return [run.assessing for run in self.runs if run.assessing]

    def _bill(self, _: object = None) -> None:
        if unfinished := [task for task in self._assessing if not task.done()]:
            unfinished[0].add_done_callback(self._bill)
        elif not any(task.cancelled() for task in self._assessing):
            self.metrics.add(self._total())

    def _total(self) -> Assessment:
        total = reduce(operator.add, (task.result() for task in self._assessing))
        num_tokens = sum(output.num_tokens for output in self.outputs)
        reasoning = sum(output.num_reasoning_tokens for output in self.outputs)
        return replace(total, receipt=replace(total.receipt, output_tokens=num_tokens, reasoning_tokens=reasoning))

    def _take(self, event: Progress, deltas: dict[int, Delta]) -> None:
        run = self._runs_by_job[event.job_id]

        def delta_of(choice: int) -> Delta:
            if run.assessing is None:
                assert run.reuse
                run.assessing = asyncio.create_task(self.assess(run.prompt, run.reuse))
            return deltas.setdefault(run.first_choice + choice, Delta(run.first_choice + choice))

        match event:
            case Token(job_id, choice) if not run.parsers[choice].output.ending:  # tokens past a stop are not billed
                run.parsers[choice].push(event, delta := delta_of(choice))
                if delta.ending and not event.finish_reason:
                    self.ticket.stop_choice(job_id, choice)
            case Admitted(_, reuse):
                run.reuse = reuse
                self.metrics.queue_seconds.observe(time.time() - self.arrived_at)
            case Scored(_, logprobs):
                run.prompt_logprobs += logprobs
            case Prefilled():
                for choice, parser in enumerate(run.parsers):
                    parser.end("max_tokens", delta_of(choice))

    def _time_tokens(self) -> None:
        now = time.time()
        latency = self.metrics.token_gap_seconds if self._last_token_at else self.metrics.first_token_seconds
        latency.observe(now - (self._last_token_at or self.arrived_at))
        self._last_token_at = now
