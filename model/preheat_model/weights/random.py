"""Weights of the right shapes, for benchmarks. On one kind of device, a role always gets the same tensor."""

import zlib

import torch

from preheat_model.quantized import Weight
from preheat_model.weights.base import Role


class RandomWeights:
    has_head = False

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def read(self, role: Role, *shape: int) -> torch.Tensor:
        tensor = torch.empty(shape, dtype=torch.bfloat16, device=self._device)
        if role.name.endswith(("norm", "scale", "scales")):
            return tensor.fill_(1)
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(repr(role).encode()))
        return tensor.uniform_(-0.03, 0.03, generator=generator)

    def read_matrix(self, role: Role, outputs: int, inputs: int) -> Weight:
        return self.read(role, outputs, inputs)

    def require_all_read(self) -> None:
        pass

    def digest(self) -> bytes:
        return f"random by role {self._device.type} {torch.__version__}".encode()
