"""`preheat calibrate`: what each kind of token costs on this hardware, as a price file."""

import random
import sys
from array import array
from pathlib import Path
from typing import NamedTuple

import uvloop

from preheat.billing.prices import Prices, exact_dollars
from preheat.cli.timing import supervised, time_jobs, timing_config
from preheat.engine.client import Engine
from preheat.errors import SettingsError
from preheat.logs import configure_logging
from preheat.startup.settings import Settings

_SECONDS_EACH = 3
_REPLY_TOKENS = 32


class Load(NamedTuple):
    prompt_tokens: int
    num_streams: int


class Rates(NamedTuple):
    """Tokens a second."""

    prefill: float
    cached: float
    decode: float


def calibrate(settings: Settings, hourly_cost: int, load: Load, file: Path) -> None:
    if file.exists():
        raise SettingsError(f"{file} exists. Remove it, or choose another --output.")
    if not file.parent.is_dir():
        raise SettingsError(f"There is no folder {file.parent}.")
    configure_logging()
    engine = Engine(timing_config(settings), max_jobs=load.num_streams)
    rates, hardware = uvloop.run(_measure(engine, load))
    prefill, cached, decode = (max(round(hourly_cost / 3600 / rate), 1) for rate in rates)
    # Computing a pinned token costs what any other does, and keeping it displaces only what is unpinned.
    prices = Prices(input=prefill, cached=min(cached, prefill), output=decode, short_pin=prefill, long_pin=prefill)
    text = (
        f"# USD for a million tokens, on hardware that costs ${exact_dollars(hourly_cost)} an hour and is never idle.\n"
        f"# {settings.model!r} on {hardware}: {load.num_streams} prompts of {load.prompt_tokens:,} tokens at once.\n"
        f"# Tokens a second: {rates.prefill:,.0f} computed, {rates.cached:,.0f} cached, {rates.decode:,.0f} output.\n"
    ) + "".join(f"{name} = {price}\n" for name, price in prices.per_million().items())
    print(text, end="")
    try:
        file.write_text(text, encoding="utf-8")
    except OSError as error:
        raise SettingsError(f"Cannot write {file}: {error.strerror}.") from None
    print(f"Wrote {file}. Serve with --prices {file}", file=sys.stderr)


async def _measure(engine: Engine, load: Load) -> tuple[Rates, str]:
    async with supervised(engine) as info:
        needed = load.prompt_tokens + 2 * _REPLY_TOKENS
        if needed > info.max_context or needed * load.num_streams > info.capacity_tokens["device"]:
            raise SettingsError(
                "Those prompts do not fit into the context or the cache. Lower --prompt-tokens or --streams."
            )
        return await _rates(engine, load), f"{info.path} ({info.device})"


async def _rates(engine: Engine, load: Load) -> Rates:
    vocabulary = range(engine.config.model.vocab_size)
    prompts = [array("i", random.choices(vocabulary, k=load.prompt_tokens)) for _ in range(load.num_streams)]
    # This lets the scheduler measure the device's speed.
    await time_jobs(engine, [array("i", reversed(prompts[0][:256]))], 2)
    print("Measuring prefill...", file=sys.stderr)
    prompt_tokens = load.prompt_tokens * load.num_streams
    prefill = prompt_tokens / await time_jobs(engine, prompts, 0)
    rates = []
    for name, num_tokens, counted in (
        ("cache reads", 0, prompt_tokens),
        ("decoding", _REPLY_TOKENS, _REPLY_TOKENS * load.num_streams),
    ):
        print(f"Measuring {name}...", file=sys.stderr)
        rounds: list[float] = []
        while sum(rounds) < _SECONDS_EACH:
            rounds.append(await time_jobs(engine, prompts, num_tokens))
        rates.append(counted * len(rounds) / sum(rounds))
    return Rates(prefill, *rates)
