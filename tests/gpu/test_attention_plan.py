"""The pieces of a step's attention. test_kernels.py checks what they compute."""

import random
from itertools import pairwise

import numpy as np
import pytest

from preheat_model.backends.cuda.planning import TileSize, max_parts, plan_attention
from preheat_model.batch import PAGE_SIZE, Batch, Chunk, pages_for

H100 = [TileSize(8, 33), TileSize(64, 16)]  # for Qwen3-0.6B


def random_chunks(rng):
    """A tree of prefixes, in the scheduler's order or in none."""
    chunks, next_page = [], 0
    for _ in range(rng.choice([1, 2, 9, 70, 256])):
        parent = rng.choice(chunks[-rng.choice([1, 999]) :]) if chunks else Chunk(0, 0, [])
        shared = parent.pages[
            : rng.choice([0, *[parent.start // PAGE_SIZE] * 4, rng.randint(0, parent.start // PAGE_SIZE)])
        ]
        start = len(shared) * PAGE_SIZE + rng.choice([0, 3, 140, rng.randrange(300)])
        stop = start + rng.choice([1] * 30 + [2, 9, 16, 150])
        own = range(next_page, next_page := next_page + pages_for(stop) - len(shared))
        chunks.append(Chunk(start, stop, [*shared, *own]))
    return sorted(chunks, key=lambda chunk: chunk.pages) if rng.random() < 0.8 else chunks


@pytest.mark.parametrize("seed", range(60))
def test_each_token_sees_each_of_its_keys_once(seed):
    rng = random.Random(seed)
    batch, sizes = Batch.of(random_chunks(rng)), rng.choice([H100, [TileSize(2, 132), TileSize(18, 66)]])
    bounds = list(pairwise(batch.chunk_starts.tolist()))
    taken = [range(first + 10, last - 30) for first, last in bounds if last - first > 99 and rng.random() < 0.5]
    window = rng.choice([None, None, 1, 100, 300])
    plan = plan_attention(batch, sizes, taken, window)
    table = batch.page_table.ravel()
    assert len(plan.parts) < max_parts(sizes)

    seen = [[] for _ in batch.positions]
    for size, pieces in zip(sizes, plan.pieces, strict=True):
        for pages, first, num_tokens, start, stop, part in pieces:
            assert 0 < num_tokens <= size.num_tokens
            assert not window or start > batch.positions[first : first + num_tokens].min() - window
            for index in range(num_tokens):
                seen[first + index].append((start, stop, pages, part and part + index))
    listed = np.split(plan.parts, plan.num_parts.cumsum())
    for own_pages, (first, last) in zip(batch.page_table, bounds, strict=True):
        for token in range(first, last):
            if any(token in run for run in taken):
                assert not seen[token]
                continue
            starts, stops, rows, parts = zip(*sorted(seen[token]), strict=True)
            first_seen = max(batch.positions[token] + 1 - window, 0) if window else 0
            assert starts[0] <= first_seen
            assert all(
                start == stop or stop < start <= first_seen for start, stop in zip(starts[1:], stops, strict=False)
            )
            assert stops[-1] > batch.positions[token]
            for start, stop, row in zip(starts, stops, rows, strict=True):
                read = slice(start // PAGE_SIZE, pages_for(stop))
                assert (table[row:][read] == own_pages[read]).all()
            merged = sorted(listed[token]) if token < len(plan.num_parts) else []
            assert merged == ([] if parts == (0,) else sorted(parts))


@pytest.mark.parametrize("num_prefixes", [1, 4])
def test_a_shared_prefix_is_read_once_and_fills_the_gpu(num_prefixes):
    prefixes = [range(512 * index, 512 * (index + 1)) for index in range(num_prefixes)]
    chunks = [Chunk(8200, 8201, [*prefixes[index * num_prefixes // 64], 9000 + index]) for index in range(64)]
    own, shared = plan_attention(Batch.of(chunks), H100).pieces
    assert sum(stop - start for _, _, _, start, stop, _ in own + shared) == num_prefixes * 8192 + 64 * 9
    assert len(shared) == H100[1].wave


def test_equal_pages_are_shared_only_as_far_as_both_chunks_look_back():
    own, _ = plan_attention(Batch.of([Chunk(start, start + 1, [0] * 40) for start in (130, 600)]), H100).pieces
    assert max(stop for _, _, num_tokens, _, stop, _ in own if num_tokens == 2) == 130
