"""Unpacks the blocks of each GGUF type into codes and scales, without rounding any number.

The layouts are those of `gguf.quants`, which the tests compare with.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from gguf import quants
from numpy.typing import NDArray
from torch import Tensor

from preheat_model.quantized import FP4, Coding, Factors, Quantized

_FLOATS = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}
_IQ4 = Coding(4, table=quants.IQ4_NL.kvalues)
_EACH_BYTE = 0x0101010101010101
_WEIGHTS_AT_ONCE = 1 << 20  # What is made on the way then stays in the processor's cache.


class Blocks(NamedTuple):
    """Every tensor here is [blocks, something]."""

    coding: Coding
    group_size: int
    scales: Factors
    offsets: Factors | None = None


def unpack(rows: NDArray[np.uint8], stored_type: Type) -> Tensor | Quantized:
    """`rows` is [outputs, bytes of a row]."""
    data = torch.from_numpy(np.ascontiguousarray(rows))
    if stored_type in _FLOATS:
        return data.view(_FLOATS[stored_type])
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[stored_type]
    blocks = data.view(-1, block_bytes)
    # NumPy asks for huge pages, which spares most of the page faults.
    codes = torch.from_numpy(np.empty((len(blocks), block_size), np.uint8))
    step = _WEIGHTS_AT_ONCE // block_size
    pieces = list(map(_UNPACKERS[stored_type], blocks.split(step), codes.split(step)))

    def by_row(factors: list[Factors]) -> Factors:
        coarse = torch.cat([each.coarse for each in factors]).view(len(rows), -1)
        fine = [each.fine for each in factors if each.fine is not None]
        return Factors(coarse, torch.cat(fine).view(len(rows), -1) if fine else None)

    scales = by_row([piece.scales for piece in pieces])
    if stored_type == Type.NVFP4:  # Its upper level is one number for the whole matrix.
        scales = scales._replace(coarse=scales.coarse[:, :1].clone())
    offsets = [piece.offsets for piece in pieces if piece.offsets]
    coding, group_size, *_ = pieces[0]
    return Quantized(coding, codes.view(len(rows), -1), group_size, scales, by_row(offsets) if offsets else None)


def _field(blocks: Tensor, start: int, stop: int, dtype: torch.dtype = torch.uint8) -> Tensor:
    """A copy of these bytes of each block. All are copied as one item, which is much quicker than byte by byte."""
    size = stop - start
    items = blocks.numpy()[:, start:stop].view(f"u{size}" if size in (2, 4, 8) else f"V{size}").copy()
    return torch.from_numpy(items.view(np.uint8)).view(dtype)


def _half(blocks: Tensor, start: int) -> Tensor:
    return _field(blocks, start, start + 2, torch.float16)


def _spread(packed: Tensor, bits: int, run: int, into: Tensor | None = None) -> Tensor:
    """Each `run` bytes hold that many numbers in their lowest `bits`, as many in the next `bits`, and so on."""
    count = 8 // bits
    if into is None:
        into = torch.empty(len(packed), packed.shape[1] * count, dtype=torch.uint8)
    is_wide = run % 8 == 0
    source: NDArray[Any] = packed.numpy().view(np.uint64 if is_wide else np.uint8)
    mask = ((1 << bits) - 1) * (_EACH_BYTE if is_wide else 1)
    runs = into.numpy().view(f"V{run}").reshape(-1, count)
    for index in range(count):
        numbers = source >> index * bits if index else source
        runs[:, index] = (numbers & mask).view(f"V{run}").ravel()
    return into


def _add_high_bits(codes: Tensor, high: Tensor, shift: int) -> None:
    codes.numpy().view(np.uint64)[:] |= high.numpy().view(np.uint64) << shift


def _signed(numbers: Tensor, zero: int) -> Tensor:
    return numbers.view(torch.int8) - zero


def _plain(blocks: Tensor, codes: Tensor, *, coding: Coding, has_offset: bool = False) -> Blocks:
    """A scale, perhaps an offset, perhaps the fifth bits, and then 16 bytes of nibbles."""
    start = blocks.shape[1] - 16
    _spread(_field(blocks, start, start + 16), 4, 16, codes)
    if coding.bits == 5:
        high = np.unpackbits(_field(blocks, start - 4, start).numpy(), bitorder="little")
        _add_high_bits(codes, torch.from_numpy(high).view(-1, 32), 4)
    return Blocks(coding, 32, Factors(_half(blocks, 0)), Factors(_half(blocks, 2)) if has_offset else None)


def _q8_0(blocks: Tensor, codes: Tensor) -> Blocks:
    np.bitwise_xor(_field(blocks, 2, 34).numpy(), 128, out=codes.numpy())
    return Blocks(Coding(8, 128), 32, Factors(_half(blocks, 0)))


def _q2_k(blocks: Tensor, codes: Tensor) -> Blocks:
    _spread(_field(blocks, 16, 80), 2, 32, codes)
    fine = _field(blocks, 0, 16)
    return Blocks(Coding(2), 16, Factors(_half(blocks, 80), fine & 15), Factors(-_half(blocks, 82), fine >> 4))


def _q3_k(blocks: Tensor, codes: Tensor) -> Blocks:
    _spread(_field(blocks, 32, 96), 2, 32, codes)
    _add_high_bits(codes, _spread(_field(blocks, 0, 32), 1, 32), 2)
    fine = _spread(_field(blocks, 96, 104), 4, 8) | _spread(_field(blocks, 104, 108), 2, 4) << 4
    return Blocks(Coding(3, 4), 16, Factors(_half(blocks, 108), _signed(fine, 32)))


def _q4_k_or_q5_k(blocks: Tensor, codes: Tensor, *, bits: int) -> Blocks:
    start = blocks.shape[1] - 128
    _spread(_field(blocks, start, start + 128), 4, 32, codes)
    if bits == 5:
        _add_high_bits(codes, _spread(_field(blocks, 16, 48), 1, 32), 4)
    # Eight scales and eight minimums of 6 bits lie in three words. The last four of each are split between words.
    first, second, rest = _field(blocks, 4, 16).numpy().view(np.uint32).T

    def six_bits(whole: NDArray[np.uint32], low: NDArray[np.uint32]) -> Tensor:
        words = [whole & 0x3F3F3F3F, (low & 0x0F0F0F0F) | ((whole >> 2) & 0x30303030)]
        return torch.from_numpy(np.stack(words, axis=1).view(np.uint8))

    scales = Factors(_half(blocks, 0), six_bits(first, rest))
    return Blocks(Coding(bits), 32, scales, Factors(-_half(blocks, 2), six_bits(second, rest >> 4)))


def _q6_k(blocks: Tensor, codes: Tensor) -> Blocks:
    _spread(_field(blocks, 0, 128), 4, 64, codes)
    _add_high_bits(codes, _spread(_field(blocks, 128, 192), 2, 32), 4)
    return Blocks(Coding(6, 32), 16, Factors(_half(blocks, 208), _field(blocks, 192, 208, torch.int8)))


def _iq4_xs(blocks: Tensor, codes: Tensor) -> Blocks:
    _spread(_field(blocks, 8, 136), 4, 16, codes)
    fine = _spread(_field(blocks, 4, 8), 4, 1) | _spread(_field(blocks, 2, 4), 2, 1) << 4
    return Blocks(_IQ4, 32, Factors(_half(blocks, 0), _signed(fine, 32)))


def _mxfp4(blocks: Tensor, codes: Tensor) -> Blocks:
    _spread(_field(blocks, 1, 17), 4, 16, codes)
    scales = torch.from_numpy(quants.MXFP4.e8m0_to_fp32_half(_field(blocks, 0, 1).numpy()))
    return Blocks(FP4, 32, Factors(scales.bfloat16()))  # It holds every power of two that the type has.


def _nvfp4(blocks: Tensor, codes: Tensor) -> Blocks:
    _spread(_field(blocks, 4, 36), 4, 8, codes)
    stored = _field(blocks, 0, 4)
    fine = (stored & 0x7F).masked_fill(stored & 0x7F == 0x7F, 0)  # The type has no sign, and reads NaN as zero.
    return Blocks(FP4, 16, Factors(torch.full((len(blocks), 1), 0.5), fine.view(torch.float8_e4m3fn)))


# The types below keep indices into grids, or digits in base 3. Once expanded, a weight is its group's scale times one
# of at most 16 integers, so `gguf` expands a piece, and a division finds the codes.


def _by_division(blocks: Tensor, codes: Tensor, *, stored_type: Type) -> Blocks:
    coding, read_scales = _DIVIDED[stored_type]
    scales = read_scales(blocks)
    per_group = scales.per_group()
    weights = torch.from_numpy(gguf.dequantize(blocks.numpy(), stored_type)).view(*per_group.shape, -1)
    integers = (weights / per_group[..., None]).nan_to_num_(0, 0, 0).round_().to(torch.int8)
    all_codes = torch.arange(1 << coding.bits, dtype=torch.uint8)
    code_of = np.zeros(256, np.uint8)
    code_of[coding.values(all_codes).int().numpy()] = all_codes.numpy()
    np.take(code_of, integers.view(torch.uint8).view(codes.shape).numpy(), out=codes.numpy())
    return Blocks(coding, weights.shape[-1], scales)


def _either_sign(*magnitudes: float) -> Coding:
    table = [sign * int(each) for sign in (1, -1) for each in magnitudes]
    return Coding(4, table=(*table, *[0] * (16 - len(table))))


def _odd_multiples(coarse: Tensor, divisor: int, steps: Tensor) -> Factors:
    """A float16 may not hold the quotient."""
    return Factors(coarse if divisor == 1 else coarse.float() / divisor, (2 * steps + 1).to(torch.uint8))


def _last_nibbles(blocks: Tensor, *, num_bytes: int, divisor: int) -> Factors:
    stop = blocks.shape[1]
    return _odd_multiples(_half(blocks, 0), divisor, _spread(_field(blocks, stop - num_bytes, stop), 4, 1))


def _iq1_m_scales(blocks: Tensor) -> Factors:
    words = _field(blocks, 48, 56, torch.int16)
    nibbles = (words >> 12 & 15) << torch.tensor([0, 4, 8, 12])
    coarse = nibbles.sum(1, keepdim=True).to(torch.int16).view(torch.float16)
    return _odd_multiples(coarse, 8, (words[..., None] >> torch.tensor([0, 3, 6, 9]) & 7).flatten(1))


_IQ1 = _either_sign(1, 7, 9)
_IQ2 = _either_sign(*quants.IQ2_XXS.grid_map)
_DIVIDED: dict[Type, tuple[Coding, Callable[[Tensor], Factors]]] = {
    Type.IQ1_S: (_IQ1, lambda blocks: _odd_multiples(_half(blocks, 0), 8, blocks[:, 35::2] >> 4 & 7)),
    Type.IQ1_M: (_IQ1, _iq1_m_scales),
    Type.IQ2_XXS: (_IQ2, lambda blocks: _odd_multiples(_half(blocks, 0), 8, blocks[:, 9::8] >> 4)),
    Type.IQ2_XS: (_IQ2, partial(_last_nibbles, num_bytes=8, divisor=8)),
    Type.IQ2_S: (_IQ2, partial(_last_nibbles, num_bytes=8, divisor=8)),
    Type.IQ3_XXS: (
        _either_sign(*quants.IQ3_XXS.grid_map),
        lambda blocks: _odd_multiples(_half(blocks, 0), 4, blocks[:, 69::4] >> 4),
    ),
    Type.IQ3_S: (_either_sign(*quants.IQ3_S.grid_map), partial(_last_nibbles, num_bytes=4, divisor=1)),
    Type.TQ1_0: (Coding(2, 1), lambda blocks: Factors(_half(blocks, 52))),
    Type.TQ2_0: (Coding(2, 1), lambda blocks: Factors(_half(blocks, 64))),
}

# Each fills in the codes of some blocks, and returns the rest.
_UNPACKERS: dict[Type, Callable[[Tensor, Tensor], Blocks]] = {
    Type.Q4_0: partial(_plain, coding=Coding(4, 8)),
    Type.Q4_1: partial(_plain, coding=Coding(4), has_offset=True),
    Type.Q5_0: partial(_plain, coding=Coding(5, 16)),
    Type.Q5_1: partial(_plain, coding=Coding(5), has_offset=True),
    Type.IQ4_NL: partial(_plain, coding=_IQ4),
    Type.Q8_0: _q8_0,
    Type.Q2_K: _q2_k,
    Type.Q3_K: _q3_k,
    Type.Q4_K: partial(_q4_k_or_q5_k, bits=4),
    Type.Q5_K: partial(_q4_k_or_q5_k, bits=5),
    Type.Q6_K: _q6_k,
    Type.IQ4_XS: _iq4_xs,
    Type.MXFP4: _mxfp4,
    Type.NVFP4: _nvfp4,
    **{each: partial(_by_division, stored_type=each) for each in _DIVIDED},
}
