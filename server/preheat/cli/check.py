"""`preheat check`: what this machine has, whether each path computes rightly on it, and how fast."""

import platform
import random
from array import array
from dataclasses import replace
from importlib.metadata import version

import uvloop

from preheat.cli.banner import describe_weights
from preheat.cli.timing import supervised, time_jobs, timing_config
from preheat.engine.client import Engine
from preheat.engine.messages import MeasureMemory, MemoryLimit, Ready, Starting
from preheat.logs import configure_logging
from preheat.startup.settings import Settings
from preheat_model.check.comparison import Comparison

_PROMPT_TOKENS = 2048
_REPLY_TOKENS = 64
_LEAST_SECONDS = 2  # Each speed is timed for at least this long.


def run_check(settings: Settings) -> bool:
    """Whether the first path passed. As in a server, one that fails is followed by the next."""
    configure_logging()
    config = replace(timing_config(settings), always_checks=True)
    notes = [f"{config.model.num_parameters / 1e6:,.0f} million parameters"]
    if settings.quantize_kv:
        notes.append(f"{settings.quantize_kv} KV")
    if settings.random_weights:
        notes.append("random weights")
    _print_fact("Preheat", f"{version('preheat')}, on Python {platform.python_version()}, {platform.platform()}")
    _print_fact("Model", f"{settings.model} ({', '.join(notes)})")
    engine = Engine(config, max_jobs=1)
    uvloop.run(_check(engine))
    print()
    for step in engine.fallback.steps:
        _print_fact("FAILED", step.reason)
    assert engine.info
    _print_fact("Result", f"a server here would run on the {engine.info.path} path")
    return not engine.fallback.steps


async def _check(engine: Engine) -> None:
    async with supervised(engine, _print_progress) as info:
        print()
        _print_fact("Device", info.device)
        _print_fact("Weights", describe_weights(engine))
        await _print_speeds(engine, info)


def _print_progress(message: Starting | Comparison) -> None:
    if isinstance(message, Comparison):
        print(f"  {'ok' if message.passed else 'WRONG':<8} {message.name}: {message.detail}", flush=True)
        return
    print()
    for name, value in message.stack.items():
        _print_fact(name, value)
    _print_fact("Back end", message.path)
    for obstacle in message.obstacles:
        _print_fact("Slower", f"since {obstacle}")


async def _print_speeds(engine: Engine, info: Ready) -> None:
    def random_prompt(length: int) -> "array[int]":
        return array("i", random.choices(range(engine.config.model.vocab_size), k=length))

    prompt_tokens = min(_PROMPT_TOKENS, info.max_context - 1)
    # This lets the scheduler measure the device's speed.
    await time_jobs(engine, [random_prompt(prompt_tokens // 8 + 1)], 0)
    prefills: list[float] = []
    while sum(prefills) < _LEAST_SECONDS:
        prefills.append(await time_jobs(engine, [random_prompt(prompt_tokens)], 0))
    _print_fact("Prefill", f"{prompt_tokens / min(prefills):,.0f} tokens/s, for a prompt of {prompt_tokens:,}")

    reply_tokens = min(_REPLY_TOKENS, info.max_context - 1)
    replies: list[float] = []
    while sum(replies) < _LEAST_SECONDS:
        replies.append(await time_jobs(engine, [random_prompt(1)], reply_tokens))
    rate = reply_tokens / min(replies)
    memory: MemoryLimit = await engine.ask(MeasureMemory(engine.config.threads))
    limit = memory.read_rate / memory.weight_bytes
    _print_fact("Decoding", f"{rate:,.1f} tokens/s for one stream, {rate / limit:.0%} of the memory limit")
    reading = f"{memory.weight_bytes / 1e6:,.0f} MB of weights for each token, at {memory.read_rate / 1e9:,.1f} GB/s"
    _print_fact("Limit", f"{limit:,.1f} tokens/s: {reading}")


def _print_fact(name: str, value: str) -> None:
    print(f"{name:<10} {value}", flush=True)
