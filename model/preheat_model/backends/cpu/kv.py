"""The layout of a layer's KV, and the writing of a token's heads into it.

Both halves of a page are panels for `tiles`. Keys are [dim, 16 tokens]; values are [dim / 16, 16 tokens, 16].
Their elements are float16, or the codes of `kv_int8` followed by the scales. Sizes count 16-bit words for both.
"""

import math

from llvmlite import ir
from numba import float32, types

from preheat_model.backends.cpu.compiling import inline, kernel
from preheat_model.backends.cpu.program import Instruction, Model
from preheat_model.backends.cpu.vectors import (
    FLOATS,
    I8,
    LANES,
    ROUNDER,
    WORDS,
    Pointer,
    Value,
    byte_pointer,
    emit_fma,
    emit_pick,
    floats,
    halves,
    lane_max,
    lane_sum,
    load,
    maximum,
    moved,
    primitive,
    signed_bytes,
    splat,
    store,
    to_float16,
    vector,
)
from preheat_model.backends.kv_int8 import LARGEST_CODE, LEAST_DIVISOR
from preheat_model.batch import PAGE_SIZE
from preheat_model.spec import KV_SCALE_BYTES

# These are bit patterns of float16.
_MAGNITUDE = 0x7FFF
_INFINITY = 0x7C00
_NAN = 0x7E00


@inline
def page_words(op: Instruction) -> int:
    """Of one head's keys in a page, or its values."""
    if op.has_int8_kv:
        return int(PAGE_SIZE * (op.head_dim + KV_SCALE_BYTES) // 2)
    return int(PAGE_SIZE * op.head_dim)


@inline
def kv_planes(op: Instruction, model: Model, head: int) -> tuple[Pointer, Pointer]:
    """Where one KV head's pages of keys and of values begin."""
    plane = model.num_pages * page_words(op)
    return halves(op.kv) + head * plane, halves(op.kv) + (op.num_kv_heads + head) * plane


@inline
def scales_of(page: Pointer, dim: int) -> Pointer:
    return floats(signed_bytes(page) + PAGE_SIZE * dim)


@primitive(vector(vector))
def _hadamard_of_lanes(builder: ir.IRBuilder, values: Value) -> Value:
    """Not normalised."""
    for distance in (1, 2, 4, 8):
        signs = FLOATS([-1.0 if lane & distance else 1.0 for lane in range(LANES)])
        partners = emit_pick(builder, (lane ^ distance for lane in range(LANES)), values)
        values = emit_fma(builder, values, signs, partners)
    return values


@kernel
def hadamard(head: Pointer, dim: int) -> None:
    """As `kv_int8.hadamard`, in place."""
    size = dim & -dim
    factor = splat(1 / math.sqrt(size))
    for k in range(0, dim, LANES):
        store(head + k, _hadamard_of_lanes(load(head + k)) * factor)
    distance = LANES
    while distance < size:
        for k in range(0, dim, LANES):
            if not k & distance:
                first = load(head + k)
                second = load(head + (k + distance))
                store(head + k, first + second)
                store(head + (k + distance), first - second)
        distance *= 2


@primitive(types.void(byte_pointer, types.int64, vector))
def _store_codes(builder: ir.IRBuilder, at: Value, stride: Value, values: Value) -> None:
    """Rounds the values, which must fit a byte."""
    rounded = builder.fadd(values, FLOATS([ROUNDER] * LANES))
    codes = builder.trunc(builder.bitcast(rounded, WORDS), ir.VectorType(I8, LANES))
    for lane in range(LANES):
        builder.store(builder.extract_element(codes, I8(lane)), moved(builder, at, (lane, stride)))


@kernel
def _store_int8(head: Pointer, dim: int, page: Pointer, offset: int, token_stride: int, lane_stride: int) -> None:
    hadamard(head, dim)
    peaks = splat(0)
    faults = splat(0)  # The maximum passes over a NaN, which this sum keeps.
    for k in range(0, dim, LANES):
        values = load(head + k)
        peaks = maximum(peaks, maximum(values, splat(0) - values))
        faults = faults + values * splat(0)
    scale = lane_max(peaks) / float32(LARGEST_CODE) + lane_sum(faults)
    scales_of(page, dim)[offset] = scale
    divisor = splat(max(scale, float32(LEAST_DIVISOR)))
    codes = signed_bytes(page) + offset * token_stride
    for k in range(0, dim, LANES):
        _store_codes(codes + k * PAGE_SIZE, lane_stride, load(head + k) / divisor)


@inline
def _narrow(value: float) -> int:
    """An overflow becomes NaN, which reaches the logits. An infinite key could merely get a weight of zero."""
    bits = to_float16(value)
    return int(_NAN if bits & _MAGNITUDE == _INFINITY else bits)


@inline
def store_token(op: Instruction, model: Model, head: int, slot: int, key: Pointer, value: Pointer) -> None:
    """It may overwrite the key and the value."""
    dim = op.head_dim
    page, offset = divmod(slot, PAGE_SIZE)
    keys, values = kv_planes(op, model, head)
    keys = keys + page * page_words(op)
    values = values + page * page_words(op)
    if op.has_int8_kv:
        _store_int8(key, dim, keys, offset, 1, PAGE_SIZE)
        _store_int8(value, dim, values, offset, LANES, 1)
        return
    keys = keys + offset
    values = values + offset * LANES
    for k in range(dim):
        keys[k * PAGE_SIZE] = _narrow(key[k])
    for k in range(0, dim, LANES):
        for lane in range(LANES):
            values[k * PAGE_SIZE + lane] = to_float16(value[k + lane])
