"""Limits on a key's requests and tokens a minute. Each is a bucket that holds a minute's worth and refills evenly."""

import math
import time
from typing import Literal, NamedTuple

from preheat.billing.keys import Key
from preheat.errors import RateLimitError

Unit = Literal["requests", "tokens", "lookups"]

_MIN_LOOKUPS_PER_MINUTE = 600


class Rate(NamedTuple):
    limit: int
    remaining: int
    seconds_until_full: float


class RateLimiter:
    def __init__(self) -> None:
        self._used: dict[tuple[str, Unit], tuple[float, float]] = {}  # Each value is (amount, time).

    def take(self, key: Key, unit: Unit, amount: int) -> None:
        if (limit := _limit_of(key, unit)) is None:
            return
        if amount > limit:
            message = f"This request needs {amount:,} {unit}, and the key's limit is {limit:,} a minute."
            raise RateLimitError(message, code="rate_limit_exceeded", headers={"x-should-retry": "false"})
        if (seconds := (self._level(key, unit, limit) + amount - limit) / limit * 60) > 0:
            message = f"The key's limit of {limit:,} {unit} a minute is reached. Try again in {seconds:.1f} s."
            headers = {"retry-after": str(math.ceil(seconds)), "retry-after-ms": str(math.ceil(seconds * 1000))}
            raise RateLimitError(message, code="rate_limit_exceeded", headers=headers)
        self.add(key, unit, amount)

    def add(self, key: Key, unit: Unit, amount: int) -> None:
        """Count an amount even if it passes the limit, so that later requests wait. A negative amount is a refund."""
        if (limit := _limit_of(key, unit)) is not None:
            self._used[key.name, unit] = self._level(key, unit, limit) + amount, time.monotonic()

    def rates(self, key: Key) -> dict[Unit, Rate]:
        units: tuple[Unit, ...] = ("requests", "tokens")
        levels = {unit: (limit, self._level(key, unit, limit)) for unit in units if (limit := _limit_of(key, unit))}
        return {
            unit: Rate(limit, max(int(limit - level), 0), level / limit * 60) for unit, (limit, level) in levels.items()
        }

    def _level(self, key: Key, unit: Unit, limit: int) -> float:
        amount, when = self._used.get((key.name, unit), (0, 0))
        return max(amount - (time.monotonic() - when) * limit / 60, 0)


def _limit_of(key: Key, unit: Unit) -> int | None:
    if unit == "tokens":
        return key.tokens_per_minute
    if unit == "lookups" and key.requests_per_minute is not None:
        return max(key.requests_per_minute, _MIN_LOOKUPS_PER_MINUTE)
    return key.requests_per_minute
