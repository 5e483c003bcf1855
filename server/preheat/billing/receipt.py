"""What one request used, and what that costs."""

from collections.abc import Mapping
from dataclasses import dataclass

from preheat.billing.prices import Prices

PROMPT_SOURCES = ("template", "tools", "system", "user", "assistant", "tool")


@dataclass(frozen=True, kw_only=True)
class Receipt:
    prices: Prices
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    reasoning_tokens: int
    prompt_breakdown: Mapping[str, int]

    @property
    def uncached_tokens(self) -> int:
        return self.prompt_tokens - self.cached_tokens

    @property
    def tokens(self) -> dict[str, int]:
        return {
            "uncached_input": self.uncached_tokens,
            "cached_input": self.cached_tokens,
            "output": self.output_tokens,
        }

    @property
    def costs(self) -> dict[str, int]:
        return {
            "uncached_input": self.uncached_tokens * self.prices.input,
            "cached_input": self.cached_tokens * self.prices.cached,
            "output": self.output_tokens * self.prices.output,
        }

    @property
    def total_cost(self) -> int:
        return sum(self.costs.values())

    @property
    def saved(self) -> int:
        """How much more the request would have cost with nothing cached."""
        return self.cached_tokens * (self.prices.input - self.prices.cached)
