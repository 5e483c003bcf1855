"""Lays weights out for the kernels in `dense`. Every size is padded with zeros to a whole strip."""

import torch
from torch import Tensor
from torch.nn import functional

from preheat_model.backends.base import lazy_zeros
from preheat_model.backends.cpu.dense import STRIP
from preheat_model.backends.cpu.vectors import LANES

_ARENA_SIZE = 1 << 27  # weights


def padded(size: int) -> int:
    return size + -size % STRIP


def pad_vector(vector: Tensor) -> Tensor:
    return functional.pad(vector.float(), (0, -len(vector) % STRIP))


def interleave(gate_up: Tensor) -> Tensor:
    """Reorder the rows so that 16 of the gate alternate with the same 16 of the up projection."""
    halves = gate_up.view(2, len(gate_up) // 2, -1)
    halves = functional.pad(halves, (0, 0, 0, -halves.shape[1] % STRIP))
    return halves.unflatten(1, (-1, LANES)).transpose(0, 1).reshape(-1, *gate_up.shape[1:])


class Packer:
    """Packs matrices end to end into huge pages, which spares the kernels most address translation."""

    def __init__(self) -> None:
        self._arena = torch.empty(0)

    def pack(self, weight: Tensor) -> Tensor:
        """[outputs, inputs] to [panels, inputs, 16] in bfloat16, with outputs i and i + 8 side by side."""
        outputs, inputs = map(padded, weight.shape)
        if weight.shape != (outputs, inputs):
            weight = functional.pad(weight, (0, inputs - weight.shape[1], 0, outputs - weight.shape[0]))
        if len(self._arena) < weight.numel():
            self._arena = lazy_zeros([max(weight.numel(), _ARENA_SIZE)], torch.bfloat16, huge_pages=True)
        packed, self._arena = self._arena[: weight.numel()], self._arena[weight.numel() :]
        packed.view(-1, inputs, LANES // 2, 2).copy_(weight.view(-1, 2, LANES // 2, inputs).permute(0, 3, 2, 1))
        return packed.view(-1, inputs, LANES)
