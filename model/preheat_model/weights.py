"""Where the decoder gets its tensors: a checkpoint's safetensors files, or a random generator."""

import contextlib
import hashlib
import zlib
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open

from preheat_model.checkpoint import Checkpoint
from preheat_model.errors import LoadError, first_line
from preheat_model.host import cache_folder


class Weights(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, *shape: int) -> torch.Tensor: ...

    def digest(self) -> bytes:
        """Changes whenever any weight does."""


class StoredWeights:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._files = checkpoint.weight_files()
        self._file_of: dict[str, Path] = {}
        for file in self._files:
            try:
                with safe_open(file, "pt") as tensors:
                    self._file_of |= dict.fromkeys(tensors.keys(), file)
            except (OSError, SafetensorError) as error:
                raise LoadError(f"Cannot read {file}: {first_line(error)}") from None

    def __contains__(self, name: str) -> bool:
        return name in self._file_of

    def read(self, name: str, *shape: int) -> torch.Tensor:
        if name not in self:
            raise LoadError(f"The checkpoint has no tensor {name}.")
        # Mapped anew for each tensor, so that pages already copied leave our resident memory.
        with safe_open(self._file_of[name], "pt") as tensors:
            tensor: torch.Tensor = tensors.get_tensor(name)
        if tensor.shape != shape:
            raise LoadError(f"{name} has the shape {tuple(tensor.shape)}, but config.json implies {shape}.")
        return tensor

    def digest(self) -> bytes:
        return hashlib.sha256(b"".join(map(_file_digest, self._files))).digest()


class RandomWeights:
    """Weights of the right shapes, for benchmarks. On one kind of device, a name always gives the same tensor."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def __contains__(self, name: str) -> bool:
        return False

    def read(self, name: str, *shape: int) -> torch.Tensor:
        tensor = torch.empty(shape, dtype=torch.bfloat16, device=self._device)
        if name.endswith("norm.weight"):
            return tensor.fill_(1)
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        return tensor.uniform_(-0.03, 0.03, generator=generator)

    def digest(self) -> bytes:
        return f"random by name {self._device.type} {torch.__version__}".encode()


def _file_digest(file: Path) -> bytes:
    """SHA-256 of the content, remembered until the file is touched: hashing takes a second for each gigabyte."""
    stat = file.stat()
    identity = f"{file.resolve()} {stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
    memo = cache_folder() / "digests" / hashlib.sha256(identity.encode()).hexdigest()
    if memo.exists() and len(digest := memo.read_bytes()) == hashlib.sha256().digest_size:
        return digest
    with file.open("rb") as content:
        digest = hashlib.file_digest(content, "sha256").digest()
    with contextlib.suppress(OSError):  # a read-only cache folder only costs time
        memo.parent.mkdir(parents=True, exist_ok=True)
        memo.write_bytes(digest)
    return digest
