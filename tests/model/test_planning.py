"""The CPU back end must load each block of a shared prefix once. test_backends.py checks what it computes."""

import numpy as np
import pytest

from preheat_model.backends.cpu.planning import plan
from preheat_model.backends.cpu.program import MODEL, STEP
from preheat_model.batch import Batch, Chunk

LIMITS = ("vocab_size", "num_pages", "max_context", "max_step_tokens", "max_logit_rows", "max_split_tokens")


def count_blocks_loaded(chunks):
    model, batch = np.ones(1, MODEL), Batch.of(chunks)
    for name in LIMITS:
        model[name] = 10_000
    arrays = (batch.positions, batch.slots, batch.chunk_starts, batch.page_table, batch.logit_rows)
    memory, _ = plan(model.ctypes.data, np.zeros_like(batch.positions), *arrays)
    return np.frombuffer(memory, STEP, 1)["num_pieces"][0]


@pytest.mark.parametrize("num_tokens", [1, 4])
def test_neighbours_load_each_distinct_block_once(num_tokens):
    paths = ["abcd", "abce", "abcl", "abfg", "astu", "hijk", "himn", "opqr"]  # each letter is a block of eight pages
    tables = [[8 * ord(block) + page for block in path for page in range(8)] for path in paths]
    assert count_blocks_loaded([Chunk(400, 400 + num_tokens, pages) for pages in tables]) == len(set("".join(paths)))
