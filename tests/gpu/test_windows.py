"""Windows, sinks and wide heads in steps that the small checkpoints do not reach, against plain torch in float32."""

import numpy as np
import pytest
import torch

from preheat_model.backends.cuda.backend import CudaBackend
from preheat_model.backends.cuda.prefill import DenseAttention
from preheat_model.backends.operands import Attention
from preheat_model.backends.reference import TorchBackend
from preheat_model.batch import Batch, Chunk, pages_for
from preheat_model.spec import AttentionSpec, LayerSpec, ModelSpec

NUM_PAGES = 640


def backends_for(device, dtype=torch.float32, **fields):
    """Both hold the same random KV."""
    attention = AttentionSpec(**{"num_heads": 3, "num_kv_heads": 1, "head_dim": 16, "rope": None} | fields)
    sizes = {"vocab_size": attention.query_width, "hidden_size": 16, "max_context": 16 * NUM_PAGES}
    spec = ModelSpec(family="llama", layers=(LayerSpec(attention=attention),), norm_eps=1e-6, **sizes)
    ours = CudaBackend(spec, device, dtype)
    theirs = TorchBackend(spec, device, torch.float32)
    for backend in (ours, theirs):
        backend.allocate(NUM_PAGES, spec.max_context)
    torch.manual_seed(0)
    stored = ours.pool.tensors[0].normal_()
    theirs.pool.tensors[0].copy_(stored[:, :, :, :NUM_PAGES])
    return ours, theirs


def assert_same_attention(ours, theirs, chunks, atol=1e-4):
    (spec,) = ours.spec.attentions
    batch = Batch.of(chunks)
    qkv = torch.randn(len(batch.positions), spec.query_width + spec.kv_width, device=ours.device).to(ours.dtype)
    sinks = torch.linspace(2, 5, spec.num_heads, device=ours.device).to(ours.dtype) if spec.has_sinks else None
    attention = Attention(spec, 0, 1e-6, None, None, None, sinks)

    def attend(backend):
        def compute():
            return backend.keep_logit_rows(backend.attend(qkv.to(backend.dtype), attention))

        return backend.run(compute, batch, np.zeros_like(batch.positions))

    torch.testing.assert_close(attend(ours), attend(theirs), atol=atol, rtol=0)


@pytest.mark.parametrize(("window", "head_dim"), [(150, 16), (21, 512)])
def test_keys_before_a_window_are_not_read(device, window, head_dim):
    # In float32, a GPU has no room for such wide heads.
    dtype = torch.float16 if head_dim > 128 else torch.float32
    ours, theirs = backends_for(device, dtype, window=window, head_dim=head_dim, has_sinks=True)
    ours.pool.tensors[0].flatten(3, 4)[:, :, :, : 321 - window] = float("nan")  # even a weight of zero would show it
    shared = list(range(20))
    streams = [Chunk(320, 321, [*shared, 30]), Chunk(337, 339, [*shared, 31, 32], 2)]
    far_on = Chunk(500, 501, [*shared, *range(40, 52)])
    for chunks in ([*streams, far_on], [Chunk(320, 331, range(21), 11)], streams[:1]):
        assert_same_attention(ours, theirs, chunks, atol=1e-4 if dtype == torch.float32 else 1e-2)


@pytest.mark.parametrize("window", [None, 40])
def test_cudnn_takes_sinks_and_a_scale_but_no_window(device, window):
    ours, theirs = backends_for(device, torch.float16, head_dim=64, window=window, scale=0.07, has_sinks=True)
    block = DenseAttention.squares[-1]
    (cudnn,) = ours._dense
    cudnn.measure(ours._paged[0], ours.pool.tensors[0], 2 * block)
    cudnn._paged_seconds_per_score = 1  # so that it wins on any GPU
    stop = block + DenseAttention.squares[0]
    assert_same_attention(ours, theirs, [Chunk(block - 8, stop, range(pages_for(stop)), 40)], 1e-2)
    assert bool(ours._runs[0]) == (window is None)


def test_the_probe_is_longer_than_a_window(device):
    ours, _ = backends_for(device, window=4096)
    assert ours.probe_length > 4096
