"""One request's hold on its key's budget and rate limit, from admission until it is billed."""

import math
import time
from dataclasses import dataclass
from typing import NamedTuple

from preheat.billing.bookkeeper import Bookkeeper
from preheat.billing.keys import OPERATOR, Key
from preheat.billing.ledger import Entry, Grant, Outcome, ReservationRequest
from preheat.billing.prices import Prices, exact_dollars
from preheat.billing.rates import RateLimiter
from preheat.billing.receipt import Receipt
from preheat.errors import BudgetError

_FIRST_SLICE_TOKENS = 128


class Needs(NamedTuple):
    prompt_tokens: int
    may_pin: bool
    least_output_tokens: int
    most_output_tokens: int


@dataclass(kw_only=True)
class Tab:
    request_id: str
    key: Key
    user: str
    model: str
    prices: Prices
    bookkeeper: Bookkeeper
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
        return self.key is not OPERATOR or self.bookkeeper.database.is_remote

    async def open(self, needs: Needs) -> None:
        """Reserve the most that the prompt could cost, and a first slice of output."""
        if self.is_metered:
            self.bookkeeper.require_working()
        self.limiter.take(self.key, "tokens", needs.prompt_tokens)
        prices = self.prices
        self._needs = needs
        prompt_price = max(prices.input, prices.short_pin * needs.may_pin, prices.long_pin * needs.may_pin)
        self._least = needs.prompt_tokens * prompt_price + needs.least_output_tokens * prices.output
        if self.key.has_budget:
            try:
                grant = await self._reserve(0, _FIRST_SLICE_TOKENS, waits_out_outage=False)
                if grant.amount is None:
                    raise BudgetError(_refusal(grant, self._least), code="insufficient_quota")
            except BaseException:
                self.abandon()
                raise

    async def extend(self) -> bool:
        """Double the output that is reserved. Returns False if the budget has no more."""
        if not self._is_spent:
            had = int(self.allowance)
            grant = await self._reserve(had + 1, had + max(had, _FIRST_SLICE_TOKENS), waits_out_outage=True)
            self._is_spent = grant.amount is None
        return not self._is_spent

    def abandon(self) -> None:
        """Give back what was reserved, for a request that is refused after all."""
        self.limiter.add(self.key, "tokens", -self._needs.prompt_tokens)
        if self.key.has_budget:
            self.bookkeeper.release(self.request_id)

    async def settle(self, outcome: Outcome, receipt: Receipt) -> None:
        self.limiter.add(self.key, "tokens", receipt.prompt.total + receipt.output_tokens - self._needs.prompt_tokens)
        entry = Entry(self.request_id, self.key, self.user, self.model, outcome, receipt, time.time())
        await self.bookkeeper.record(entry, waits_out_outage=self.is_metered)

    async def _reserve(self, least: int, wanted: int, *, waits_out_outage: bool) -> Grant:
        wanted = max(min(wanted, self._needs.most_output_tokens - self._needs.least_output_tokens), least)
        price = self.prices.output
        request = ReservationRequest(
            self.request_id, self.key.name, self._least + least * price, self._least + wanted * price
        )
        grant = await self.bookkeeper.reserve(request, waits_out_outage=waits_out_outage)
        if grant.amount is not None and price:
            self.allowance = (grant.amount - self._least) // price
        return grant


def _refusal(grant: Grant, least: int) -> str:
    held = f", of which running requests hold ${exact_dollars(grant.held_by_others)}" if grant.held_by_others else ""
    left, needed = map(exact_dollars, (grant.left, least))
    return f"The key's budget has ${left} left{held}. This request needs ${needed} to start."
