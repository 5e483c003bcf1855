"""Picks the back end for a device."""

import logging
from typing import Literal

import torch

from preheat_model import host
from preheat_model.backends.base import Backend
from preheat_model.backends.quantization import Quantization
from preheat_model.backends.reference import TorchBackend
from preheat_model.config import ModelConfig
from preheat_model.errors import LoadError, first_line

logger = logging.getLogger(__name__)


def choose_backend(
    config: ModelConfig,
    device_name: str = "auto",
    *,
    threads: int | None = None,
    plain_torch: bool = False,
    quantize: Literal["int8"] | None = None,
) -> Backend:
    device = _find_device(device_name)
    quantization: Quantization = quantize or "none"
    threads = threads or host.usable_cores()
    torch.set_num_threads(threads)
    # The tuned back ends are imported only when chosen: each brings a compiler with it.
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
        if torch.cuda.get_device_capability(device) < (8, 0):
            logger.warning("This GPU predates Ampere and has no bfloat16, so it runs plain torch in float32.")
            return TorchBackend(config, device, torch.float32, quantization)
        if not (plain_torch or torch.version.hip):
            from preheat_model.backends.cuda.backend import CudaBackend
            from preheat_model.backends.cuda.gpu import start_triton

            if (obstacle := start_triton()) is None:
                return CudaBackend(config, device, torch.bfloat16, quantization)
            logger.warning("Running on plain torch, which is slower: %s.", obstacle)
    if device.type == "cpu" and not plain_torch:
        from preheat_model.backends.cpu.backend import CpuBackend

        obstacle = CpuBackend.obstacle(config)
        if obstacle is None:
            return CpuBackend(config, threads, quantization)
        logger.warning("Running on plain torch, which is slower: %s.", obstacle)
    return TorchBackend(config, device, torch.float32 if device.type == "cpu" else torch.bfloat16, quantization)


def _find_device(name: str) -> torch.device:
    if name == "auto":
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise LoadError(f"Cannot use the device {name}: {first_line(error).partition('. ')[0]}.") from None
