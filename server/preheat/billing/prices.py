"""Prices, and exact amounts of money."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from decimal import Decimal, InvalidOperation
from typing import Any, Self

from preheat.errors import SettingsError

PICO_PER_DOLLAR = 10**12
PICO_PER_PRICE_DOLLAR = 10**6  # Prices are stated for a million tokens.
SHORT_PIN_SECONDS = 30 * 60
MAX_PRICE_DOLLARS = 100_000

_OTHER_NAMES = {"uncached_input": "input", "cached_input": "cached", "cache_read": "cached", "cache_write": "short_pin"}


@dataclass(frozen=True)
class Prices:
    """Pico-dollars for one token. A million of them is one dollar for a million tokens."""

    input: int = 1_000_000
    cached: int = 100_000
    output: int = 5_000_000
    short_pin: int = 1_250_000
    """The price of a token written to a pin of up to `SHORT_PIN_SECONDS`. It replaces the input price."""
    long_pin: int = 2_000_000

    @classmethod
    def parse(cls, stated: Mapping[str, Any], source: str) -> Self:
        """What a price file leaves out follows from `input`, in the ratios of its preset."""
        names = [field.name for field in fields(cls)]
        given = dict[str, int]()
        preset = str(stated.get("preset", "anthropic")).strip().lower()
        if preset not in PRESETS:
            raise SettingsError(f"preset in {source}: must be one of {', '.join(PRESETS)}.")
        for field, value in stated.items():
            name = _OTHER_NAMES.get(field, field)
            if name in given or name not in (*names, "preset"):
                if name in given:
                    reason = f"repeats `{name}`"
                else:
                    reason = f"there is no such price. They are {', '.join(names)}"
                raise SettingsError(f"{field} in {source}: {reason}.")
            if name != "preset":
                given[name] = parse_amount(value, PICO_PER_PRICE_DOLLAR, MAX_PRICE_DOLLARS, f"{field} in {source}")
        if "preset" not in stated and (missing := {"input", "output"} - given.keys()):
            raise SettingsError(f"{min(missing)} in {source}: is missing. Give it, or name a preset.")
        ratios = PRESETS[preset]
        prices = cls(
            **{name: price * given.get("input", ratios.input) // ratios.input for name, price in asdict(ratios).items()}
            | given
        )
        if prices.cached > prices.input:
            raise SettingsError(f"cached in {source}: must not be more than input.")
        return prices

    def per_million(self) -> dict[str, str]:
        return {name: exact_dollars(price * 10**6) for name, price in asdict(self).items()}


PRESETS = {
    "anthropic": Prices(),
    "openai": Prices(output=8_000_000, long_pin=1_250_000),
    "deepseek": Prices(output=1_500_000, short_pin=1_000_000, long_pin=1_000_000),
}


def parse_amount(value: object, units_per_dollar: int, max_dollars: int, where: str) -> int:
    try:
        amount = Decimal(str(value).strip().removeprefix("$"))
        is_in_range = 0 <= amount <= max_dollars
    except InvalidOperation:
        is_in_range = False
    if not is_in_range:
        raise SettingsError(f"{where}: must be a number of dollars from 0 to {max_dollars}, such as 2.50.")
    if amount * units_per_dollar % 1:
        raise SettingsError(f"{where}: may have at most {len(str(units_per_dollar)) - 1} decimal places.")
    return int(amount * units_per_dollar)


def dollars(pico: int) -> float:
    """The float nearest to the exact amount, so that it prints as that amount."""
    return pico / PICO_PER_DOLLAR


def exact_dollars(pico: int) -> str:
    """The exact amount as text, with at least two decimal places."""
    whole, fraction = divmod(pico, PICO_PER_DOLLAR)
    return f"{whole}.{f'{fraction:012}'.rstrip('0'):0<2}"


def describe_prices(prices: Prices) -> str:
    uncached, cached, output, short_pin, long_pin = (f"${price}" for price in prices.per_million().values())
    return f"per million tokens: input {uncached}, cached {cached}, output {output}, pinning {short_pin} or {long_pin}"
