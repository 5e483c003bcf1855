from dataclasses import dataclass

PICO_PER_DOLLAR = 10**12
SHORT_PIN_SECONDS = 30 * 60


@dataclass(frozen=True)
class Prices:
    """Pico-dollars for one token. A million of them is one dollar for a million tokens."""

    input: int = 1_000_000
    cached: int = 100_000
    output: int = 5_000_000
    short_pin: int = 1_250_000
    """In place of the input price, for a token written to a pin of up to `SHORT_PIN_SECONDS`."""
    long_pin: int = 2_000_000


def dollars(pico: int) -> float:
    """The float nearest to the exact amount, so that it prints as that amount."""
    return pico / PICO_PER_DOLLAR
