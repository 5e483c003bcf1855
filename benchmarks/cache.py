"""What the cache's tiers gain after a restart, what they cost with nothing to hit, and how lookups scale."""

import argparse
import asyncio
import math
import os
import random
import tempfile
import time
import timeit
from array import array
from pathlib import Path
from statistics import median

from benchmarks.client import connected, said_by
from benchmarks.servers import preheat_command, running
from benchmarks.workloads import Prompts
from preheat.cache.index import PrefixIndex
from preheat.cache.keys import Retention, Scope
from preheat.cache.pool import PagePool
from preheat.cache.prefix_cache import PrefixCache
from preheat_model.batch import PAGE_SIZE


async def restart(model: str, prompts: Prompts) -> tuple[float, float]:
    """Seconds to the first token of `document`: cold, and with its second question after a kill and a new start."""
    seconds = []
    with tempfile.TemporaryDirectory() as folder:
        for task in ("Who is mentioned first?", "Give the text a title."):
            with running(preheat_command(model, f"--data-dir {folder}")) as server:
                async with connected(server.base_url) as client:
                    timing = await client.time(said_by("user", f"{prompts.document()}\n\n{task}"), 4)
                seconds.append(timing.first_token_seconds)
                await asyncio.sleep(2)
    return seconds[0], seconds[1]


async def cost_of_writing(model: str, prompts: Prompts, rounds: int) -> float:
    """The share of throughput that the disk tier takes, while every prompt is new. Two servers take turns."""
    texts, shares = [text[:600] for text in prompts.questions("summarization")], []
    with (
        running(preheat_command(model, "--data-dir {scratch}")) as on,
        running(preheat_command(model, "--data-dir {scratch} --cache-disk 0")) as off,
    ):
        for turn in range(rounds):
            seconds = {}
            for server in (on, off)[:: 1 if turn % 2 else -1]:
                async with connected(server.base_url) as client:
                    started_at = time.perf_counter()
                    questions = (said_by("user", f"{turn} {index} {text}") for index, text in enumerate(texts[:16]))
                    await asyncio.gather(*(client.time(question, 32) for question in questions))
                    seconds[server] = time.perf_counter() - started_at
                await asyncio.sleep(1)  # so that its last writes do not slow the other
            shares.append(1 - seconds[off] / seconds[on])
    return median(shares)


def lookup_seconds(num_other_pages: int) -> float:
    """For a prompt of 32,768 tokens, among chats of 100 pages that all open with its first page."""
    rng, owner = random.Random(0), Scope().owner
    cache = PrefixCache(PagePool(num_other_pages + 4096, PrefixIndex(b"")))
    prompt = array("i", rng.randbytes(4 * 32_768))
    others = (prompt[:PAGE_SIZE] + array("i", rng.randbytes(400 * PAGE_SIZE)) for _ in range(num_other_pages // 100))
    for token_ids in (prompt, *others):
        lease = cache.pool.lease(
            cache.look_up(owner, token_ids, lambda *_: math.inf).resident, len(token_ids), 0, Retention.DISK
        )
        cache.pool.publish(lease, token_ids, len(token_ids))
        cache.pool.release(lease)
    return median(timeit.repeat(lambda: cache.look_up(owner, prompt, lambda *_: math.inf), number=1, repeat=51))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", type=Path, default=os.environ.get("PREHEAT_TEST_DATA"), help="holds prompts/")
    options = parser.parse_args()
    if options.data is None:
        parser.error("name the folder that holds prompts/ with --data or PREHEAT_TEST_DATA")
    for variant in range(3):
        cold, warm = asyncio.run(restart(options.model, Prompts(options.data / "prompts", variant)))
        print(f"First token cold {cold:.2f} s, after a restart {warm:.3f} s: {cold / warm:.0f}x sooner", flush=True)
    share = asyncio.run(cost_of_writing(options.model, Prompts(options.data / "prompts"), rounds=9))
    print(f"With nothing to hit, the disk tier costs {share:.1%} of throughput", flush=True)
    for num_pages in (0, 1_000_000):
        print(f"A lookup of 32,768 tokens beside {num_pages:,} other pages: {lookup_seconds(num_pages) * 1e3:.2f} ms")


if __name__ == "__main__":
    main()
