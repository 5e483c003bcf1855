"""Memory for the weights."""

import ctypes
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from preheat_model.backends.memory import lazy_zeros

_CHUNK_BYTES = 1 << 28
_CACHE_LINE = 64


class Arena:
    """Lays zeroed tensors end to end in huge pages, which spares the kernels most address translation."""

    def __init__(self) -> None:
        self._free = torch.empty(0)

    def take(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if len(self._free) < size:
            self._free = lazy_zeros([max(size, _CHUNK_BYTES)], torch.uint8, huge_pages=True)
        taken = self._free[:size]
        self._free = self._free[size + -size % _CACHE_LINE :]
        return taken.view(dtype).view(*shape)


def return_freed_memory() -> None:
    """glibc would keep what loading and compiling have freed, which can be a third of the weights' size."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
