"""Packs bfloat16 weights into 12 bits each, and loses none. Decoding is bound by memory, so it runs a third faster.

A bfloat16 spends 8 bits on its exponent, but the weights of one output span few binades. Each output's
weights are divided by the power of two that brings the largest into [1, 2). From there down to 2**-15 the
exponent's top four bits are always 0111, and need no storing. The rare smaller weight, about one in ten
thousand, is stored too large and gets a correction: an entry in a list that the kernels add to the sums.

A panel holds 16 outputs, and its line k holds their weights for input k. A group of four lines is 64 low
bytes, and 16 words with the four bits that remain of each high byte: in place for the first two lines,
and rotated by four for the other two. A panel's footer is its 16 scales, then the addresses where its
corrections start and stop.

Memory delivers four streams faster than one. So the first panels of all strips lie on one side and the second
panels on another, and a side is a plane of all its low bytes, then one of all its high bits.
"""

from collections.abc import Callable

import numpy as np
import torch
from llvmlite import ir
from numba import float32, types
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from preheat_model.backends.cpu.arena import Arena
from preheat_model.backends.cpu.compiling import entry_point, inline
from preheat_model.backends.cpu.vectors import (
    I8,
    I32,
    I64,
    LANES,
    SHORTS,
    Pointer,
    Value,
    bfloat16_widener,
    call,
    emit_load,
    emit_mask,
    emit_store,
    float_pointer,
    floats,
    from_bfloat16,
    half_pointer,
    halves,
    int32s,
    int64s,
    moved,
    octets,
    primitive,
)

STRIP = 2 * LANES  # The kernels compute this many outputs together.
LINES_PER_GROUP = 4
# These count the 16-bit words of a line.
LOW_WORDS = LANES // 2
HIGH_WORDS = LANES // 4
_FOOTER_WORDS = 4 * LANES
# These are 1, 2**-15 and the exponent's mask, as bfloat16.
_ONE = 0x3F80
_SMALLEST = 0x3800
_EXPONENT = 0x7F80


def padded(size: int) -> int:
    return size + -size % STRIP


def pad_vector(vector: Tensor) -> Tensor:
    return functional.pad(vector.float(), (0, -len(vector) % STRIP))


