"""The families on the CUDA back end in float32, through its graphs, against plain torch on the same random KV."""

import random

import pytest
import torch

from preheat_model.backends.cuda.backend import CudaBackend
from preheat_model.batch import Chunk, pages_for
from tests.support.checkpoints import load_decoder, run
from tests.support.families import save_family
from tests.support.steps import random_sequences, reference

NUM_PAGES = 64
# Between them they use every operation and every option of the kernels.
VARIED = ["ministral3", "gemma4 e", "gemma4 with experts", "gpt_oss", "glimmer"]


@pytest.mark.slow
@pytest.mark.parametrize("family", VARIED)
def test_a_family_agrees_with_plain_torch(family, device, tmp_path, monkeypatch):
    save_family(family, tmp_path)
    monkeypatch.setattr(CudaBackend, "graph_sizes", (1, 4))
    ours = load_decoder(tmp_path, lambda spec: CudaBackend(spec, device, torch.float32), num_pages=NUM_PAGES)
    theirs = load_decoder(tmp_path, reference, num_pages=NUM_PAGES)
    ours.warm_up()
    pools = list(zip(ours.backend.pool.tensors, theirs.backend.pool.tensors, strict=True))
    torch.manual_seed(0)
    for our_kv, their_kv in pools:
        our_kv[:, :, :, :NUM_PAGES] = their_kv.normal_().to(device)
    free = random.Random(0).sample(range(NUM_PAGES), NUM_PAGES)
    first, second = ([free.pop() for _ in range(pages_for(230))] for _ in range(2))
    (token_ids,) = random_sequences([230])
    steps = [
        [Chunk(200, 205, first, 0)],  # larger than any graph, and with no logits
        [Chunk(205, 207, first, 2), Chunk(3, 4, second)],
        [Chunk(207, 208, first)],
    ]
    for chunks in steps:
        pieces = [(token_ids, chunk) for chunk in chunks]
        torch.testing.assert_close(run(ours, *pieces), run(theirs, *pieces), atol=1e-3, rtol=0)
    for our_kv, their_kv in pools:
        torch.testing.assert_close(our_kv[:, :, :, :NUM_PAGES].cpu(), their_kv, atol=1e-3, rtol=0)
