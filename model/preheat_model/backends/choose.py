"""Picks the back end for a device."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch

from preheat_model import host
from preheat_model.backends.base import Backend
from preheat_model.backends.devices import find_device
from preheat_model.backends.quantization import Quantization
from preheat_model.backends.reference import TorchBackend
from preheat_model.errors import first_line
from preheat_model.spec import ModelSpec


class _NoKernelsError(Exception):
    """The tuned kernels cannot run here. The message says why."""


def choose_backend(
    spec: ModelSpec,
    device_name: str = "auto",
    *,
    threads: int | None = None,
    plain_torch: bool = False,
    dependent_launch: bool = True,
    quantize: Literal["int8"] | None = None,
    quantize_kv: Literal["int8"] | None = None,
) -> Backend:
    """The fastest that is allowed and can run here. Its `obstacles` say what stood in the way of a faster one."""
    device, device_problem = find_device(device_name)
    quantization: Quantization = quantize or "none"
    kv_dtype = torch.int8 if quantize_kv else None
    threads = threads or host.usable_cores()
    torch.set_num_threads(threads)
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
    backend: Backend = TorchBackend(spec, device, _plain_dtype(device), quantization, kv_dtype=kv_dtype)
    try:
        if device.type == "cuda" and not plain_torch:
            backend = _cuda_backend(spec, device, quantization, kv_dtype, dependent_launch)
        elif device.type == "cpu" and not plain_torch:
            backend = _cpu_backend(spec, threads, quantization, kv_dtype)
    except _NoKernelsError as obstacle:
        backend.obstacles.append(str(obstacle))
    if device_problem:
        backend.obstacles.insert(0, device_problem)
    return backend


@contextmanager
def host_threads(count: int | None) -> Iterator[None]:
    """Lends torch the cores for a while. Beside the CPU kernels, it otherwise has one thread."""
    usual = torch.get_num_threads()
    torch.set_num_threads(count or host.usable_cores())
    try:
        yield
    finally:
        torch.set_num_threads(usual)


def _plain_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cpu" or _predates_ampere(device):
        return torch.float32
    return torch.bfloat16


def _predates_ampere(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)


# The tuned back ends are imported only when chosen: each brings a compiler with it.


def _cuda_backend(
    spec: ModelSpec,
    device: torch.device,
    quantization: Quantization,
    kv_dtype: torch.dtype | None,
    dependent_launch: bool,
) -> Backend:
    if torch.version.hip:
        raise _NoKernelsError("the CUDA kernels need an NVIDIA GPU")
    if _predates_ampere(device):
        raise _NoKernelsError("the CUDA kernels need bfloat16, which came with Ampere")
    try:
        from preheat_model.backends.cuda import gpu
        from preheat_model.backends.cuda.backend import CudaBackend
    except ImportError as error:
        cure = "Install the version of it that torch asks for"
        raise _NoKernelsError(f"the CUDA kernels need Triton 3.6 or later ({first_line(error)}). {cure}") from None
    if obstacle := CudaBackend.obstacle(spec) or gpu.start_triton():
        raise _NoKernelsError(obstacle)
    launch_obstacle = gpu.dependent_launch_obstacle() if dependent_launch else None
    gpu.allow_dependent_launch(dependent_launch and not launch_obstacle)
    backend = CudaBackend(spec, device, torch.bfloat16, quantization, kv_dtype=kv_dtype)
    if launch_obstacle:
        backend.obstacles.append(launch_obstacle)
    return backend


def _cpu_backend(spec: ModelSpec, threads: int, quantization: Quantization, kv_dtype: torch.dtype | None) -> Backend:
    from preheat_model.backends.cpu.backend import CpuBackend

    if obstacle := CpuBackend.obstacle(spec):
        raise _NoKernelsError(obstacle)
    return CpuBackend(spec, threads, quantization, kv_dtype=kv_dtype)
