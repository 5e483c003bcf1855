"""The CUDA kernels over int8 KV, against plain torch over the same bytes."""

import json

import numpy as np
import pytest
import torch

from preheat_model.backends import kv_int8
from preheat_model.backends.cuda.backend import CudaBackend
from preheat_model.backends.cuda.prefill import DenseAttention
from preheat_model.backends.operands import Attention
from preheat_model.backends.reference import TorchBackend
from preheat_model.batch import PAGE_SIZE, Batch, Chunk, pages_for
from preheat_model.spec import AttentionSpec, LayerSpec, ModelSpec
from tests.support.checkpoints import all_logits, load_decoder, run
from tests.support.families import save_family
from tests.support.live import output_of
from tests.support.steps import random_sequences, reference

IS_REAL = torch.cuda.is_available()
HALF = torch.bfloat16 if IS_REAL else torch.float16  # The interpreter has no bfloat16.
SHARED = list(range(9))
STEPS = [
    [Chunk(144, 145, [*SHARED, 30]), Chunk(161, 163, [*SHARED, 31, 32], 2), Chunk(2, 3, [33])],
    [Chunk(10, 21, [34, 35], 11)],
    [Chunk(150, 151, range(10))],
]


def backends_for(device, dtype, num_slots, **fields):
    """Both hold the same random KV, whose scales differ from token to token."""
    attention = AttentionSpec(**{"num_heads": 4, "num_kv_heads": 2, "rope": None} | fields)
    sizes = {"vocab_size": attention.query_width, "hidden_size": 16, "max_context": num_slots}
    spec = ModelSpec(family="llama", layers=(LayerSpec(attention=attention),), norm_eps=1e-6, **sizes)
    ours = CudaBackend(spec, device, dtype, kv_dtype=torch.int8)
    theirs = TorchBackend(spec, device, torch.float32, kv_dtype=torch.int8)
    torch.manual_seed(0)
    shape = (2, attention.num_kv_heads, num_slots)
    heads = torch.randn(*shape, attention.head_dim, device=device) * (0.5 + torch.rand(*shape, 1, device=device))
    for backend in (ours, theirs):
        backend.allocate(pages_for(num_slots), num_slots)
        kv_int8.store(backend.pool.layers[0], torch.arange(num_slots, device=device), heads)
    return ours, theirs


def attend(backend, chunks, qkv):
    (spec,) = backend.spec.attentions
    sinks = torch.arange(2, 2 + spec.num_heads).to(backend.device, backend.dtype) if spec.has_sinks else None
    attention = Attention(spec, 0, 1e-6, None, None, None, sinks)
    batch = Batch.of(chunks)

    def compute():
        return backend.keep_logit_rows(backend.attend(qkv.to(backend.dtype), attention))

    return backend.run(compute, batch, np.zeros_like(batch.positions))


def random_qkv(backend, chunks):
    (spec,) = backend.spec.attentions
    num_tokens = sum(chunk.stop - chunk.start for chunk in chunks)
    return torch.randn(num_tokens, spec.query_width + spec.kv_width, device=backend.device).to(backend.dtype)


def assert_same_attention(ours, theirs, chunks):
    qkv = random_qkv(ours, chunks)
    expected = attend(theirs, chunks, qkv)
    # This is far less than rounding to int8 changes, unless the back end computes in bfloat16.
    limit = max(1e-3, 1.5 * torch.finfo(ours.dtype).eps)
    assert (attend(ours, chunks, qkv) - expected).norm() <= limit * expected.norm()
    our_codes, our_scales = kv_int8.split_pages(ours.pool.layers[0][:, :, :-1])
    codes, scales = kv_int8.split_pages(theirs.pool.layers[0])
    assert (our_codes.int() - codes).abs().max() <= 1  # A tie may be rounded either way.
    torch.testing.assert_close(our_scales, scales, equal_nan=True)


@pytest.mark.parametrize(
    ("dtype", "fields"),
    [
        (torch.float32, {"head_dim": 48, "num_kv_heads": 1, "window": 40, "has_sinks": True}),
        pytest.param(HALF, {"head_dim": 128}, marks=pytest.mark.slow),
        pytest.param(HALF, {"head_dim": 512, "num_kv_heads": 1, "window": 21}, marks=pytest.mark.slow),
    ],
    ids=["odd heads under a window", "usual heads", "wide heads"],
)
def test_every_kind_of_step_reads_and_writes_as_plain_torch_does(device, dtype, fields):
    ours, theirs = backends_for(device, dtype, 40 * PAGE_SIZE, **fields)
    for backend in (ours, theirs):  # These slots lie past the end of a stream.
        kv_int8.split_pages(backend.pool.layers[0])[1][:, :, 33, 3:] = float("nan")
    for chunks in STEPS:
        assert_same_attention(ours, theirs, chunks)


def test_a_key_that_is_not_finite_gets_such_a_scale(device):
    ours, _ = backends_for(device, torch.float32, PAGE_SIZE, head_dim=48, num_heads=1, num_kv_heads=1)
    chunks = [Chunk(3, 4, [0])]
    qkv = random_qkv(ours, chunks)
    qkv[0, 48] = float("nan")
    attend(ours, chunks, qkv)
    assert kv_int8.split_pages(ours.pool.layers[0])[1][0, 0, 0, 3].isnan()


@pytest.mark.slow
def test_cudnn_gets_expanded_kv(device):
    block = DenseAttention.squares[-1]
    ours, theirs = backends_for(device, HALF, 2 * block, head_dim=64, has_sinks=True)
    (cudnn,) = ours._dense
    cudnn.measure(ours._paged[0], ours.pool.tensors[0], 2 * block)
    cudnn._paged_seconds_per_score = 1  # so that it wins on any GPU
    stop = block + DenseAttention.squares[0]
    assert_same_attention(ours, theirs, [Chunk(block - 8, stop, range(pages_for(stop)), 40)])
    assert ours._runs[0]


@pytest.mark.slow
def test_shared_kv_and_two_page_shapes_run_in_graphs(device, tmp_path, monkeypatch):
    save_family("gemma4 e", tmp_path)
    monkeypatch.setattr(CudaBackend, "graph_sizes", (1, 4))
    ours = load_decoder(tmp_path, lambda spec: CudaBackend(spec, device, torch.float32, kv_dtype=torch.int8))
    theirs = load_decoder(tmp_path, lambda spec: TorchBackend(spec, device, torch.float32, kv_dtype=torch.int8))
    ours.warm_up()
    (token_ids,) = random_sequences([4])
    exact = all_logits(load_decoder(tmp_path, reference), token_ids)
    expected = all_logits(theirs, token_ids)
    found = torch.cat([run(ours, (token_ids, chunk)) for chunk in (Chunk(0, 3, [5], 3), Chunk(3, 4, [5]))])
    assert (found - expected).norm() < 0.5 * (exact - expected).norm()


@pytest.mark.slow
def test_the_kernels_compile_for_a_gpu():
    lines = output_of("tests.support.compile_for_gpu", "H100", "Qwen3-0.6B", "none", "int8").splitlines()
    attending = [kernel for kernel in map(json.loads, lines) if kernel["name"].startswith("attend")]
    assert attending
    for kernel in attending:
        assert any("MMA." in each for each in kernel["code"])
        assert kernel["spilled"] <= 32  # bytes
