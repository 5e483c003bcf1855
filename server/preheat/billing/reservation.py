"""One request's hold on its key's budget and rate limit, from admission until it is billed."""

import math
import time
from dataclasses import dataclass
from typing import NamedTuple

from preheat.billing.keys import OPERATOR, Key
from preheat.billing.ledger import Entry, Grant, Outcome, ReservationRequest
from preheat.billing.ledger_writer import LedgerWriter
from preheat.billing.prices import Prices, exact_dollars
from preheat.billing.rates import RateLimiter
from preheat.billing.receipt import Receipt
from preheat.errors import BudgetError

_FIRST_SLICE_TOKENS = 128


class TokenEstimate(NamedTuple):
    prompt_tokens: int
    may_pin: bool
    least_output_tokens: int
    most_output_tokens: int


@dataclass(kw_only=True)
class Reservation:
    request_id: str
    key: Key
    user: str
    model: str
    prices: Prices
    ledger_writer: LedgerWriter
    limiter: RateLimiter

    def __post_init__(self) -> None:
        self.allowance: float = math.inf
        """How many output tokens the reservation covers, beyond each choice's first."""
        self._is_spent = False

    @property
    def is_metered(self) -> bool:
        """Whether a reply must wait until it is recorded.

        An operator on their own machine is served even on a full disk.
        """
        return self.key is not OPERATOR or self.ledger_writer.database.is_remote

    async def open(self, estimate: TokenEstimate) -> None:
        """Reserve the most that the prompt could cost, and a first slice of output."""
        if self.is_metered:
            self.ledger_writer.require_working()
        self.limiter.take(self.key, "tokens", estimate.prompt_tokens)
        prices = self.prices
        self._estimate = estimate
        prompt_price = max(prices.input, prices.short_pin * estimate.may_pin, prices.long_pin * estimate.may_pin)
        self._least_cost = estimate.prompt_tokens * prompt_price + estimate.least_output_tokens * prices.output
        if self.key.has_budget:
            try:
                grant = await self._reserve(0, _FIRST_SLICE_TOKENS, waits_out_outage=False)
                if grant.amount is None:
                    raise BudgetError(_refusal(grant, self._least_cost), code="insufficient_quota")
            except BaseException:
                self.abandon()
                raise

    async def extend(self) -> bool:
        """Double the output that is reserved. Returns False if the budget has no more."""
        if not self._is_spent:
            num_reserved = int(self.allowance)
            grant = await self._reserve(
                num_reserved + 1, num_reserved + max(num_reserved, _FIRST_SLICE_TOKENS), waits_out_outage=True
            )
            self._is_spent = grant.amount is None
        return not self._is_spent

    def abandon(self) -> None:
        """Give back what was reserved, for a request that is refused after all."""
        self.limiter.add(self.key, "tokens", -self._estimate.prompt_tokens)
        if self.key.has_budget:
            self.ledger_writer.release(self.request_id)

    async def settle(self, outcome: Outcome, receipt: Receipt) -> None:
        num_used = receipt.prompt.total + receipt.output_tokens
        self.limiter.add(self.key, "tokens", num_used - self._estimate.prompt_tokens)
        entry = Entry(self.request_id, self.key, self.user, self.model, outcome, receipt, time.time())
        await self.ledger_writer.record(entry, waits_out_outage=self.is_metered)

    async def _reserve(self, least: int, wanted: int, *, waits_out_outage: bool) -> Grant:
        wanted = max(min(wanted, self._estimate.most_output_tokens - self._estimate.least_output_tokens), least)
        price = self.prices.output
        request = ReservationRequest(
            self.request_id, self.key.name, self._least_cost + least * price, self._least_cost + wanted * price
        )
        grant = await self.ledger_writer.reserve(request, waits_out_outage=waits_out_outage)
        if grant.amount is not None and price:
            self.allowance = (grant.amount - self._least_cost) // price
        return grant


def _refusal(grant: Grant, least: int) -> str:
    held = f", of which running requests hold ${exact_dollars(grant.held_by_others)}" if grant.held_by_others else ""
    left, needed = map(exact_dollars, (grant.left, least))
    return f"The key's budget has ${left} left{held}. This request needs ${needed} to start."
