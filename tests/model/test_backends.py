"""The tuned back ends against the plain torch one."""

import random
import threading
from functools import partial
from itertools import pairwise

import pytest
import torch

from preheat_model.backends.cpu.backend import CpuBackend
from preheat_model.backends.reference import TorchBackend
from preheat_model.batch import Chunk, pages_for
from tests.support.checkpoints import TINY, all_logits, load_decoder, random_model, run

GPU = torch.cuda.is_available()
SHAPES = {
    "qwen3": ("qwen3", {"head_dim": 32}),
    "odd sizes": ("llama", {"head_dim": 48, "hidden_size": 72, "num_attention_heads": 6, "mlp_bias": True}),
    "qwen2": ("qwen2", {"num_key_value_heads": 1}),
}


@pytest.fixture(scope="module", params=SHAPES)
def folder(request, tmp_path_factory):
    family, overrides = SHAPES[request.param]
    path = tmp_path_factory.mktemp("model")
    random_model(family, **overrides).save_pretrained(path)
    return path


def reference(config, quantization="none"):
    return TorchBackend(config, torch.device("cpu"), torch.float32, quantization)


def cuda_backend(dtype, quantization="none"):
    cuda = pytest.importorskip("preheat_model.backends.cuda.backend")

    class Interpreted(cuda.CudaBackend):
        """With no GPU there are no graphs, but their padded inputs and split attention still run."""

        graph_sizes = (1, 4)

        def record(self, step):
            return step

    return lambda config: (cuda.CudaBackend if GPU else Interpreted)(
        config, torch.device("cuda" if GPU else "cpu"), dtype, quantization
    )


def random_sequences(lengths):
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(TINY["vocab_size"], (length,), generator=generator) for length in lengths]


def run_interleaved(decoder, sequences, seed, chunk_sizes=(1, 1, 2, 5, 16, 20)):
    """Every position's logits, from ragged steps over scattered pages of a pool that is full of NaN."""
    rng = random.Random(seed)
    decoder.backend.kv.fill_(float("nan"))
    free = rng.sample(range(160), 160)
    tables = [[free.pop() for _ in range(pages_for(len(ids)))] for ids in sequences]
    logits, done = [[] for _ in sequences], [0] * len(sequences)
    while unfinished := [i for i, ids in enumerate(sequences) if done[i] < len(ids)]:
        chosen, chunks = rng.sample(unfinished, rng.randint(1, len(unfinished))), []
        for i in chosen:
            stop = min(done[i] + rng.choice(chunk_sizes), len(sequences[i]))
            chunks.append(Chunk(done[i], stop, tables[i], stop - done[i]))
            done[i] = stop
        rows = run(decoder, *((sequences[i], chunk) for i, chunk in zip(chosen, chunks, strict=True)))
        for i, part in zip(chosen, rows.split([chunk.num_logits for chunk in chunks]), strict=True):
            logits[i].append(part)
    return torch.cat([part for parts in logits for part in parts])


def expected_logits(folder, sequences, quantization="none"):
    decoder = load_decoder(folder, partial(reference, quantization=quantization))
    return torch.cat([all_logits(decoder, ids) for ids in sequences])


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
    decoder.backend.kv.fill_(float("nan"))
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


def test_cuda_kernels_in_ragged_batches(folder):
    sequences = random_sequences([100, 37, 9])
    logits = run_interleaved(load_decoder(folder, cuda_backend(torch.float32)), sequences, 0, (1, 3, 21, 40))
    torch.testing.assert_close(logits, expected_logits(folder, sequences), atol=1e-3, rtol=0)


@pytest.mark.parametrize("folder", ["odd sizes"], indirect=True)
def test_cuda_int8_in_steps_of_every_size(folder, monkeypatch):
    decoder, (token_ids,) = load_decoder(folder, cuda_backend(torch.float32, "int8")), random_sequences([41])
    monkeypatch.setattr("preheat_model.backends.cuda.int8.MAX_FUSED_TOKENS", 18)
    chunks = [Chunk(start, stop, range(3), stop - start) for start, stop in pairwise([0, 19, 37, 40, 41])]
    logits = torch.cat([run(decoder, (token_ids, chunk)) for chunk in chunks])
    torch.testing.assert_close(logits, expected_logits(folder, [token_ids], "int8"), atol=1e-3, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)], ids=str)
def test_cuda_decoding_in_padded_graphs(folder, dtype):
    sequences, tables = random_sequences([140, 70, 9]), [range(9), range(20, 10, -1), [30]]
    decoder = load_decoder(folder, cuda_backend(dtype))
    decoder.warm_up()
    run(decoder, *((ids, Chunk(0, len(ids) - 3, pages)) for ids, pages in zip(sequences, tables, strict=True)))
    expected = expected_logits(folder, sequences).split([len(ids) for ids in sequences])
    # The batch shrinks, so a padding row that kept its old slot would spoil a sequence that comes back.
    for left, members in ((3, [0, 1, 2]), (2, [0, 1]), (1, [0]), (2, [2]), (1, [2, 1])):
        pieces = [
            (sequences[i], Chunk(len(sequences[i]) - left, len(sequences[i]) - left + 1, tables[i])) for i in members
        ]
        wanted = torch.stack([expected[i][-left] for i in members])
        assert (run(decoder, *pieces) - wanted).norm() / wanted.norm() < (1e-4 if dtype == torch.float32 else 5e-2)
    drafted = run(decoder, (sequences[0], Chunk(137, 140, tables[0], 3)), (sequences[2], Chunk(8, 9, tables[2])))
    wanted = torch.cat([expected[0][-3:], expected[2][-1:]])
    assert (drafted - wanted).norm() / wanted.norm() < (1e-4 if dtype == torch.float32 else 5e-2)
