"""Runs a worker with no server around it, for the commands that time it."""

import asyncio
import contextlib
import time
from array import array
from collections.abc import AsyncIterator, Callable
from dataclasses import replace

from preheat.engine.client import Engine
from preheat.engine.messages import Job, Prefilled, Ready, Starting, Token, WorkerConfig
from preheat.startup.assembly import worker_config
from preheat.startup.settings import Settings
from preheat_model.check.comparison import Comparison
from preheat_model.sampling.params import SamplingParams


def timing_config(settings: Settings) -> WorkerConfig:
    """A worker config for timing. It stores nothing and has no speculative decoding, whose gain depends on the text."""
    config = worker_config(settings.model_copy(update={"no_speculation": True}))
    return replace(config, cache=replace(config.cache, data_dir=None, disk_bytes=0, min_tokens=0))


@contextlib.asynccontextmanager
async def supervised(
    engine: Engine, on_progress: Callable[[Starting | Comparison], None] = lambda _: None
) -> AsyncIterator[Ready]:
    await engine.spawn()
    try:
        info = await engine.wait_until_ready(on_progress)
        supervisor = asyncio.create_task(engine.supervise())
        try:
            yield info
        finally:
            supervisor.cancel()
    finally:
        await engine.stop()


async def time_jobs(engine: Engine, prompts: "list[array[int]]", max_tokens: int) -> float:
    """The seconds until all have their greedy replies."""
    jobs = [Job(prompt=prompt, max_tokens=max_tokens, sampling=SamplingParams(temperature=0)) for prompt in prompts]
    started_at = time.perf_counter()
    num_left = len(jobs)
    with contextlib.closing(engine.submit(*jobs)) as submission:
        while num_left:
            events = await submission.next_events()
            num_left -= sum(
                isinstance(each, Prefilled) or (isinstance(each, Token) and bool(each.finish_reason)) for each in events
            )
    return time.perf_counter() - started_at