def interleave(gate_up: Tensor) -> Tensor:
    """Reorder the rows so that a panel of the gate alternates with the same panel of the up projection."""
    both = gate_up.view(2, len(gate_up) // 2, -1)
    if excess := -both.shape[1] % STRIP:
        both = functional.pad(both, (0, 0, 0, excess))
    return both.view(2, -1, LANES, both.shape[2]).transpose(0, 1).reshape(-1, *gate_up.shape[1:])


class Packer:
    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self._corrections: list[NDArray[np.int64]] = []  # The panels point into these.

    def pack(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """[outputs, inputs] to sides [2, words] and footers [panels, words], with both sizes padded to whole strips."""
        outputs, depth = map(padded, weight.shape)
        sides = self._arena.take([2, outputs // STRIP * depth * (LOW_WORDS + HIGH_WORDS)], torch.uint16)
        footers = self._arena.take([outputs // LANES, _FOOTER_WORDS], torch.uint16)
        bits = weight.to(torch.bfloat16).contiguous().view(torch.uint16).numpy()
        self._corrections.append(_pack(bits, depth, sides.data_ptr(), sides.stride(0), footers.data_ptr()))
        return sides, footers


@inline
def planes_of(sides: int, side_words: int, panel: int, depth: int) -> tuple[Pointer, Pointer]:
    """Where a panel's low bytes and high bits begin."""
    side = halves(sides) + panel % 2 * side_words
    line = panel // 2 * depth
    return side + line * LOW_WORDS, side + (side_words // (LOW_WORDS + HIGH_WORDS) * LOW_WORDS + line * HIGH_WORDS)


@inline
def scales_of(footers: int, panel: int) -> Pointer:
    return floats(halves(footers) + panel * _FOOTER_WORDS)


@inline
def corrections_of(footers: int, panel: int) -> range:
    bounds = int64s(scales_of(footers, panel) + LANES)
    return range(bounds[0], bounds[1], 8)


@inline
def read_correction(address: int) -> tuple[int, int, float]:
    """(input, lane, what to add to that weight before it is scaled)"""
    k, lane = divmod(int32s(address)[0], LANES)
    return k, lane, floats(address)[1]


@entry_point
def _pack(weights: NDArray[np.uint16], depth: int, sides: int, side_words: int, footers: int) -> NDArray[np.int64]:
    """Fill the zeroed panels, and return their corrections. Padding gets a scale or an input of zero."""
    tops = np.zeros(len(weights), np.uint16)
    num_small = 0
    for output, row in enumerate(weights):
        highest = np.uint16(0)
        for k in range(len(row)):
            highest = max(highest, np.uint16(row[k] & _EXPONENT))
        floor = _exact_floor(np.int64(highest))
        for k in range(len(row)):
            num_small += np.uint16(row[k] & _EXPONENT) < floor
        tops[output] = highest

    corrections = np.empty(num_small, np.int64)
    cursor = np.int64(corrections.ctypes.data)
    for output, row in enumerate(weights):
        panel, lane = divmod(output, LANES)
        (lows, highs) = planes_of(sides, side_words, panel, depth)
        scales = scales_of(footers, panel)
        top = np.int64(tops[output])
        bounds = int64s(scales + LANES)
        floor = _exact_floor(top)
        scale = from_bfloat16(top)
        scales[lane] = scale if top < _EXPONENT else np.nan
        if lane == 0:
            bounds[0] = cursor
        word = lane % 8 * 2 + lane // 8
        for k in range(len(row)):
            code = np.int64(row[k]) - top + _ONE
            if row[k] & _EXPONENT < floor:
                code = np.int64(_SMALLEST)
                int32s(cursor)[0] = k * LANES + lane
                floats(cursor)[1] = from_bfloat16(row[k]) / scale - float32(2.0**-15)
                cursor += 8
            place = _byte_place(word, k & 1)
            pair = k >> 1 & 1
            octets(lows)[(k >> 1) * 32 + place] = code
            high = (code >> 8 & 0x87) << 8 * (place & 1)
            highs[(k >> 2) * LANES + (place >> 1)] |= high >> 4 | high << 12 if pair else high
        bounds[1] = cursor
    return corrections


@inline
def _byte_place(word: int, line: int) -> int:
    return (word & 7) + (word >> 3) * 16 + line * 8


@inline
def _exact_floor(top: int) -> np.uint16:
    """The lowest exponent that 12 bits hold in a row whose highest is `top`. A row of zeros needs no corrections."""
    return np.uint16(max(top - (_ONE - _SMALLEST), 0x80) if 0 < top < _EXPONENT else 0)


def unpacker(builder: ir.IRBuilder) -> Callable[[Value, Value, int], list[Value]]:
    """A function that emits a group's first or second pair of lines, as the bits of bfloat16 numbers."""
    stored, implied = (builder.bitcast(emit_mask(builder, bits), SHORTS) for bits in (0x87878787, 0x38383838))
    # The orders in which single instructions zip bytes, on x86 and on Arm.
    places = [[_byte_place.py_func(word, line) for word in range(LANES)] for line in range(2)]
    zips = [ir.VectorType(I32, 32)([index for place in line for index in (place, place + 32)]) for line in places]

    def unpack(lows: Value, highs: Value, pair: int) -> list[Value]:
        low = emit_load(builder, moved(builder, lows, (pair, LANES)), SHORTS)
        high = emit_load(builder, highs, SHORTS)
        if pair:
            high = call(builder, "llvm.fshl.v16i16", SHORTS, high, high, SHORTS([4] * LANES))
        high = builder.or_(builder.and_(high, stored), implied)
        low, high = (builder.bitcast(half, ir.VectorType(I8, 32)) for half in (low, high))
        return [builder.bitcast(builder.shuffle_vector(low, high, order), SHORTS) for order in zips]

    return unpack


@primitive(types.void(half_pointer, half_pointer, float_pointer))
def unpack_group(builder: ir.IRBuilder, lows: Value, highs: Value, target: Value) -> None:
    """Writes [4 lines, 16] floats, neither corrected nor scaled."""
    unpack = unpacker(builder)
    widen = bfloat16_widener(builder)
    for line, bits in enumerate(unpack(lows, highs, 0) + unpack(lows, highs, 1)):
        emit_store(builder, builder.gep(target, [I64(line * LANES)]), widen(bits))
