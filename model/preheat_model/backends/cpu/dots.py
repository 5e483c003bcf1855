"""The inner loop for int8 weights: a few rows of 16-bit integers times one panel, with integer dot products.

A group's sum is an exact integer, whatever the instructions. The groups are then scaled and added in order,
so a token gets the same bits alone and in company.

A line is the weights of 16 outputs for four inputs, and fills one line of the processor's cache. A panel's lines
are dealt in turn to four planes, because memory delivers four streams faster than one.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils

from preheat_model.backends.cpu import vectors
from preheat_model.backends.cpu.compiling import CPU_FEATURES, has_arm_dot_products
from preheat_model.backends.cpu.vectors import (
    FLOATS,
    I8,
    I16,
    I32,
    I64,
    LANES,
    SHORTS,
    WORDS,
    Value,
    byte_pointer,
    call,
    emit_load,
    emit_pick,
    emit_splat,
    float_pointer,
    half_pointer,
    moved,
    primitive,
)
from preheat_model.backends.quantization import GROUP

PLANES = 4
LINE_INPUTS = 4
LINE_BYTES = LINE_INPUTS * LANES
LARGEST_INPUT = 127 * 256  # An input must split into two signed bytes.
HAS_VNNI = bool({"+avx512vnni", "+avxvnni"} & CPU_FEATURES)

if "+avx2" in CPU_FEATURES:
    # To shorten chains of sums, this pass splits VNNI's instruction in two and runs AVX2 out of registers.
    binding.set_option("", "-x86-machine-combiner=false")


def intrinsic(builder: ir.IRBuilder, name: str, lanes: int, *operands: Value, element: ir.IntType = I32) -> Value:
    """Sixteen 32-bit lanes of results from an instruction that gives `lanes` of them."""
    returns = ir.VectorType(element, lanes * 32 // element.width)
    return in_pieces(builder, partial(call, builder, name, returns), lanes, *operands)


def in_pieces(builder: ir.IRBuilder, emit: Callable[..., Value], lanes: int, *operands: Value) -> Value:
    """Cut the operands into registers of that many 32-bit lanes, and join the results."""
    results = []
    for part in range(LANES // lanes):
        sizes = [operand.type.count * lanes // LANES for operand in operands]
        pieces = (emit_pick(builder, range(part * n, (part + 1) * n), v) for v, n in zip(operands, sizes, strict=True))
        results.append(emit(*pieces))
    while len(results) > 1:
        pairs = zip(results[::2], results[1::2], strict=True)
        results = [emit_pick(builder, range(2 * low.type.count), low, high) for low, high in pairs]
    return results[0]


def repeated_word(builder: ir.IRBuilder, at: Value, element: ir.IntType) -> Value:
    """Sixteen copies of the 32 bits at an address, as elements of that type."""
    copies = emit_splat(builder, emit_load(builder, at, I32))
    return builder.bitcast(copies, ir.VectorType(element, LANES * 32 // element.width))


class _Pairs:
    """Weights are widened to 16 bits, and each lane takes two inputs."""

    inputs_per_lane = 2
    sums_per_row = 1
    # Plain AVX2 needs a register for each product, and with more rows LLVM would keep sums in memory.
    max_rows = 12 if "+avx512bw" in CPU_FEATURES else 4 if "+avx2" in CPU_FEATURES and not HAS_VNNI else 6

    @staticmethod
    def encode(builder: ir.IRBuilder, inputs: Value) -> Value:
        return inputs

    @staticmethod
    def decode(builder: ir.IRBuilder, total: Value) -> Value:
        return total

    @classmethod
    def add_line(cls, builder: ir.IRBuilder, line: Value, rows: list[Value], sums: list[list[Value]]) -> None:
        for pair in range(2):
            weights = emit_load(builder, moved(builder, line, (pair, 2 * LANES)), ir.VectorType(I8, 2 * LANES))
            weights = builder.sext(weights, ir.VectorType(I16, 2 * LANES))
            for row, (total,) in zip(rows, sums, strict=True):
                inputs = repeated_word(builder, moved(builder, row, (pair, 2)), I16)
                builder.store(cls._add_products(builder, builder.load(total), weights, inputs), total)

    @staticmethod
    def _add_products(builder: ir.IRBuilder, total: Value, *factors: Value) -> Value:
        if HAS_VNNI:
            lanes = 16 if "+avx512vnni" in CPU_FEATURES else 8
            words = (builder.bitcast(f, WORDS) for f in factors)
            return intrinsic(builder, f"llvm.x86.avx512.vpdpwssd.{32 * lanes}", lanes, total, *words)
        if "+avx512bw" in CPU_FEATURES:
            return builder.add(total, intrinsic(builder, "llvm.x86.avx512.pmaddw.d.512", 16, *factors))
        if "+avx2" in CPU_FEATURES:
            return builder.add(total, intrinsic(builder, "llvm.x86.avx2.pmadd.wd", 8, *factors))
        for first in range(2):
            widened = (builder.sext(emit_pick(builder, range(first, 2 * LANES, 2), f), WORDS) for f in factors)
            total = builder.add(total, builder.mul(*widened))
        return total


class _Quads:
    """Arm's dot product takes four bytes to a lane, so four inputs are stored as their high bytes, then their low."""

    inputs_per_lane = 4
    sums_per_row = 2
    max_rows = 3

    @staticmethod
    def encode(builder: ir.IRBuilder, inputs: Value) -> Value:
        high = builder.ashr(builder.add(inputs, SHORTS([128] * LANES)), SHORTS([8] * LANES))  # The low byte is signed.
        order = [first + part + k for first in range(0, LANES, 4) for part in (0, LANES) for k in range(4)]
        return emit_pick(builder, order, *(builder.trunc(half, ir.VectorType(I8, LANES)) for half in (high, inputs)))

    @staticmethod
    def decode(builder: ir.IRBuilder, high: Value, low: Value) -> Value:
        return builder.add(builder.shl(high, WORDS([8] * LANES)), low)

    @staticmethod
    def add_line(builder: ir.IRBuilder, line: Value, rows: list[Value], sums: list[list[Value]]) -> None:
        weights = emit_load(builder, line, ir.VectorType(I8, LINE_BYTES))
        for row, totals in zip(rows, sums, strict=True):
            for part, total in enumerate(totals):
                operands = builder.load(total), weights, repeated_word(builder, moved(builder, row, (part, 2)), I8)
                builder.store(intrinsic(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", 4, *operands), total)


_Method = _Quads if has_arm_dot_products() else _Pairs
INPUTS_PER_LANE = _Method.inputs_per_lane
MAX_INT8_ROWS = _Method.max_rows


@primitive(types.void(half_pointer, vectors.vector))
def store_inputs(builder: ir.IRBuilder, at: Value, values: Value) -> None:
    """Rounds to integers, which must not exceed `LARGEST_INPUT`."""
    rounded = builder.fadd(values, FLOATS([vectors.ROUNDER] * LANES))
    encoded = _Method.encode(builder, builder.trunc(builder.bitcast(rounded, WORDS), SHORTS))
    builder.store(encoded, builder.bitcast(at, encoded.type.as_pointer()), align=2)


class _Operands(NamedTuple):
    """Strides count elements."""

    num_rows: Value
    num_groups: Value
    inputs: Value  # [rows, groups * GROUP]
    input_stride: Value
    panel: Value  # its start in the first plane
    plane_stride: Value
    scales: Value  # [groups, LANES], in the order of `bfloat16_widener`
    outputs: Value  # [rows, LANES], overwritten
    output_stride: Value
    ahead: Value  # the nth line of each plane prefetches `ahead + n * pace` in that plane
    pace: Value


def _emit_tile(builder: ir.IRBuilder, operands: _Operands, num_rows: int) -> None:
    outputs = [moved(builder, operands.outputs, (row, operands.output_stride)) for row in range(num_rows)]
    for output in outputs:
        vectors.emit_store(builder, output, FLOATS(None))
    widen = vectors.bfloat16_widener(builder)
    rounds = GROUP // (PLANES * LINE_INPUTS)
    with cgutils.for_range(builder, operands.num_groups) as group:
        sums = [[cgutils.alloca_once_value(builder, WORDS(None)) for _ in range(_Method.sums_per_row)] for _ in outputs]
        # Unrolled, this loop would keep more addresses than there are registers.
        with cgutils.for_range(builder, vectors.emit_opaque(builder, I64(rounds))) as turn:
            depth = builder.add(builder.mul(group.index, I64(rounds)), turn.index)
            for plane in range(PLANES):
                offset = (plane, operands.plane_stride)
                vectors.emit_prefetch(builder, moved(builder, operands.ahead, offset, (depth, operands.pace)))
                first = moved(builder, operands.inputs, (depth, PLANES * LINE_INPUTS), (plane, LINE_INPUTS))
                rows = [moved(builder, first, (row, operands.input_stride)) for row in range(num_rows)]
                _Method.add_line(builder, moved(builder, operands.panel, offset, (depth, LINE_BYTES)), rows, sums)
        scales = widen(emit_load(builder, moved(builder, operands.scales, (group.index, LANES)), SHORTS))
        for output, parts in zip(outputs, sums, strict=True):
            total = builder.sitofp(_Method.decode(builder, *map(builder.load, parts)), FLOATS)
            total = vectors.emit_fma(builder, total, scales, emit_load(builder, output, FLOATS))
            vectors.emit_store(builder, output, total)


_INDEX = types.int64
_INPUTS, _PLANES, _OUTPUTS = ((pointer, _INDEX) for pointer in (half_pointer, byte_pointer, float_pointer))


@primitive(types.void(_INDEX, _INDEX, *_INPUTS, *_PLANES, half_pointer, *_OUTPUTS, byte_pointer, _INDEX))
def times_int8(builder: ir.IRBuilder, *values: Value) -> None:
    operands = _Operands(*values)
    for num_rows in vectors.each_case(builder, operands.num_rows, range(1, MAX_INT8_ROWS + 1)):
        _emit_tile(builder, operands, num_rows)
