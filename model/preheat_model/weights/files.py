"""The tensors of some safetensors files, by name."""

from collections.abc import Sequence
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from preheat_model.errors import LoadError, first_line

# Pages that were read leave our resident memory only when their file is closed. But to open a file takes long if it
# has tens of thousands of tensors, so the files are closed each time that this much has been read.
_BYTES_PER_OPENING = 32 << 20


class TensorFiles:
    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths = paths
        self.file_of: dict[str, Path] = {}
        self._opened: dict[Path, safe_open] = {}
        self._bytes_read = 0
        for path in paths:
            try:
                self.file_of |= dict.fromkeys(self._open(path).keys(), path)
            except (OSError, SafetensorError) as error:
                raise LoadError(f"Cannot read {path}: {first_line(error)}") from None
        self.unread = set(self.file_of)

    def __contains__(self, name: str) -> bool:
        return name in self.file_of

    def load(self, name: str, expert: int | None = None) -> Tensor:
        """The result is the file's own memory, and must not be changed. All experts share a single number."""
        if name not in self.file_of:
            raise LoadError(f"The checkpoint has no tensor {name}.")
        self.unread.discard(name)
        tensor: Tensor = self._open(self.file_of[name]).get_tensor(name)
        if expert is not None and tensor.numel() > 1:
            if expert >= len(tensor):
                raise LoadError(f"{name} has {len(tensor)} experts, which is fewer than config.json states.")
            tensor = tensor[expert]
        self._bytes_read += tensor.nbytes
        if self._bytes_read > _BYTES_PER_OPENING:
            self.close()
        return tensor

    def close(self) -> None:
        """The next read opens them again."""
        self._opened.clear()
        self._bytes_read = 0

    def _open(self, path: Path) -> safe_open:
        if path not in self._opened:
            self._opened[path] = safe_open(path, "pt")
        return self._opened[path]
