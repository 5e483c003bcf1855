"""The inputs of a quantized projection: bytes with a scale for each span, or floats for weights in FP8.

A row has a record for each chunk: the sum of each 32 inputs, the scale of each span, the sum of each 16 inputs, and
then the inputs. The sums are those of the rounded inputs, and the weights' offsets are multiplied by them.
"""

from llvmlite import ir
from numba import float32, types

from preheat_model.backends.cpu.compiling import inline, kernel
from preheat_model.backends.cpu.quantized.layout import CHUNK, UNIT, Format
from preheat_model.backends.cpu.vectors import (
    I8,
    LANES,
    ROUNDER,
    WORDS,
    Pointer,
    Value,
    byte_pointer,
    lane_max,
    lane_sum,
    load,
    maximum,
    primitive,
    signed_bytes,
    splat,
    store,
    vector,
)

LARGEST_INPUT = 127
UNROUNDED = 0  # This stands in the place of a span.
# These are places in a record, counted in floats.
SUMS_OF_32 = 0
SCALES = 8
SUMS_OF_16 = 16
VALUES = 32
_SMALLEST_PEAK = 2.0**-100


def span_of(form: Format) -> int:
    return UNROUNDED if form.coding.is_float8 else form.span


@inline
def record_size(span: int) -> int:
    return VALUES + (CHUNK if span == UNROUNDED else CHUNK // 4)


def input_width(depth: int, span: int) -> int:
    """The size of a row, counted in floats. The extra vector keeps rows out of one another's sets in the cache."""
    return int(-(-depth // CHUNK) * record_size.py_func(span) + LANES)


@primitive(types.void(byte_pointer, vector))
def _store_low_bytes(builder: ir.IRBuilder, at: Value, values: Value) -> None:
    low = builder.trunc(builder.bitcast(values, WORDS), ir.VectorType(I8, LANES))
    builder.store(low, builder.bitcast(at, low.type.as_pointer()), align=1)


@kernel
def prepare(source: Pointer, size: int, span: int, target: Pointer, scratch: Pointer) -> None:
    for first in range(0, size, CHUNK):
        values = source + first
        if size - first < CHUNK:
            for k in range(CHUNK):
                scratch[k] = values[k] if k < size - first else float32(0)
            values = scratch
        record = target + first // CHUNK * record_size(span)
        if span == UNROUNDED:
            _copy_chunk(values, record)
        else:
            for index in range(CHUNK // span):
                _round_span(values, index, span, record)
        for unit in range(CHUNK // UNIT):
            record[SUMS_OF_32 + unit] = record[SUMS_OF_16 + 2 * unit] + record[SUMS_OF_16 + 2 * unit + 1]


@inline
def _copy_chunk(values: Pointer, record: Pointer) -> None:
    for k in range(0, CHUNK, LANES):
        store(record + (VALUES + k), load(values + k))
        record[SUMS_OF_16 + k // LANES] = lane_sum(load(values + k))
        record[SCALES + k // UNIT] = 1


@inline
def _round_span(values: Pointer, index: int, span: int, record: Pointer) -> None:
    peaks = splat(_SMALLEST_PEAK)
    flaws = splat(0)
    for k in range(index * span, (index + 1) * span, LANES):
        each = load(values + k)
        peaks = maximum(maximum(each, splat(0) - each), peaks)
        flaws = flaws + (each - each)  # Integers cannot hold NaN or infinity, so the scale carries them.
    peak = lane_max(peaks)
    factor = splat(float32(LARGEST_INPUT) / peak)
    scale = peak / float32(LARGEST_INPUT) + lane_sum(flaws)
    record[SCALES + index] = scale
    for k in range(index * span, (index + 1) * span, LANES):
        shifted = load(values + k) * factor + splat(ROUNDER)
        _store_low_bytes(signed_bytes(record + VALUES) + k, shifted)
        record[SUMS_OF_16 + (k >> 4)] = lane_sum(shifted - splat(ROUNDER)) * scale
