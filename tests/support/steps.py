"""Runs steps on a back end, and on the plain torch one to compare with."""

import random
from functools import partial

import pytest
import torch

from preheat_model.backends.reference import TorchBackend
from preheat_model.batch import Chunk, pages_for
from tests.support.checkpoints import TINY, all_logits, load_decoder, random_model, run

SHAPES = {
    "qwen3": ("qwen3", {"head_dim": 32}),
    "odd sizes": ("llama", {"head_dim": 48, "hidden_size": 72, "num_attention_heads": 6, "mlp_bias": True}),
    "qwen2": ("qwen2", {"num_key_value_heads": 1}),
}


@pytest.fixture(scope="module", params=SHAPES, name="folder")
def shaped_folder(request, tmp_path_factory):
    family, overrides = SHAPES[request.param]
    path = tmp_path_factory.mktemp("model")
    random_model(family, **overrides).save_pretrained(path)
    return path


def reference(config, quantization="none"):
    return TorchBackend(config, torch.device("cpu"), torch.float32, quantization)


def random_sequences(lengths):
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(TINY["vocab_size"], (length,), generator=generator) for length in lengths]


def run_interleaved(decoder, sequences, seed, chunk_sizes=(1, 1, 2, 5, 16, 20)):
    """Every position's logits, from ragged steps over scattered pages of a pool that is full of NaN."""
    rng = random.Random(seed)
    for tensor in decoder.backend.pool.tensors:
        tensor.view(torch.uint8).fill_(0xFF)  # This is NaN in every type of float, and so in the scales of int8.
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
