"""What one request used, and what that costs."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from preheat.billing.pins import Pinning, PinRequest
from preheat.billing.prices import SHORT_PIN_SECONDS, Prices

PROMPT_SOURCES = ("template", "tools", "system", "user", "assistant", "tool")
TOKEN_KINDS = ("uncached_input", "cached_input", "cache_write", "output")


class PromptUse(NamedTuple):
    """Each prompt token is cached, written to a pin, or plain."""

    total: int
    cached: int
    written_short: int = 0
    written_long: int = 0
    credited: int = 0
    """Plain tokens that a pin covered, and that had to be computed all the same."""

    @classmethod
    def of(cls, total: int, cached: int, pin_requests: Sequence[PinRequest], pinning: Pinning) -> "PromptUse":
        granted = [
            pin_request
            for pin_request, status in zip(pin_requests, pinning.statuses, strict=True)
            if status == "pinned"
        ]
        start = max(cached, pinning.covered_tokens)
        long_stop = max(
            [start, *(pin_request.num_tokens for pin_request in granted if pin_request.ttl_seconds > SHORT_PIN_SECONDS)]
        )
        stop = max([start, *(pin_request.num_tokens for pin_request in granted)])
        return cls(total, cached, stop - long_stop, long_stop - start, start - cached)

    def cut(self, num_computed: int) -> "PromptUse":
        """The use of a request that ended after `num_computed` prompt tokens. Such a request has pinned nothing."""
        total = max(min(num_computed, self.total), self.cached)
        return PromptUse(total, self.cached, credited=min(self.credited, total - self.cached))

    @property
    def written(self) -> int:
        return self.written_short + self.written_long

    @property
    def plain(self) -> int:
        return self.total - self.cached - self.written


@dataclass(frozen=True, kw_only=True)
class Receipt:
    prices: Prices
    prompt: PromptUse = field(default_factory=lambda: PromptUse(0, 0))
    prompt_breakdown: Mapping[str, int] = field(default_factory=lambda: dict.fromkeys(PROMPT_SOURCES, 0))
    output_tokens: int = 0
    reasoning_tokens: int = 0

    def __add__(self, other: "Receipt") -> "Receipt":
        return Receipt(
            prices=self.prices,
            prompt=PromptUse(*map(operator.add, self.prompt, other.prompt)),
            prompt_breakdown={
                kind: self.prompt_breakdown[kind] + other.prompt_breakdown[kind] for kind in PROMPT_SOURCES
            },
            output_tokens=self.output_tokens + other.output_tokens,
            reasoning_tokens=self.reasoning_tokens + other.reasoning_tokens,
        )

    @property
    def tokens(self) -> dict[str, int]:
        counts = (self.prompt.plain, self.prompt.cached, self.prompt.written, self.output_tokens)
        return dict(zip(TOKEN_KINDS, counts, strict=True))

    @property
    def costs(self) -> dict[str, int]:
        prompt = self.prompt
        prices = self.prices
        return {
            "uncached_input": prompt.plain * prices.input,
            "cached_input": prompt.cached * prices.cached,
            "cache_write": prompt.written_short * prices.short_pin + prompt.written_long * prices.long_pin,
            "output": self.output_tokens * prices.output,
        }

    @property
    def pin_credit(self) -> int:
        return self.prompt.credited * (self.prices.input - self.prices.cached)

    @property
    def total_cost(self) -> int:
        return sum(self.costs.values()) - self.pin_credit

    @property
    def saved(self) -> int:
        """What hits and credits took off the input price."""
        return self.prompt.cached * (self.prices.input - self.prices.cached) + self.pin_credit
