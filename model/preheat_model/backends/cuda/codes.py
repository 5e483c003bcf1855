"""Turns packed codes into floats.

A GPU converts integers to floats barely as fast as it reads them. So a code is never converted. Its bits, masked where
they lie in their word, are already a float: a subnormal one, which is the code times a tiny power of two. That power
is made good once for each input, and a weight then costs one mask and one multiply-add.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from preheat_model.backends.operands import Matrix
from preheat_model.backends.packed import Packed, Planes, low_bits
from preheat_model.quantized import FP4

_LIFT = tl.constexpr(100)  # The inputs take 2**100 of the tiny power, and the scales take the rest.
_TABLE_BIAS = 128


class Format(NamedTuple):
    """What a kernel is compiled for, beside the types of the planes."""

    per_word: int
    high_bits: int
    exponent_bits: int
    """Of codes that are small floats."""
    table: tuple[int, ...] | None
    """Four words, which hold each code's value plus the zero."""
    zero: int
    unit: float
    """What makes good the rest of the tiny power."""
    run: int
    """So many neighbouring weights have one scale, and are in one thread."""
    group_size: int
    scale_span: int
    offset_span: int
    """The inputs that share a coarse scale, and a coarse offset."""
    has_float8_scales: bool


def operands_of(matrix: Matrix) -> tuple[Planes, Format | None]:
    """Plain floats have no format."""
    if not isinstance(matrix.weight, Packed):
        return Planes(matrix.weight), None
    planes, coding, group_size, depth = matrix.weight
    per_word = 32 // low_bits(coding.bits)
    exponent_bits = 0
    table = None
    zero = coding.zero
    tiny_power = 149
    if coding.is_float8:
        exponent_bits = 4
        tiny_power = 120
    elif coding.table == FP4.table:
        exponent_bits = 2
        tiny_power = 127
    elif coding.table:
        table = tuple(memoryview(bytes(value + _TABLE_BIAS for value in coding.table)).cast("i"))
        zero = _TABLE_BIAS
    has_float8_scales = planes.fine_scales is not None and planes.fine_scales.is_floating_point()
    if planes.fine_scales is not None and has_float8_scales:  # Triton has no such type before Ada
        planes = planes._replace(fine_scales=planes.fine_scales.view(torch.uint8))

    def span(coarse: Tensor | None, fine: Tensor | None) -> int:
        return group_size if coarse is None or fine is None else group_size * fine.shape[1] // coarse.shape[1]

    return planes, Format(
        per_word=per_word,
        high_bits=0 if planes.high_bits is None else coding.bits - 4,
        exponent_bits=exponent_bits,
        table=table,
        zero=zero,
        unit=2.0 ** (tiny_power - _LIFT.value),
        run=4 * per_word if group_size >= depth else math.gcd(group_size, 4 * per_word),
        group_size=group_size,
        scale_span=span(planes.scales, planes.fine_scales),
        offset_span=span(planes.offsets, planes.fine_offsets),
        has_float8_scales=has_float8_scales,
    )


@triton.jit
def small_float(top_bits: tl.tensor, bits: tl.constexpr, exponent_bits: tl.constexpr) -> tl.tensor:
    """The sign stays, and the exponent moves to the low end of a float32's."""
    kept: tl.constexpr = (2 ** (bits - 1) - 1) * 2 ** (24 + exponent_bits - bits) - 2**31
    return (top_bits >> (8 - exponent_bits) & kept).to(tl.float32, bitcast=True)


@triton.jit
def _tiny_code(words: tl.tensor, highs: tl.tensor, form: tl.constexpr, index: tl.constexpr) -> tl.tensor:
    """That code of each word, times a tiny power of two."""
    bits: tl.constexpr = 32 // form.per_word
    if form.exponent_bits:
        codes = small_float(words << (32 - bits - bits * index), bits, form.exponent_bits)
    elif form.table is not None:
        codes = words >> 4 * index
        is_odd = (codes & 4) != 0
        low_entries = tl.where(is_odd, form.table[1], form.table[0])
        entries = tl.where((codes & 8) != 0, tl.where(is_odd, form.table[3], form.table[2]), low_entries)
        codes = entries >> (codes & 3) * 8 & 255
    elif bits == 8:
        codes = words.to(tl.uint32) >> 8 * index & 255
    else:  # only a word's low half fits into a subnormal float
        place: tl.constexpr = 4 * (index % 4)
        codes = words.to(tl.uint32) >> 16 * (index // 4) & 15 * 2**place
        if form.high_bits:
            half = highs.to(tl.uint32) >> 4 * form.high_bits * (index // 4)
            moved = half << (place + 4 - form.high_bits * (index % 4))
            codes |= moved & (2**form.high_bits - 1) * 16 * 2**place
    return codes.to(tl.float32, bitcast=True)


@triton.jit
def _every_fourth(words: tl.tensor, highs: tl.tensor, form: tl.constexpr, index: tl.constexpr) -> tl.tensor:
    codes = _tiny_code(words, highs, form, index)
    if form.per_word == 8:
        codes = tl.join(codes, _tiny_code(words, highs, form, index + 4))
    return codes


@triton.jit
def tiny_codes(words: tl.tensor, highs: tl.tensor, form: tl.constexpr) -> tl.tensor:
    """[rows, columns]. A join keeps a word's codes in its thread."""
    even = tl.join(_every_fourth(words, highs, form, 0), _every_fourth(words, highs, form, 2))
    odd = tl.join(_every_fourth(words, highs, form, 1), _every_fourth(words, highs, form, 3))
    return tl.reshape(tl.join(even, odd), words.shape[0], words.shape[1] * form.per_word)


@triton.jit
def lifts(form: tl.constexpr, block_depth: tl.constexpr) -> tl.tensor:
    """[1, columns] of powers of two, which also undo each code's place in its word."""
    exponent = tl.full([1, block_depth], 127 + _LIFT, tl.int32)
    if form.per_word == 8 and form.table is None and not form.exponent_bits:
        exponent -= tl.arange(0, block_depth)[None, :] % 4 * 4
    return (exponent << 23).to(tl.float32, bitcast=True)
