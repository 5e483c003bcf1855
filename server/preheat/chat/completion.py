"""A request from its submission to its bill."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from dataclasses import dataclass, field, replace
from typing import Any

from preheat.billing.ledger import Outcome
from preheat.billing.reservation import Reservation
from preheat.chat.assessment import Assessment
from preheat.chat.metrics import Metrics
from preheat.chat.output import Delta, Output
from preheat.chat.parser import OutputParser
from preheat.chat.preparation import Prepared
from preheat.chat.reply_limits import ReplyRoom
from preheat.chat.request_log import log_ending
from preheat.chat.scored_tokens import ScoredToken, ScoredTokens
from preheat.engine.messages import Admitted, Prefilled, Progress, Reuse, Scored, Token
from preheat.engine.submission import Submission
from preheat.errors import RequestError
from preheat_model.text.prompt import Prompt


@dataclass
class Run:
    """One of the request's prompts."""

    prompt: Prompt
    first_choice: int
    parsers: list[OutputParser]
    prompt_logprobs: ScoredTokens = field(default_factory=ScoredTokens)
    """They start at the prompt's second token."""
    reuse: Reuse | None = None
    assessing: asyncio.Task[Assessment] | None = None
    """This task starts at the first token, and runs while the reply streams."""


@dataclass(kw_only=True)
class Completion:
    """Whoever starts one must `close` it, however it ends.

    A task of its own follows the worker's events. So stops, the budget and the bill never wait for the reader.
    If the reader falls far behind, the worker pauses this request.
    """

    prepared: list[Prepared]
    room: ReplyRoom
    submission: Submission
    metrics: Metrics
    arrived_at: float
    reservation: Reservation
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
        self._runs_by_job = dict(zip(self.submission.job_ids, self.runs, strict=True))
        self._first_token_at: float | None = None
        self._last_token_at: float | None = None
        self._num_unfinished = len(self.outputs)
        self._num_allowed_tokens = 0
        self._unread: dict[int, Delta] = {}
        self._num_unread_tokens = 0
        self._has_news = asyncio.Event()
        self._error: Exception | None = None
        self._settling: asyncio.Task[Assessment] | None = None
        self.id = self.reservation.request_id
        self._following = asyncio.create_task(self._follow_worker())

    async def deltas(self) -> AsyncIterator[list[Delta]]:
        """Yields all that has come since the last time, with at most one delta for each choice."""
        while self._unread or self._num_unfinished:
            if self._unread:
                deltas = list(self._unread.values())
                self._unread = {}
                self._num_unread_tokens = 0
                self.submission.hold(0)
                yield deltas
            elif self._error:
                raise self._error
            else:
                self._has_news.clear()
                await self._has_news.wait()

    async def assessment(self) -> Assessment:
        """The receipt so far, and the cache report."""
        total = Assessment.of_nothing(self.reservation.prices)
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
            outcome: Outcome = "cancelled" if self._num_unfinished else "completed"
            self._settling = asyncio.create_task(self._settle(outcome))
            self.billing.add(self._settling)
            self._settling.add_done_callback(self.billing.discard)

    async def _follow_worker(self) -> None:
        try:
            while self._num_unfinished:
                await self._take_events(await self.submission.next_events())
        except Exception as error:  # The reader raises it.
            self._error = error
            self._has_news.set()
        self.close()

    async def _settle(self, outcome: Outcome) -> Assessment:
        total = Assessment.of_nothing(self.reservation.prices)
        try:
            if outcome == "completed" and self.outputs[0].num_tokens:
                self.on_reply(self.outputs[0])
            with contextlib.closing(self.submission):
                cut_short = await self._withdraw() if outcome == "cancelled" else []
            total = sum([await self._assess_part(*each) for each in cut_short], await self.assessment())
        except RequestError:  # The worker has failed.
            outcome = "failed"
        finally:
            self.metrics.add(outcome, total)
            log_ending(self.id, self.reservation.key, outcome, total, self.arrived_at, self._first_token_at)
            await self.reservation.settle(outcome, total.receipt)
        return total

    async def _withdraw(self) -> list[tuple[Run, int]]:
        """Stop the worker, and take the tokens that it had made by then.

        Returns the prompts that were begun but have yielded no token, and how much of each is now in the cache.
        """
        try:
            if isinstance(self._error, RequestError) and self._error.is_our_fault:
                raise self._error
            counts = await asyncio.gather(*map(self.submission.withdraw, self.submission.job_ids))
        finally:
            self.submission.deliver(
                RequestError("The request was cancelled.")
            )  # It ends the task, after the last event.
            await self._following
        await self._take_events(
            self.submission.take_events()
        )  # If one prompt had failed, the others went on until now.
        return [
            (run, len(run.prompt.token_ids) if count is None else count)
            for run, count in zip(self.runs, counts, strict=True)
            if run.reuse and not run.assessing
        ]

    async def _assess_part(self, run: Run, num_computed: int) -> Assessment:
        assert run.reuse
        whole = await self.assess(run.prompt, run.reuse, False)
        return replace(whole, receipt=replace(whole.receipt, prompt=whole.receipt.prompt.cut(num_computed)))

    async def _take_events(self, events: list[Progress]) -> None:
        has_output = False
        for event in events:
            if isinstance(event, Token):
                has_output |= await self._take_token(event)
            else:
                self._take_news(event)
                has_output |= isinstance(event, Prefilled)
        if has_output:
            self.submission.hold(self._num_unread_tokens)
            self._time_tokens()
            self._has_news.set()

    async def _take_token(self, token: Token) -> bool:
        """Returns False for a token past a stop, which is not billed."""
        run = self._runs_by_job[token.job_id]
        parser = run.parsers[token.choice]
        if parser.output.ending:
            return False
        is_allowed = self.room.take(token)
        if not parser.output.num_tokens:  # The first token was reserved with the prompt.
            is_allowed = True
        elif is_allowed:
            is_allowed = self._num_allowed_tokens < self.reservation.allowance or await self.reservation.extend()
            self._num_allowed_tokens += is_allowed
        # It is fetched only now, since the reader may have taken the deltas during the wait above.
        delta = self._delta_of(run, token.choice)
        self._num_unread_tokens += 1
        if is_allowed:
            parser.push(token, delta)
        else:
            parser.cut_short(delta)
        if delta.ending:
            self._num_unfinished -= 1
            if not token.finish_reason:
                self.submission.stop_choice(token.job_id, token.choice)
        return True

    def _take_news(self, event: Admitted | Scored | Prefilled) -> None:
        run = self._runs_by_job[event.job_id]
        match event:
            case Admitted(_, reuse):
                run.reuse = reuse
                self.metrics.queue_seconds.observe(time.time() - self.arrived_at)
            case Scored(_, logprobs):
                for scores in logprobs:
                    token_id = run.prompt.token_ids[1 + len(run.prompt_logprobs)]
                    run.prompt_logprobs.append(ScoredToken(token_id, scores))
            case Prefilled():
                for choice, parser in enumerate(run.parsers):
                    parser.end("max_tokens", self._delta_of(run, choice))
                self._num_unfinished -= len(run.parsers)

    def _delta_of(self, run: Run, choice: int) -> Delta:
        if run.assessing is None:
            assert run.reuse
            run.assessing = asyncio.create_task(self.assess(run.prompt, run.reuse, True))
        if (index := run.first_choice + choice) not in self._unread:
            self._unread[index] = Delta(index)
        return self._unread[index]

    def _time_tokens(self) -> None:
        now = time.time()
        if self._last_token_at:
            latency = self.metrics.token_gap_seconds
        else:
            latency = self.metrics.first_token_seconds
        latency.observe(now - (self._last_token_at or self.arrived_at))
        self._first_token_at = self._first_token_at or now
        self._last_token_at = now
