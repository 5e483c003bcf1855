"""What the readers share: the tensors of one matrix, and the steps that several formats need."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from preheat_model.errors import LoadError
from preheat_model.packing import Packing
from preheat_model.quantized import Coding, Factors, Quantized
from preheat_model.weights.files import TensorFiles

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)
_ROWS_AT_ONCE = 64  # What is made on the way then stays in the processor's cache.


@dataclass(frozen=True)
class Module:
    """The tensors of one matrix."""

    files: TensorFiles
    packing: Packing
    name: str
    inputs: int
    expert: int | None = None
    """Its index, where the tensors hold all experts."""
    is_transposed: bool = False

    def name_of(self, part: str) -> str:
        return part_name(self.name, part)

    def has(self, part: str) -> bool:
        return self.name_of(part) in self.files

    def load(self, part: str, *dtypes: torch.dtype, shape: Sequence[int | None] | None = None) -> Tensor:
        """In `shape`, None stands for any size."""
        tensor = self.files.load(self.name_of(part), self.expert)
        if self.is_transposed and tensor.dim() == 2:
            tensor = tensor.t()
        if dtypes and tensor.dtype not in dtypes:
            raise self.error(part, f"has the type {type_name(tensor)}, which its format does not use")
        if shape is not None:
            sizes = zip(shape, tensor.shape, strict=False)
            if len(shape) != tensor.dim() or any(wanted not in (None, found) for wanted, found in sizes):
                raise self.misshapen(part, tensor)
        return tensor

    def load_scales(self, part: str, *dtypes: torch.dtype, shape: Sequence[int | None] | None = None) -> Tensor:
        """Safetensors has no checksums, but a stretch of rubbish nearly always holds a scale that is not finite."""
        scales = self.load(part, *dtypes, shape=shape)
        if scales.dtype in EXPONENTS:
            scales = scales.view(torch.float8_e8m0fnu).bfloat16()
        if not scales.float().isfinite().all():
            raise self.error(part, "is damaged: it has a scale that is not a number. Download it again")
        return scales.contiguous()

    def group_size(self, part: str, scales: Tensor) -> int:
        """From the count of scales in a row, and the sizes that the config allows."""
        fitting = [
            size for size in (self.inputs, *self.packing.group_sizes) if -(-self.inputs // size) == scales.shape[1]
        ]
        if not fitting:
            raise self.misshapen(part, scales)
        return min(fitting, key=lambda size: -self.inputs % size)

    def bits(self, part: str, words: Tensor, words_per_output: int) -> int:
        """From the count of 32-bit words, and the widths that the config allows."""
        for bits in self.packing.names:
            if -(-self.inputs * bits // 32) == words_per_output:
                return bits
        raise self.misshapen(part, words)

    def misshapen(self, part: str, tensor: Tensor) -> LoadError:
        return self.error(
            part, f"has the shape {tuple(tensor.shape)}, which does not fit config.json or its neighbours"
        )

    def error(self, part: str, problem: str) -> LoadError:
        name = self.name_of(part)
        return LoadError(f"{self.files.file_of[name]}: {name} {problem}.")


class Reader(NamedTuple):
    code_parts: tuple[str, ...]
    """The parts that may hold the codes."""
    other_parts: tuple[str, ...]
    read: Callable[[Module], Quantized]


def part_name(name: str, part: str) -> str:
    """The part `scales` of `a.weight` is `a.scales`, and that of a bare `a` is `a_scales`."""
    if name.endswith(".weight"):
        return name.removesuffix("weight") + part
    return name if part == "weight" else f"{name}_{part}"


def type_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def split_bits(packed: Tensor, bits: int) -> Tensor:
    """Each row is one run of bits, the lowest first. The result has a byte for each field of so many bits."""
    pieces = (_split_bytes(rows.contiguous().view(torch.uint8), bits) for rows in packed.split(_ROWS_AT_ONCE))
    first = next(pieces)
    fields = empty_codes(len(packed), first.shape[1])
    for piece, into in zip(chain([first], pieces), fields.split(_ROWS_AT_ONCE), strict=True):
        into.copy_(piece)
    return fields


def empty_codes(*shape: int) -> Tensor:
    """NumPy asks for huge pages, which spares most of the page faults."""
    return torch.from_numpy(np.empty(shape, np.uint8))


def _split_bytes(data: Tensor, bits: int) -> Tensor:
    if bits == 8:
        return data
    if bits == 4:  # This is the usual case, and several times quicker than the general way.
        pairs = data.to(torch.int16)
        return pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).view(torch.uint8)
    mask = (1 << bits) - 1
    # Eight fields fill as many bytes as each has bits, and a field may lie across two of them.
    runs = functional.pad(data, (0, -data.shape[1] % bits)).unflatten(1, (-1, bits))
    fields = []
    for index in range(8):
        byte, shift = divmod(index * bits, 8)
        field = runs[..., byte] >> shift
        if shift + bits > 8:
            field |= runs[..., byte + 1] << 8 - shift
        fields.append(field & mask)
    return torch.stack(fields, dim=2).flatten(1)


def with_zeros(codes: Tensor, bits: int, group_size: int, scales: Tensor, zeros: Tensor | None) -> Quantized:
    """scale * (code - zero). Without `zeros`, the zero is the middle code."""
    codes = codes.contiguous()
    if zeros is None:
        return Quantized(Coding(bits, zero=1 << bits - 1), codes, group_size, Factors(scales))
    return Quantized(Coding(bits), codes, group_size, Factors(scales), Factors(-scales, zeros.contiguous()))


def in_order_of_groups(weight: Quantized, module: Module, part: str) -> Quantized:
    """With activation ordering, `part` gives each input's group. The inputs of a group are made neighbours."""
    if not module.has(part):
        return weight
    groups = module.load(part, torch.int32, torch.int64, shape=[module.inputs])
    usual = torch.arange(module.inputs) // weight.group_size
    if (groups == usual).all() or (groups == -1).all():  # An order that was never set is all -1.
        return weight
    found, order = groups.sort(stable=True)
    if (found != usual).any():
        raise module.error(part, f"is damaged: it does not put the inputs in groups of {weight.group_size}")
    return replace(weight, codes=weight.codes.gather(1, order.expand(weight.shape)), input_order=order)
