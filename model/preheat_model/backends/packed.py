"""Quantized weights at about their size in the file, as the CUDA and plain torch back ends hold them.

Codes lie in order in 32-bit words, the first in the lowest bits. They take 4 bits each, or 8. Codes of 5 or 6 bits
keep their low 4 there, and the rest in a second plane, which has a byte or two for each word.
"""

import math
from dataclasses import replace
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from preheat_model.quantized import Coding, Factors, Joined, Quantized

ROW_ALIGNMENT = 32
"""In codes, so that each row starts at a multiple of 16 bytes."""

_CODES_AT_ONCE = 1 << 26  # bounds the copies in 32 bits


class Planes(NamedTuple):
    """Each has a row for each output, but for the last, which has one for each expert."""

    words: Tensor
    high_bits: Tensor | None = None
    scales: Tensor | None = None
    fine_scales: Tensor | None = None
    offsets: Tensor | None = None
    fine_offsets: Tensor | None = None
    input_order: Tensor | None = None


class Packed(NamedTuple):
    planes: Planes
    coding: Coding
    group_size: int
    num_inputs: int

    @classmethod
    def of(cls, weight: Quantized, device: torch.device) -> Self:
        num_inputs = weight.shape[1]
        blocks = [
            _pack_codes(codes.to(device), weight.coding.bits)
            for codes in weight.codes.split(1 + _CODES_AT_ONCE // num_inputs)
        ]
        words = torch.cat([words for words, _ in blocks])
        high_bits = [bits for _, bits in blocks if bits is not None]
        order = None if weight.input_order is None else weight.input_order[None].int()
        others = (*weight.scales, *(weight.offsets or (None, None)), order)
        # They are copied, since a view would keep a whole file mapped.
        copies = (None if each is None else each.to(device, copy=True).contiguous() for each in others)
        planes = Planes(words, torch.cat(high_bits) if high_bits else None, *copies)
        return cls(planes, weight.coding, weight.group_size, num_inputs)

    def unpack(self, rows: Tensor | slice) -> Quantized:
        planes = self.planes
        codes = _split_fields(planes.words[rows].view(torch.uint8), low_bits(self.coding.bits))
        if planes.high_bits is not None:
            codes |= _split_fields(planes.high_bits[rows].view(torch.uint8), self.coding.bits - 4) << 4
        assert planes.scales is not None
        scales = Factors(planes.scales, planes.fine_scales).of_rows(rows)
        offsets = None if planes.offsets is None else Factors(planes.offsets, planes.fine_offsets).of_rows(rows)
        order = None if planes.input_order is None else planes.input_order[0].long()
        return Quantized(self.coding, codes[:, : self.num_inputs], self.group_size, scales, offsets, order)


def low_bits(bits: int) -> int:
    """How many of a code's bits lie in the words."""
    return 4 if bits <= 6 else 8


def _pack_codes(codes: Tensor, bits: int) -> tuple[Tensor, Tensor | None]:
    codes = functional.pad(codes, (0, -codes.shape[1] % ROW_ALIGNMENT))
    if low_bits(bits) == 8:
        return codes.contiguous().view(torch.int32), None
    words = _join_fields(codes & 15, 4).view(torch.int32)
    if bits <= 4:
        return words, None
    return words, _join_fields(codes >> 4, bits - 4).view(torch.int8 if bits == 5 else torch.int16)


def _join_fields(fields: Tensor, bits: int) -> Tensor:
    """Neighbouring fields of so many bits come to share a byte."""
    per_byte = 8 // bits
    joined = fields[:, ::per_byte].clone(memory_format=torch.contiguous_format)
    for index in range(1, per_byte):
        joined |= fields[:, index::per_byte] << index * bits
    return joined


def _split_fields(joined: Tensor, bits: int) -> Tensor:
    if bits == 8:
        return joined
    return torch.stack([joined >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], dim=2).flatten(1)


def in_one_format(weight: Joined) -> Quantized | Tensor:
    """The same weights in a format that holds every part exactly, so that one kernel reads them all.

    Only floats hold a mix with floats, or parts whose inputs are in different orders.
    """
    parts = [part for part in weight.parts if isinstance(part, Quantized)]
    orders = {None if part.input_order is None else tuple(part.input_order.tolist()) for part in parts}
    if len(parts) < len(weight.parts) or len(orders) > 1 or len({part.coding.is_float8 for part in parts}) > 1:
        return weight.expand()
    coding = _common_coding([part.coding for part in parts])
    if coding.bits > 8:
        return weight.expand()
    group_size = math.gcd(*(part.group_size for part in parts))
    offsets = None
    if any(part.offsets for part in parts):
        offsets = _common_factors(parts, [part.offsets or _no_offsets(part) for part in parts], group_size)
    return replace(
        parts[0],
        coding=coding,
        codes=torch.cat([_recode(part, coding) for part in parts]),
        group_size=group_size,
        scales=_common_factors(parts, [part.scales for part in parts], group_size),
        offsets=offsets,
    )


def _common_coding(codings: list[Coding]) -> Coding:
    if len(set(codings)) == 1:
        return codings[0]
    values = [value for each in codings for value in each.table or (-each.zero, 2**each.bits - 1 - each.zero)]
    return Coding((max(values) - min(values)).bit_length(), zero=-min(values))


def _recode(part: Quantized, coding: Coding) -> Tensor:
    if part.coding == coding:
        return part.codes
    if part.coding.table:
        return (part.coding.values(part.codes) + coding.zero).to(torch.uint8)
    return part.codes + (coding.zero - part.coding.zero)


def _no_offsets(part: Quantized) -> Factors:
    coarse, fine = part.scales
    return Factors(torch.zeros_like(coarse), None if fine is None else torch.zeros_like(fine, dtype=torch.uint8))


def _common_factors(parts: list[Quantized], factors: list[Factors], group_size: int) -> Factors:
    """They keep their two levels where those agree, as in all K-quants. Otherwise each group gets a float32."""
    num_groups = -(-parts[0].shape[1] // group_size)

    def regrouped(values: Tensor, part: Quantized) -> Tensor:
        return values.repeat_interleave(part.group_size // group_size, dim=1)[:, :num_groups]

    fines = [each.fine for each in factors if each.fine is not None and not each.fine.is_floating_point()]
    levels = {(each.coarse.dtype, each.coarse.shape[1]) for each in factors}
    if len(fines) == len(parts) and len(levels) == 1 and all(fine.max() < 128 for fine in fines):
        fine = [regrouped(each.to(torch.int8), part) for each, part in zip(fines, parts, strict=True)]
        return Factors(torch.cat([each.coarse for each in factors]), torch.cat(fine))
    return Factors(torch.cat([regrouped(each.per_group(), part) for each, part in zip(factors, parts, strict=True)]))
