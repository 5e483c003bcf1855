"""How much of a device's memory is free for the KV pool."""

import contextlib
import math
import mmap
from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from preheat_model import host

# For gaps between allocations, and for the driver's graphs and kernels.
_SPARE_BYTES = 512 << 20
_SPARE_SHARE = 0.03


class DeviceMemory:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._working_bytes = 0

    @cached_property
    def is_dedicated(self) -> bool:
        """A Jetson or a DGX Spark shares main memory with the host's programs, as a CPU does."""
        return self._device.type == "cuda" and not torch.cuda.get_device_properties(self._device).is_integrated

    def free_bytes(self) -> int:
        """On a GPU, less what a step was measured to need."""
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
        if self.is_dedicated:
            free = torch.cuda.mem_get_info(self._device)[0]
        else:
            free = host.free_memory()
        return max(free - self._working_bytes, 0)

    def reserve_peak_of(self, largest_step: Callable[[], None]) -> None:
        """Runs the step on a GPU, and keeps its peak out of `free_bytes`."""
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(self._device)
        before = torch.cuda.memory_reserved(self._device)
        largest_step()
        peak = torch.cuda.max_memory_reserved(self._device) - before
        self._working_bytes = peak + max(_SPARE_BYTES, int(_SPARE_SHARE * self.free_bytes()))


def lazy_zeros(shape: Sequence[int], dtype: torch.dtype, *, huge_pages: bool = False) -> Tensor:
    """A page-aligned tensor that takes main memory only as it is written."""
    memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # a kernel built without them
            memory.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype).view(*shape)
