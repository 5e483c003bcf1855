"""The inputs of a quantized projection: bytes with a scale for each span, or floats for weights in FP8.

A row has a record for each chunk: the scale of each span, the sums of each 16 and of each 32 rounded inputs, and then
the inputs. Offsets are multiplied by the sums as floats. Zero points take them as pairs of 16-bit integers, one for the
first two inputs of the lines and one for the last two.
"""

from llvmlite import ir
from numba import float32, types

from preheat_model.backends.cpu.compiling import inline, kernel
from preheat_model.backends.cpu.quantized.layout import CHUNK, LARGEST_INPUT, UNIT, Format
from preheat_model.backends.cpu.vectors import (
    F32,
    FLOATS,
    I8,
    I16,
    I32,
    LANES,
    ROUNDER,
    WORDS,
    Pointer,
    Value,
    byte_pointer,
    emit_pick,
    half_pointer,
    halves,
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

UNROUNDED = 0  # This stands in the place of a span.
# These are places in a record, counted in floats. A format reads as few lines of the cache as can be.
SUMS_OF_32 = 0
SCALES = 8
SUMS_OF_16 = 16
PAIRS_OF_16 = 32
PAIRS_OF_32 = 48
VALUES = 64
_SMALLEST_PEAK = 2.0**-100


def span_of(form: Format) -> int:
    return UNROUNDED if form.coding.is_float8 else form.span


@inline
def record_size(span: int) -> int:
    return VALUES + (CHUNK if span == UNROUNDED else CHUNK // 4)


def input_width(depth: int, span: int) -> int:
    """The size of a row, counted in floats. The extra vector keeps rows out of one another's sets in the cache."""
    return int(-(-depth // CHUNK) * record_size.py_func(span) + LANES)


@primitive(types.float32(vector, byte_pointer, half_pointer))
def _store_rounded(builder: ir.IRBuilder, values: Value, bytes_at: Value, pair_at: Value) -> Value:
    """Returns the sum."""

    def store_as(integers: Value, element: ir.IntType, at: Value) -> None:
        narrow = builder.trunc(integers, ir.VectorType(element, integers.type.count))
        builder.store(narrow, builder.bitcast(at, narrow.type.as_pointer()), align=1)

    rounder = FLOATS([ROUNDER] * LANES)
    sums = builder.sub(builder.bitcast(builder.fadd(values, rounder), WORDS), builder.bitcast(rounder, WORDS))
    store_as(sums, I8, bytes_at)
    for halves_of_sums in ((range(8), range(8, 16)), (range(4), range(4, 8)), ((0, 2), (1, 3))):
        sums = builder.add(*(emit_pick(builder, lanes, sums) for lanes in halves_of_sums))
    store_as(sums, I16, pair_at)
    return builder.sitofp(builder.add(*(builder.extract_element(sums, I32(lane)) for lane in range(2))), F32)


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
            pairs = halves(record + (PAIRS_OF_16 + 2 * unit))
            for half in range(2):
                halves(record + (PAIRS_OF_32 + unit))[half] = pairs[half] + pairs[half + 2]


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
        group = k >> 4
        pair = halves(record + (PAIRS_OF_16 + group))
        record[SUMS_OF_16 + group] = (
            _store_rounded(load(values + k) * factor, signed_bytes(record + VALUES) + k, pair) * scale
        )
