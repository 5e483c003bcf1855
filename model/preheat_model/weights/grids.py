"""Keeps the scales that `--quantize int4` has searched for, so that a second start only has to round."""

import contextlib
import zlib
from pathlib import Path

import safetensors.torch

from preheat_model.quantized import Factors
from preheat_model.weights.rounding import Grid

_CHECKSUM_BYTES = 4


def load_grid(file: Path) -> Grid | None:
    """A missing, cut or damaged file is a miss."""
    try:
        stored = file.read_bytes()
    except OSError:
        return None
    content = stored[_CHECKSUM_BYTES:]
    if not content or stored[:_CHECKSUM_BYTES] != _checksum(content):
        return None
    tensors = safetensors.torch.load(content)
    kinds = (kind for kind in Grid._fields if f"{kind}.coarse" in tensors)
    return Grid(*(Factors(tensors[f"{kind}.coarse"], tensors.get(f"{kind}.fine")) for kind in kinds))


def save_grid(file: Path, grid: Grid) -> None:
    tensors = {
        f"{kind}.{level}": tensor
        for kind, factors in grid._asdict().items()
        if factors
        for level, tensor in factors._asdict().items()
        if tensor is not None
    }
    content = safetensors.torch.save(tensors)
    with contextlib.suppress(OSError):  # A read-only or full cache folder only costs time.
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(_checksum(content) + content)


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(_CHECKSUM_BYTES)
