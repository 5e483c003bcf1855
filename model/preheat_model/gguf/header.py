"""Reads the header of one GGUF file: its metadata, and where each tensor lies."""

import math
import struct
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType
from numpy.typing import DTypeLike, NDArray

from preheat_model.errors import LoadError, first_line
from preheat_model.gguf.names import is_gguf

_LENGTH = struct.Struct("<Q")
_ARRAY_START = struct.Struct("<IQ")
_MAX_DIMENSIONS = 4


class CutError(LoadError):
    def __init__(self, file: Path, where: str) -> None:
        super().__init__(f"{file} is cut short or damaged: it ends inside {where}. Download it again.")


class Strings:
    """An array of strings, which stays in the file until it is needed. A vocabulary has up to a million."""

    def __init__(self, file: Path, start: int, stop: int, count: int) -> None:
        self._file = file
        self._start = start
        self._stop = stop
        self.count = count

    def read(self) -> list[str]:
        data = np.fromfile(self._file, np.uint8, self._stop - self._start, offset=self._start).tobytes()
        strings = []
        stop = 0
        for _ in range(self.count):
            start = stop + _LENGTH.size
            stop = start + _LENGTH.unpack_from(data, stop)[0]
            strings.append(data[start:stop].decode(errors="replace"))
        return strings


class StoredTensor(NamedTuple):
    name: str
    file: Path
    start: int
    shape: tuple[int, ...]
    """In torch's order, which is the reverse of the file's."""
    type_id: int

    @property
    def type(self) -> GGMLQuantizationType:
        try:
            return GGMLQuantizationType(self.type_id)
        except ValueError:
            raise self.unsupported(f"number {self.type_id}") from None

    @property
    def row_bytes(self) -> int:
        block_size, block_bytes = gguf.GGML_QUANT_SIZES[self.type]
        if self.shape[-1] % block_size:
            raise LoadError(f"{self.file} is damaged: the rows of {self.name} are not whole {self.type.name} blocks.")
        return self.shape[-1] // block_size * block_bytes

    @property
    def num_bytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes

    def rows(self) -> NDArray[np.uint8]:
        """[..., bytes of a row]. It is mapped anew each time, so that what was read leaves our resident memory."""
        self.require_in_file()
        return np.asarray(np.memmap(self.file, np.uint8, "c", self.start, (*self.shape[:-1], self.row_bytes)))

    def read_into(self, target: NDArray[np.uint8], offset: int) -> None:
        with self.file.open("rb") as content:
            content.seek(self.start + offset)
            if content.readinto(target.data) < target.nbytes:
                raise CutError(self.file, self.name)

    def floats(self, rows: slice = slice(None)) -> NDArray[np.float32]:
        try:
            return np.array(gguf.dequantize(self.rows()[rows], self.type), np.float32)
        except NotImplementedError:
            raise self.unsupported(self.type.name) from None

    def require_in_file(self) -> None:
        if self.start + self.num_bytes > self.file.stat().st_size:
            raise CutError(self.file, self.name)

    def require_supported(self) -> None:
        _, block_bytes = gguf.GGML_QUANT_SIZES[self.type]
        try:
            gguf.dequantize(np.zeros(block_bytes, np.uint8), self.type)
        except NotImplementedError:
            raise self.unsupported(self.type.name) from None

    def unsupported(self, type_name: str) -> LoadError:
        return LoadError(f"{self.file} stores {self.name} in the type {type_name}, which is not supported.")


class Header(NamedTuple):
    metadata: dict[str, Any]
    """An array of numbers is a NumPy array, and an array of strings is a `Strings`."""
    tensors: list[StoredTensor]


def read_header(file: Path) -> Header:
    try:
        with file.open("rb") as content:
            if content.read(4) != b"GGUF":
                if is_gguf(file.name):
                    raise LoadError(f"{file} is not a GGUF file. It may be an error page, or a pointer of Git LFS.")
                raise LoadError(f"{file} is not a GGUF file. For another format, give the checkpoint's folder.")
        return _Reader(file).header()
    except OSError as error:
        raise LoadError(f"Cannot read {file}: {error.strerror or first_line(error)}.") from None
    except (struct.error, EOFError, OverflowError):
        raise CutError(file, "its header") from None
    except (ValueError, LookupError) as error:
        raise LoadError(f"{file} has a header that cannot be read: {first_line(error).rstrip('.')}.") from None


def has_whole_header(file: Path) -> bool:
    """Also true of one that is damaged, since more bytes would not mend it."""
    try:
        read_header(file)
    except LoadError as error:
        return not isinstance(error, CutError)
    return True


class _Reader(gguf.GGUFReader):
    """The package makes NumPy arrays of each element of an array, which takes many seconds for a vocabulary."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._stored: list[StoredTensor] = []
        super().__init__(file)

    def header(self) -> Header:
        return Header({name: _value_of(field) for name, field in self.fields.items()}, self._stored)

    def _get(self, offset: int, dtype: DTypeLike, count: int = 1, override_order: Any = None) -> NDArray[Any]:
        if self.byte_order != "I":
            raise ValueError("it is big-endian")
        if offset + np.dtype(dtype).itemsize * int(count) > len(self.data):
            raise EOFError
        return np.frombuffer(self.data, dtype, int(count), offset)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> tuple[int, list[Any], list[int], list[GGUFValueType]]:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        data = self.data.data
        item_type, count = _ARRAY_START.unpack_from(data, orig_offs)
        start = stop = orig_offs + _ARRAY_START.size
        items: NDArray[Any] | Strings | None = None
        if item_type in self.gguf_scalar_to_np:
            items = self._get(start, self.gguf_scalar_to_np[item_type], count).copy()
            stop += items.nbytes
        elif item_type == GGUFValueType.STRING:
            for _ in range(count):
                stop += _LENGTH.size + _LENGTH.unpack_from(data, stop)[0]
            items = Strings(self._file, start, stop, count)
        else:
            raise ValueError(f"it has an array of the type {GGUFValueType(item_type).name}")
        return stop - orig_offs, [items], [0], [GGUFValueType.ARRAY]

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        """The package would stop at an unknown type or at a cut, without naming the tensor."""
        for field in fields:
            *_, dimensions, type_id, offset = field.parts
            shape = tuple(reversed(dimensions.tolist()))
            if not field.name.isprintable():
                raise ValueError(f"a tensor is named {field.name[:80]!r}")
            if not 0 < len(shape) <= _MAX_DIMENSIONS or 0 in shape:
                raise ValueError(f"the tensor {field.name} has no possible shape")
            start = int(start_offs) + int(offset[0])
            self._stored.append(StoredTensor(field.name, self._file, start, shape, int(type_id[0])))


def _value_of(field: gguf.ReaderField) -> Any:
    if field.types == [GGUFValueType.ARRAY]:
        return field.parts[-1]
    if field.types == [GGUFValueType.FLOAT32]:
        return float(str(field.parts[-1][0]))  # This gives the 0.95 that was meant, and not 0.949999988.
    return field.contents()
