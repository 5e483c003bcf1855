"""Replay traffic through the real index and pool, and print the share of blocks served, beside plain LRU's.

A block of the trace stands in one page. No model runs, so the figures are the same on any machine.
"""

import argparse
import json
import math
import os
import random
from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path
from typing import NamedTuple

from preheat.cache.index import PrefixIndex
from preheat.cache.keys import Scope
from preheat.cache.pool import PagePool
from preheat.cache.prefix_cache import PrefixCache
from preheat.engine.admission import Admission
from preheat.engine.messages import Job
from preheat.engine.sequence import JobState, Sequence
from preheat_model.batch import PAGE_SIZE


class Arrival(NamedTuple):
    seconds: float
    blocks: list[int]
    """An id stands for a block and all that precedes it."""


def served_by_preheat(traffic: list[Arrival], capacity: int) -> float:
    now, served = 0.0, 0
    cache = PrefixCache(PagePool(capacity, PrefixIndex(b"replay"), lambda: now))
    admission = Admission(cache, lambda *_: math.inf, lambda _: None, min_tokens=0)
    for arrival in traffic:
        now = max(arrival.seconds, now + 1e-6)
        prompt = array("i", [block for block in arrival.blocks for _ in range(PAGE_SIZE)])
        job = Job(prompt=prompt, max_tokens=0)
        sequence = Sequence(JobState(0, job), job, 0, Scope().owner, prompt)
        admission.try_admit(sequence, [])
        served += (sequence.num_computed_tokens + 1) // PAGE_SIZE  # the last token always runs
        sequence.num_computed_tokens = len(prompt)
        admission.release(sequence)
        cache.pool.take_copies()
        cache.pool.take_changed()
    return served / sum(len(arrival.blocks) for arrival in traffic)


def served_by_lru(traffic: list[Arrival], capacity: int) -> float:
    cached, served = OrderedDict[int, None](), 0
    for _, blocks in traffic:
        served += next((index for index, block in enumerate(blocks) if block not in cached), len(blocks))
        for block in reversed(blocks):
            cached[block] = None
            cached.move_to_end(block)
        while len(cached) > capacity:
            cached.popitem(last=False)
    return served / sum(len(blocks) for _, blocks in traffic)


def recorded(data: Path) -> list[Arrival]:
    with (data / "traces/mooncake_conversation.jsonl").open() as lines:
        return [Arrival(row["timestamp"] / 1000, row["hash_ids"]) for row in map(json.loads, lines)]


def conversations(turns: Callable[[random.Random], int], think_seconds: float) -> list[Arrival]:
    rng, new_blocks, traffic = random.Random(0), count(100), []
    for start in range(1200):
        seconds, blocks = float(start), list(range(4))
        for _ in range(turns(rng)):
            blocks = blocks + [next(new_blocks) for _ in range(rng.randint(1, 6))]
            traffic.append(Arrival(seconds, blocks))
            seconds += rng.expovariate(1 / think_seconds)
    return sorted(traffic)


def documents(drift: float) -> list[Arrival]:
    """Questions about documents of Zipf popularity. `drift` moves the favourites on with each request."""
    rng, traffic = random.Random(0), []
    for index, rank in enumerate(rng.choices(range(500), [1 / (rank + 1) for rank in range(500)], k=5000)):
        document = int(index * drift) - rank + 500
        blocks = range(100 * document, 100 * document + 5 + document * 7 % 30)
        traffic.append(Arrival(index / 5, [*blocks, 10**8 + index]))
    return traffic


def synthetic() -> Iterator[tuple[str, list[Arrival]]]:
    yield "chats of exactly 4 turns", conversations(lambda _: 4, 30)
    yield "chats that end at random", conversations(lambda rng: 1 + int(rng.expovariate(1 / 3)), 30)
    yield "agents of 5 to 15 quick turns", conversations(lambda rng: rng.randint(5, 15), 4)
    yield "popular documents", documents(0)
    yield "documents that go out of fashion", documents(0.05)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("PREHEAT_TEST_DATA"), help="holds traces/")
    data = parser.parse_args().data
    cases = [("Mooncake conversations", recorded(data), (2000, 6000, 20_000))] if data else []
    for name, traffic, capacities in cases + [(name, traffic, (500, 1500, 4000)) for name, traffic in synthetic()]:
        shares = (
            f"{served_by_preheat(traffic, size):.1%} ({served_by_lru(traffic, size):.1%}) at {size:,}"
            for size in capacities
        )
        print(f"| {name} | {' | '.join(shares)} |", flush=True)


if __name__ == "__main__":
    main()
