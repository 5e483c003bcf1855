"""Picks the sampler's arrays for a back end."""

from typing import TYPE_CHECKING, cast

from preheat_model.backends.base import Backend
from preheat_model.sampling.arrays import DeviceArrays, HostArrays
from preheat_model.sampling.sampler import Sampler

if TYPE_CHECKING:
    from preheat_model.backends.cuda.backend import CudaBackend


def choose_sampler(backend: Backend) -> Sampler:
    if backend.name == "cuda":
        from preheat_model.sampling.cuda import CudaSampler  # This imports Triton, which only CUDA has.

        return CudaSampler(cast("CudaBackend", backend))
    if backend.device.type == "cpu":
        return Sampler(HostArrays(), backend.max_logit_rows)
    return Sampler(DeviceArrays(backend.upload), backend.max_logit_rows)
