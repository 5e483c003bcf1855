"""What belongs to the whole server and to no one model: prices, the ledger, rate limits, pins and stored replies."""

import asyncio

from preheat.billing.database import Database
from preheat.billing.keys import Key
from preheat.billing.ledger_writer import LedgerWriter
from preheat.billing.pins import PinStore
from preheat.billing.prices import Prices
from preheat.billing.rates import RateLimiter
from preheat.billing.reservation import Reservation
from preheat.chat.assessment import Assessment
from preheat.chat.erasures import Erasures
from preheat.chat.history import HistoryStore, LocalHistoryStore
from preheat.chat.shared_state import SharedHistoryStore

_BILLING_SECONDS = 5


class Accounts:
    def __init__(self, database: Database, prices: Prices, *, min_pin_tokens: int) -> None:
        self.database = database
        self.prices = prices
        self.ledger_writer = LedgerWriter(database)
        self.limiter = RateLimiter()
        self.pins = PinStore(database, min_tokens=min_pin_tokens)
        self.histories: HistoryStore = SharedHistoryStore(database) if database.is_remote else LocalHistoryStore()
        self.erasures = Erasures(database, self.pins, self.histories)
        self.billing_tasks: set[asyncio.Task[Assessment]] = set()
        """The tasks that are settling the bills of ended requests."""

    def new_reservation(self, request_id: str, key: Key, *, user: str, model: str) -> Reservation:
        """It keeps the prices of this moment, even if they are reloaded while its request runs."""
        return Reservation(
            request_id=request_id,
            key=key,
            user=user,
            model=model,
            prices=self.prices,
            ledger_writer=self.ledger_writer,
            limiter=self.limiter,
        )

    async def finish_billing(self) -> None:
        if self.billing_tasks:
            await asyncio.wait(self.billing_tasks, timeout=_BILLING_SECONDS)
