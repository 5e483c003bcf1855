"""What the kernels need to know of the GPU, and how they are launched on it.

From Hopper on, a kernel starts while the one ahead of it still runs (dependent launch), so that memory never falls
idle between them. Such a kernel calls `let_next_start`, and then `wait_for_last`. Before that wait it writes nothing,
and reads only what no kernel of this step writes: weights, the step's inputs, and the KV of earlier steps.
"""

import contextlib
import os
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from preheat_model import host
from preheat_model.errors import first_line


class Gpu(NamedTuple):
    num_processors: int
    shared_bytes: int
    """The most that one program may use."""
    overlaps_kernels: bool


_allows_dependent_launch = True


@cache
def current() -> Gpu:
    """A process uses one GPU."""
    facts: Any = torch.cuda.get_device_properties(torch.cuda.current_device())
    return Gpu(facts.multi_processor_count, facts.shared_memory_per_block_optin, facts.major >= 9)


def allow_dependent_launch(is_allowed: bool) -> None:
    """Call it before any kernel is launched."""
    global _allows_dependent_launch
    _allows_dependent_launch = is_allowed


def uses_dependent_launch() -> bool:
    return _allows_dependent_launch and current().overlaps_kernels


def dependent_launch_obstacle() -> str | None:
    if torch.cuda.get_device_capability() >= (10, 0) and torch.__version__ < "2.12":
        return "on Blackwell, the cuBLAS of torch 2.11 is wrong beside dependent launch. Upgrade torch"
    return None


def start_triton() -> str | None:
    """Why it cannot run here, if it cannot. It builds its launcher with the system's C compiler."""
    with contextlib.suppress(OSError):  # then Triton's own folder is used
        (folder := host.cache_folder() / "triton").mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            os.environ.setdefault("TRITON_CACHE_DIR", str(folder))
    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # Triton reports what it lacks through assertions, among others
        if isinstance(error, AssertionError) and "libcuda" in str(error):
            return "Triton cannot find libcuda.so.1. Name its folder in TRITON_LIBCUDA_PATH"
        return f"Triton cannot start ({first_line(error)}). Give it a C compiler, Python's headers and a cache folder"
    return None


def launch(kernel: Any, grid: tuple[int, ...], *arguments: object, **options: int) -> None:
    """For a kernel that waits by itself. Its last parameter is `overlaps`."""
    overlaps = uses_dependent_launch()
    kernel[grid](*arguments, overlaps, launch_pdl=overlaps, **options)


def count_stages(stage_bytes: int, other_bytes: int = 0, *, most: int) -> int:
    """How many rounds of a loop's loads can be in flight."""
    return max(1, min(most, (current().shared_bytes - other_bytes) // stage_bytes))


@triton.jit
def let_next_start(overlaps: tl.constexpr) -> None:
    if overlaps:
        gdc_launch_dependents()


@triton.jit
def wait_for_last(overlaps: tl.constexpr) -> None:
    if overlaps:
        gdc_wait()
