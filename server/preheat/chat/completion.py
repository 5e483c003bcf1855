"""A request from its submission to its bill."""

import time
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass

from preheat.billing.prices import Prices
from preheat.billing.receipt import Receipt
from preheat.chat.metrics import Metrics
from preheat.chat.output import Delta, OutputParser
from preheat.engine.client import Ticket
from preheat.engine.messages import Admitted, Token
from preheat.errors import RequestError


@dataclass(kw_only=True)
class Completion:
    """Whoever starts one must `close` it, however it ends."""

    ticket: Ticket
    parsers: list[OutputParser]
    prompt_breakdown: Mapping[str, int]
    prices: Prices
    metrics: Metrics
    arrived_at: float

    def __post_init__(self) -> None:
        self._cached_tokens = 0
        self._last_token_at: float | None = None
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
                    self._cached_tokens = event.cached_tokens
                    self.metrics.queue_seconds.observe(time.perf_counter() - self.arrived_at)
                elif not self.parsers[event.choice].is_finished:  # tokens past a stop string are not billed
                    self._parse(event, deltas.setdefault(event.choice, Delta(event.choice)))
            if deltas:
                self._time_tokens()
                yield list(deltas.values())

    def receipt(self) -> Receipt:
        return Receipt(
            prices=self.prices,
            prompt_tokens=sum(self.prompt_breakdown.values()),
            cached_tokens=self._cached_tokens,
            output_tokens=sum(parser.num_tokens for parser in self.parsers),
            reasoning_tokens=sum(parser.num_reasoning_tokens for parser in self.parsers),
            prompt_breakdown=self.prompt_breakdown,
        )

    def close(self) -> None:
        """Stop any work that remains, and settle. A failure costs nothing, nor does a hang-up before any token."""
        if self._is_closed:
            return
        self._is_closed = True
        self.ticket.close()
        outcome = "failed" if self._has_failed else "cancelled" if self._num_unfinished else "completed"
        self.metrics.requests.labels(outcome).inc()
        if self._last_token_at is not None and not self._has_failed:
            self.metrics.add(self.receipt())

    def _parse(self, token: Token, delta: Delta) -> None:
        self.parsers[token.choice].push(token, delta)
        if delta.finish_reason:
            self._num_unfinished -= 1
            if not token.finish_reason:
                self.ticket.stop_choice(token.choice)

    def _time_tokens(self) -> None:
        now = time.perf_counter()
        if self._last_token_at is None:
            self.metrics.first_token_seconds.observe(now - self.arrived_at)
        else:
            self.metrics.token_gap_seconds.observe(now - self._last_token_at)
        self._last_token_at = now
