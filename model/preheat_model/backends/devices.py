"""Finds the device to run on. For an NVIDIA GPU that torch cannot use, it tells the cause and the cure."""

import ctypes
import os
import re
import warnings
from pathlib import Path
from typing import NamedTuple

import torch

from preheat_model.errors import LoadError, first_line

_DEVICE_FILES = Path("/dev")
_DRIVER_VERSION = Path("/proc/driver/nvidia/version")
_OLDER_BUILD = "torch's build for CUDA 12.6"


class FoundDevice(NamedTuple):
    device: torch.device
    problem: str | None = None
    """Why this is the CPU although the machine has a GPU."""


def find_device(name: str) -> FoundDevice:
    if name == "auto":
        return _find_best_device()
    if name.startswith("cuda") and (problem := _cuda_problem(name)):
        raise LoadError(f"Cannot use the device {name}: {problem}.")
    try:
        return FoundDevice(torch.zeros(1, device=name).device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise LoadError(f"Cannot use the device {name}: {_first_sentence(error)}.") from None


def count_nvidia_gpus() -> int:
    """Those of the host or the container, whichever of them CUDA_VISIBLE_DEVICES shows to this process."""
    return len(list(_DEVICE_FILES.glob("nvidia[0-9]*")))


def driver_version() -> str:
    text = _DRIVER_VERSION.read_text() if _DRIVER_VERSION.exists() else ""
    version = re.search(r"\d{3}\.[\d.]+", text)
    return version[0] if version else "unknown"


def _find_best_device() -> FoundDevice:
    cpu = torch.device("cpu")
    with warnings.catch_warnings(action="ignore"):  # torch's own warnings take many lines
        accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator and accelerator.type != "cuda":
        return FoundDevice(accelerator)
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if not accelerator and (is_hidden or not count_nvidia_gpus()):
        return FoundDevice(cpu)
    if problem := _cuda_problem("cuda"):
        return FoundDevice(cpu, f"the GPU cannot be used: {problem}")
    return FoundDevice(torch.device("cuda"))


def _cuda_problem(name: str) -> str | None:
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} was built without CUDA. Install a build of torch for CUDA"
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.ones(1, device=name).item()  # this runs a kernel, which a card may have no code for
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        return _driver_problem() or _card_problem(name) or f"{_first_sentence(error)}. See what nvidia-smi says"
    return None


def _driver_problem() -> str | None:
    if torch.version.cuda is None:  # ROCm
        return None
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "the driver's libcuda.so.1 was not found. Install NVIDIA's driver, or add its folder to LD_LIBRARY_PATH"
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    major, minor = divmod(version.value // 10, 100)  # 12.4 is 12040
    if major >= int(torch.version.cuda.partition(".")[0]):
        return None
    cause = f"its driver supports CUDA {major}.{minor}, and this torch was built for {torch.version.cuda}"
    return f"{cause}. Upgrade the driver, or install {_OLDER_BUILD}"


def _card_problem(name: str) -> str | None:
    if torch.version.cuda is None or not torch.cuda.is_initialized():
        return None
    built_for = [int(digits) for digits in re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))]
    try:
        major, minor = torch.cuda.get_device_capability(name)
    except (RuntimeError, AssertionError):
        return f"there is no such GPU. The last is cuda:{torch.cuda.device_count() - 1}"
    capability = 10 * major + minor
    cause = f"this torch has no code for the {torch.cuda.get_device_name(name)} (sm_{capability})"
    if capability < min(built_for):
        return f"{cause}. Install {_OLDER_BUILD}"
    if major > max(built_for) // 10:
        return f"{cause}. Install a build of torch for a newer CUDA"
    return None


def _first_sentence(error: BaseException) -> str:
    return first_line(error).partition(". ")[0]
