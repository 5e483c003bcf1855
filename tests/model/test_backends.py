"""The CPU back end against the plain torch one."""

import random
import threading
from functools import partial

import pytest
import torch

from preheat_model.backends.cpu.backend import CpuBackend
from preheat_model.batch import Chunk, pages_for
from tests.support.checkpoints import TINY, all_logits, load_decoder, run
from tests.support.steps import expected_logits, random_sequences, reference, run_interleaved, shaped_folder  # noqa: F401


def test_reference_ignores_stale_slots(folder):
    sequences = random_sequences([70, 33, 5])
    logits = run_interleaved(load_decoder(folder, reference), sequences, 0)
    torch.testing.assert_close(logits, expected_logits(folder, sequences), atol=2e-4, rtol=0)


@pytest.mark.parametrize("quantization", ["none", "int8"])
def test_cpu_gives_the_same_bits_in_any_batch_on_any_number_of_threads(folder, quantization):
    sequences = random_sequences([530, 300, 129])
    alone = load_decoder(folder, lambda config: CpuBackend(config, 1, quantization))
    expected = torch.cat([all_logits(alone, ids, step=1) for ids in sequences])
    torch.testing.assert_close(expected, expected_logits(folder, sequences, quantization), atol=3e-2, rtol=0)
    for threads in (1, 2, 5):
        decoder = load_decoder(folder, partial(CpuBackend, num_threads=threads, quantization=quantization))
        assert torch.equal(run_interleaved(decoder, sequences, threads), expected)
        run(decoder, (sequences[0], Chunk(0, 19, range(40))))
        assert torch.equal(run(decoder, (sequences[0], Chunk(19, 530, range(40), 64))), expected[466:530])


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_cpu_gives_the_same_bits_on_a_shared_prefix(folder, threads):
    decoder, rng = load_decoder(folder, lambda config: CpuBackend(config, threads), num_pages=320), random.Random(0)
    decoder.backend.pool.tensors[0].fill_(float("nan"))
    free, sequences, tables = rng.sample(range(320), 320), random_sequences([420] * 12), []
    # A tree, whose branches part at the ends of blocks and within them.
    for index, (parent, num_shared) in enumerate(
        [
            (0, 0),
            (0, 384),
            (0, 256),
            (2, 400),
            (0, 0),
            (4, 128),
            (0, 272),
            (1, 384),
            (0, 112),
            (2, 256),
            (0, 384),
            (4, 320),
        ]
    ):
        sequences[index][:num_shared] = sequences[parent][:num_shared]
        shared = tables[parent][: pages_for(num_shared)] if num_shared else []
        tables.append(shared + [free.pop() for _ in range(pages_for(420) - len(shared))])
    expected = [all_logits(decoder, ids, pages=pages) for ids, pages in zip(sequences, tables, strict=True)]
    for _ in range(30):
        chosen = rng.sample(range(12), rng.randint(2, 12))
        starts = [rng.choice([100, 126, 127, 255, 256, 382, 383, 400]) for _ in chosen]
        chunks = [
            Chunk(start, start + rng.choice([1, 1, 3, 8, 8, 20]), tables[i])
            for i, start in zip(chosen, starts, strict=True)
        ]
        logits = run(decoder, *((sequences[i], chunk) for i, chunk in zip(chosen, chunks, strict=True)))
        assert torch.equal(logits, torch.stack([expected[i][c.stop - 1] for i, c in zip(chosen, chunks, strict=True)]))


def test_cpu_helpers_end_with_their_back_end(folder):
    others = set(threading.enumerate())
    decoder = load_decoder(folder, lambda config: CpuBackend(config, 3))
    decoder.warm_up()
    helpers = [thread for thread in set(threading.enumerate()) - others if thread.name.startswith("kernel")]
    del decoder
    for helper in helpers:
        helper.join(30)
    assert [helper.is_alive() for helper in helpers] == [False, False]


def test_cpu_refuses_stray_indices(folder):
    decoder = load_decoder(folder, lambda config: CpuBackend(config, 1))
    for token_id, page in ((TINY["vocab_size"], 0), (-1, 0), (0, 160), (0, -1)):
        with pytest.raises(IndexError):
            run(decoder, (torch.tensor([token_id]), Chunk(0, 1, [page])))
