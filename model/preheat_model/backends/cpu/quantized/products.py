"""Each processor's way to multiply a group's lines by a few rows of inputs. All give the same exact integers."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from llvmlite import ir

from preheat_model.backends.cpu.compiling import CPU_FEATURES, has_arm_dot_products
from preheat_model.backends.cpu.dots import HAS_VNNI, in_pieces, intrinsic, repeated_word
from preheat_model.backends.cpu.quantized.layout import LARGEST_INPUT, LARGEST_SHORT, LINE_INPUTS, Format
from preheat_model.backends.cpu.vectors import (
    F32,
    FLOATS,
    I8,
    I16,
    I32,
    LANES,
    WORDS,
    Value,
    call,
    emit_fma,
    emit_load,
    emit_pick,
    emit_splat,
    moved,
)

BYTES = ir.VectorType(I8, LANES * LINE_INPUTS)
_PAIRS = ir.VectorType(I16, 2 * LANES)
_IS_X86 = "+avx2" in CPU_FEATURES
_HAS_ARM_DOT_PRODUCTS = has_arm_dot_products()

Line = Callable[[], Value]
"""Emits the reading of a line, which is put off so that it takes registers no sooner than it must."""


class Row(NamedTuple):
    """Addresses for one row and one group."""

    inputs: Value
    pair_of_sums: Value


def look_up(builder: ir.IRBuilder, table: Sequence[int], codes: Value) -> Value:
    entries = BYTES([*table, *[0] * (16 - len(table))] * 4)
    if _IS_X86:
        return intrinsic(builder, "llvm.x86.avx2.pshuf.b", 8, entries, codes, element=I8)
    return intrinsic(builder, "llvm.aarch64.neon.tbl1.v16i8", 4, entries, codes, element=I8)


def float8_as_float16(builder: ir.IRBuilder, codes: Value) -> Value:
    """Each is 256 times too small."""
    count = codes.type.count
    shorts = ir.VectorType(I16, count)
    bits = builder.and_(builder.shl(builder.sext(codes, shorts), shorts([7] * count)), shorts([0xBFFF] * count))
    return builder.bitcast(bits, ir.VectorType(ir.HalfType(), count))


class Products:
    """Plain arithmetic in 32 bits, for an Arm processor without dot products."""

    input_bytes = 1
    total_type = WORDS

    def __init__(self, builder: ir.IRBuilder, form: Format) -> None:
        self.builder = builder
        self.form = form

    def multiplier(self, scales: Value) -> Value:
        return scales

    def as_floats(self, total: Value) -> Value:
        return self.builder.sitofp(total, FLOATS)

    def add_group(self, lines: Sequence[Line], rows: list[Row], multiplier: Line | None, totals: list[Value]) -> None:
        """`totals` are variables, one for each row."""
        builder = self.builder
        sums = [self._start(row) for row in rows]
        for index, line in enumerate(lines):
            weights = line()
            for row, at in enumerate(rows):
                sums[row] = self._add_line(sums[row], weights, self._inputs(at, index))
        scales = multiplier() if multiplier else WORDS([1] * LANES)
        for total, each in zip(totals, sums, strict=True):
            builder.store(builder.add(builder.load(total), builder.mul(each, scales)), total)

    def _start(self, row: Row) -> Value:
        if not self.form.subtracts_zero:
            return WORDS(None)
        builder = self.builder
        pair = builder.sext(emit_load(builder, row.pair_of_sums, ir.VectorType(I16, 2)), ir.VectorType(I32, 2))
        total = builder.add(*(builder.extract_element(pair, I32(lane)) for lane in range(2)))
        return emit_splat(builder, builder.mul(total, I32(-self.form.zero)))

    def _inputs(self, row: Row, line: int) -> Value:
        return repeated_word(self.builder, moved(self.builder, row.inputs, (line, LINE_INPUTS)), I8)

    def _add_line(self, sums: Value, weights: Value, inputs: Value) -> Value:
        builder = self.builder
        for first in range(LINE_INPUTS):
            lanes = range(first, BYTES.count, LINE_INPUTS)
            factors = (builder.sext(emit_pick(builder, lanes, each), WORDS) for each in (weights, inputs))
            sums = builder.add(sums, builder.mul(*factors))
        return sums


class _ArmProducts(Products):
    def _add_line(self, sums: Value, weights: Value, inputs: Value) -> Value:
        return intrinsic(self.builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", 4, sums, weights, inputs)


class _X86Products(Products):
    def _operands(self, weights: Value, inputs: Value) -> tuple[Value, Value]:
        """The first operand is read as unsigned, so the sign of a signed weight moves to the input."""
        if not self.form.is_signed:
            return weights, inputs
        magnitudes = call(self.builder, "llvm.abs.v64i8", BYTES, weights, ir.IntType(1)(0))
        return magnitudes, intrinsic(self.builder, "llvm.x86.avx2.psign.b", 8, inputs, weights, element=I8)


class _VnniProducts(_X86Products):
    def _add_line(self, sums: Value, weights: Value, inputs: Value) -> Value:
        lanes = 16 if "+avx512vnni" in CPU_FEATURES else 8
        words = (self.builder.bitcast(each, WORDS) for each in self._operands(weights, inputs))
        return intrinsic(self.builder, f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", lanes, sums, *words)


class _Avx2Products(_X86Products):
    """Sums stay in 16 bits for as many lines as cannot overflow. The instruction that widens them also scales them."""

    def multiplier(self, scales: Value) -> Value:
        shorts = self.builder.trunc(scales, ir.VectorType(I16, LANES))
        return self.builder.bitcast(emit_pick(self.builder, (lane // 2 for lane in range(2 * LANES)), shorts), WORDS)

    def add_group(self, lines: Sequence[Line], rows: list[Row], multiplier: Line | None, totals: list[Value]) -> None:
        builder = self.builder
        lines_per_run = LARGEST_SHORT // (2 * LARGEST_INPUT * min(max(self.form.value_range, 1), 128))
        if self.form.subtracts_zero:  # A sum may wrap around on the way, as long as it ends within range.
            lines_per_run = len(lines)
        for first in range(0, len(lines), lines_per_run):
            sums = [self._start(row) for row in rows]
            for index, line in enumerate(lines[first : first + lines_per_run], first):
                weights = line()
                for row, at in enumerate(rows):
                    operands = self._operands(weights, self._inputs(at, index))
                    products = intrinsic(builder, "llvm.x86.avx2.pmadd.ub.sw", 8, *operands, element=I16)
                    sums[row] = self._pinned(builder.add(sums[row], products))
            scales = builder.bitcast(multiplier(), _PAIRS) if multiplier else _PAIRS([1] * _PAIRS.count)
            for total, each in zip(totals, sums, strict=True):
                widened = intrinsic(builder, "llvm.x86.avx2.pmadd.wd", 8, each, scales)
                builder.store(builder.add(builder.load(total), widened), total)

    def _start(self, row: Row) -> Value:
        if not self.form.subtracts_zero:
            return _PAIRS(None)
        pairs = repeated_word(self.builder, row.pair_of_sums, I16)
        return self.builder.mul(pairs, _PAIRS([-self.form.zero] * _PAIRS.count))

    def _pinned(self, sums: Value) -> Value:
        """Left free, LLVM would do a group's multiplications first, and run out of registers."""

        def pin(piece: Value) -> Value:
            return self.builder.asm(ir.FunctionType(piece.type, [piece.type]), "", "=x,0", [piece], True)

        return in_pieces(self.builder, pin, 8, sums)


