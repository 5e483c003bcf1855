"""A request from its submission to its bill."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from dataclasses import dataclass, replace
from typing import Any

from preheat.chat.assessment import Assessment
from preheat.chat.metrics import Metrics
from preheat.chat.output import Delta, OutputParser
from preheat.engine.client import Ticket
from preheat.engine.messages import Admitted, Prefilled, Reuse, Token
from preheat.errors import RequestError


@dataclass(kw_only=True)
class Completion:
    """Whoever starts one must `close` it, however it ends."""

    ticket: Ticket
    parsers: list[OutputParser]
    metrics: Metrics
    arrived_at: float
    assess: Callable[[Reuse], Coroutine[Any, Any, Assessment]]
    on_reply: Callable[[str], None]
    """Gets the first choice's answer, if the request runs to its end."""

    def __post_init__(self) -> None:
        self._reuse: Reuse | None = None
        self._assessing: asyncio.Task[Assessment] | None = None  # from the first token on, beside the stream
        self._last_token_at = self.arrived_at
        self._answer: list[str] = []
        self._num_unfinished = len(self.parsers)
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
                if isinstance(event, Admitted):
                    self._reuse = event.reuse
                    self.metrics.queue_seconds.observe(time.time() - self.arrived_at)
                elif isinstance(event, Prefilled):
                    deltas = {choice: Delta(choice, finish_reason="length") for choice in range(len(self.parsers))}
                    self._num_unfinished = 0
                elif not self.parsers[event.choice].is_finished:  # tokens past a stop string are not billed
                    self._parse(event, deltas.setdefault(event.choice, Delta(event.choice)))
            if deltas:
                self._note(deltas)
                yield list(deltas.values())

    async def settle(self) -> Assessment:
        """The receipt and the cache report, after the last delta."""
        assert self._assessing
        assessment = self._with_output(await asyncio.shield(self._assessing))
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
            if self._assessing.done():
                self._bill(self._assessing)
            else:
                self._assessing.add_done_callback(self._bill)
        if outcome == "completed" and self.parsers[0].num_tokens:
            self.on_reply("".join(self._answer))

    def _bill(self, assessing: asyncio.Task[Assessment]) -> None:
        if not assessing.cancelled():
            self.metrics.add(self._with_output(assessing.result()))

    def _with_output(self, assessment: Assessment) -> Assessment:
        output = sum(parser.num_tokens for parser in self.parsers)
        reasoning = sum(parser.num_reasoning_tokens for parser in self.parsers)
        return replace(
            assessment, receipt=replace(assessment.receipt, output_tokens=output, reasoning_tokens=reasoning)
        )

    def _parse(self, token: Token, delta: Delta) -> None:
        self.parsers[token.choice].push(token, delta)
        if delta.finish_reason:
            self._num_unfinished -= 1
            if not token.finish_reason:
                self.ticket.stop_choice(token.choice)

    def _note(self, deltas: dict[int, Delta]) -> None:
        now = time.time()
        latency = self.metrics.token_gap_seconds if self._assessing else self.metrics.first_token_seconds
        latency.observe(now - self._last_token_at)
        self._last_token_at = now
        if self._assessing is None:
            assert self._reuse
            self._assessing = asyncio.create_task(self.assess(self._reuse))
        if 0 in deltas:
            self._answer.append(deltas[0].content)
