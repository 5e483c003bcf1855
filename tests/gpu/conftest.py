"""These tests use the GPU. Without one they use a pretend one, and everything is smaller."""

import gc

import pytest
import torch

pytest.importorskip("triton")

from preheat_model.backends.cuda.backend import CudaBackend
from preheat_model.backends.cuda.prefill import DenseAttention
from preheat_model.sampling.cuda import CudaSampler
from tests.support.pretend_gpu import pretending


@pytest.fixture(scope="module", autouse=True)
def device():
    if torch.cuda.is_available():
        yield torch.device("cuda")
        return
    with pretending() as patch:
        patch.setattr(CudaBackend, "graph_sizes", (1, 4, 24))
        patch.setattr(CudaBackend, "max_step_tokens", 256)
        patch.setattr(CudaBackend, "max_logit_rows", 48)
        patch.setattr(CudaBackend, "probe_length", 288)
        patch.setattr(CudaSampler, "graph_sizes", (1, 4, 16))
        patch.setattr(DenseAttention, "squares", (32, 64))
        yield torch.device("cpu")


@pytest.fixture(autouse=True)
def _freed_memory():
    """A default pool takes the whole card."""
    yield
    if torch.cuda.is_available():
        gc.collect()
        torch.cuda.empty_cache()