class _FloatProducts(Products):
    """FP8 has too wide a range for integers."""

    input_bytes = 4
    total_type = FLOATS

    def as_floats(self, total: Value) -> Value:
        return total

    def add_group(self, lines: Sequence[Line], rows: list[Row], multiplier: Line | None, totals: list[Value]) -> None:
        builder = self.builder
        for index, line in enumerate(lines):
            codes = line()
            for first in range(LINE_INPUTS):
                column = emit_pick(builder, range(first, BYTES.count, LINE_INPUTS), codes)
                weights = builder.fpext(float8_as_float16(builder, column), FLOATS)
                for total, (at, _) in zip(totals, rows, strict=True):
                    factor = emit_load(
                        builder, moved(builder, at, (index * LINE_INPUTS + first, self.input_bytes)), F32
                    )
                    builder.store(emit_fma(builder, weights, emit_splat(builder, factor), builder.load(total)), total)


def products_for(builder: ir.IRBuilder, form: Format) -> Products:
    if form.coding.is_float8:
        return _FloatProducts(builder, form)
    if HAS_VNNI:
        return _VnniProducts(builder, form)
    if _IS_X86:
        return _Avx2Products(builder, form)
    if _HAS_ARM_DOT_PRODUCTS:
        return _ArmProducts(builder, form)
    return Products(builder, form)
