"""Workers that only a benchmark would want. Each function changes the process that calls it."""

import sys
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from preheat_model.backends.cuda import gpu, planning
from preheat_model.backends.cuda.backend import CudaBackend
from preheat_model.quantized import Coding, Factors, Quantized
from preheat_model.sampling import cuda
from preheat_model.sampling.arrays import DeviceArrays
from preheat_model.sampling.params import SamplingParams
from preheat_model.sampling.sampler import Group
from preheat_model.weights.base import Role
from preheat_model.weights.random import RandomWeights

_FLOAT8_GAIN = 8192  # It brings random weights near the top of the type's range.


def without_sharing() -> None:
    """Streams still hold the same pages, but each reads them for itself."""
    planning.MIN_SHARED_KEYS = sys.maxsize


def with_float8_weights() -> None:
    """Random weights come as Qwen's FP8 checkpoints do, with a scale for each 128 inputs."""

    def read_matrix(self: RandomWeights, role: Role, outputs: int, inputs: int) -> Quantized:
        codes = (self.read(role, outputs, inputs) * _FLOAT8_GAIN).to(torch.float8_e4m3fn).view(torch.uint8)
        scales = torch.full((outputs, -(-inputs // 128)), 1 / _FLOAT8_GAIN, device=codes.device)
        return Quantized(Coding(8, is_float8=True), codes, 128, Factors(scales))

    patch.object(RandomWeights, "read_matrix", read_matrix).start()


def without_device() -> None:
    """All of the CUDA back end's Python for an H100, around a device that takes no time and draws random tokens."""
    rng = np.random.default_rng()

    class Backend(CudaBackend):
        def _compute(self, *_: Any) -> None:
            pass

    class Sampler(cuda.CudaSampler):
        def __init__(self, backend: CudaBackend) -> None:
            super().__init__(backend)
            self._host_ids = self.drawn.numpy()
            usual = ({"temperature": 0}, {"temperature": 0.6}, {"temperature": 0.6, "top_k": 20, "top_p": 0.95})
            self.record([SamplingParams(**fields) for fields in usual])

        def replay(self, group: Group) -> bool:
            self._host_ids[:] = rng.random(len(self._host_ids)) * 150_000
            return super().replay(group)

    def record(work: Callable[[], object]) -> Callable[[], None]:
        work()
        return lambda: None

    def choose_backend(config: Any, *_: Any, **__: Any) -> CudaBackend:
        torch.set_num_threads(1)
        backend = Backend(config, torch.device("cpu"), torch.bfloat16)
        patch.object(backend, "recorder", SimpleNamespace(record=record)).start()
        return backend

    patch.object(gpu, "current", lambda: gpu.Gpu(132, 227 << 10, overlaps_kernels=True)).start()
    patch.object(cuda, "CudaSampler", Sampler).start()
    patch("preheat.engine.loading.choose_backend", choose_backend).start()
    patch("preheat.engine.self_check.record_of_pass", lambda *_: Path(__file__)).start()  # it could not pass
    for name in ("softmax", "floor_at_mass", "pick", "_rank"):  # recording runs them once
        patch.object(cuda.CudaArrays, name, getattr(DeviceArrays, name)).start()
