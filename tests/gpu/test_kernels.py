"""The CUDA back end in float32 against the plain torch one, on small models of awkward shapes."""

import random
from itertools import pairwise

import numpy as np
import pytest
import torch

from preheat_model.backends.cuda import fused, gpu
from preheat_model.backends.cuda.backend import CudaBackend
from preheat_model.backends.operands import Norm
from preheat_model.backends.reference import TorchBackend
from preheat_model.batch import Batch, Chunk, pages_for
from preheat_model.families.registry import read_spec
from preheat_model.spec import SILU
from tests.support.checkpoints import TINY, load_decoder, run
from tests.support.steps import expected_logits, random_sequences, reference, run_interleaved, shaped_folder  # noqa: F401


def on_cuda(folder, device, quantization="none", **sizes):
    return load_decoder(folder, lambda config: CudaBackend(config, device, torch.float32, quantization), **sizes)


@pytest.mark.slow
def test_ragged_batches_with_and_without_graphs(folder, device):
    decoder, sequences = on_cuda(folder, device), random_sequences([75, 21, 9])
    decoder.warm_up()
    logits = run_interleaved(decoder, sequences, 0, (1, 1, 3, 14, 18))
    torch.testing.assert_close(logits, expected_logits(folder, sequences), atol=1e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["odd sizes"], indirect=True)
def test_int8_in_steps_of_every_size(folder, device, monkeypatch):
    decoder, (token_ids,) = on_cuda(folder, device, "int8"), random_sequences([41])
    monkeypatch.setattr(fused, "MAX_PACKED_TOKENS", 18)
    chunks = [Chunk(start, stop, range(3), stop - start) for start, stop in pairwise([0, 19, 37, 40, 41])]
    logits = torch.cat([run(decoder, (token_ids, chunk)) for chunk in chunks])
    torch.testing.assert_close(logits, expected_logits(folder, [token_ids], "int8"), atol=1e-3, rtol=0)


@pytest.mark.parametrize("quantization", ["none", "int8"])
@pytest.mark.parametrize("is_gated", [False, True])
def test_a_matrix_of_few_rows_is_cut_along_its_depth(device, monkeypatch, quantization, is_gated):
    grids, launch = [], gpu.launch
    monkeypatch.setattr(gpu, "launch", lambda *given, **options: (grids.append(given[1]), launch(*given, **options)))
    config = read_spec(TINY | {"model_type": "llama"})
    plain = TorchBackend(config, device, torch.float32, quantization)
    torch.manual_seed(0)
    inputs, norm, residual = (torch.randn(shape, device=device) for shape in ((5, 1700), (1700,), (5, 60)))
    matrix = plain.load_matrix(torch.randn(60, 1700) / 40, torch.randn(60))
    if is_gated:
        found = fused.project(inputs, fused.Projection(matrix, Norm(norm, config.norm_eps), SILU))
        expected = plain.norm_gate(inputs, Norm(norm, config.norm_eps), matrix, SILU)
    else:
        found = fused.project(inputs, fused.Projection(matrix, residual=residual))
        expected = plain.project_add(inputs, matrix, residual)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
    assert grids == [(1, 1, 4), (1,)]


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["qwen3"], indirect=True)
def test_steps_on_long_and_shared_contexts(folder, device):
    """Both back ends get the same random KV, which spares computing it."""
    rng, sizes = random.Random(0), {"num_pages": 2200, "max_context": 32_768}
    ours, theirs = on_cuda(folder, device, **sizes), load_decoder(folder, reference, **sizes)
    ours.warm_up()
    ours.backend.pool.tensors[0][:, :, :, :2200] = theirs.backend.pool.tensors[0].normal_().to(device)
    free, (token_ids,) = rng.sample(range(2200), 2200), random_sequences([32_768])

    def chunk(start, count=1, shared=()):
        pages = [*shared, *(free.pop() for _ in range(pages_for(start + count) - len(shared)))]
        return Chunk(start, start + count, pages, count)

    longest = chunk(32_767)
    outer, other = longest.pages[:9], chunk(130)
    inner = chunk(290, 1, outer)
    steps = [
        [longest],
        [chunk(32_700, 2, longest.pages[:2040]), longest],
        [chunk(0)],
        [chunk(1)],
        [
            *(chunk(300 + 3 * index, 1 + index % 2, inner.pages[:18]) for index in range(4)),
            *(chunk(start, 1, outer) for start in (144, 150, 161)),
            chunk(5),
            *(chunk(start, 3, other.pages[:8]) for start in (128, 140)),
        ],
    ]
    for chunks in steps:
        pieces = [(token_ids, each) for each in chunks]
        torch.testing.assert_close(run(ours, *pieces), run(theirs, *pieces), atol=1e-3, rtol=0)


@pytest.mark.parametrize("folder", ["qwen2"], indirect=True)
def test_a_step_takes_the_tokens_that_the_last_one_drew(folder, device):
    decoder, (token_ids,) = on_cuda(folder, device), random_sequences([2])
    decoder.backend.drawn[5] = token_ids[1]
    logits = decoder.forward(Batch.of([Chunk(0, 2, [0], 2)]), np.array([token_ids[0], ~5]))
    torch.testing.assert_close(logits.cpu(), expected_logits(folder, [token_ids]), atol=1e-3, rtol=0)
