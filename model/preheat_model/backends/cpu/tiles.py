"""The inner loop of the CPU back end: a few rows of floats times one or two panels of columns.

A panel is `depth` lines of 16 columns. Each output is one chain of fused multiply-adds in order of depth,
whatever the tile's shape. That is why a token gets the same bits alone and in company.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from preheat_model.backends.cpu import vectors
from preheat_model.backends.cpu.compiling import CPU_FEATURES, inline
from preheat_model.backends.cpu.packing import HIGH_WORDS, LINES_PER_GROUP, LOW_WORDS, unpacker
from preheat_model.backends.cpu.vectors import FLOATS, I64, LANES, SHORTS, Value, float_pointer, half_pointer, primitive
from preheat_model.batch import PAGE_SIZE

# What fits in registers: 32 vectors with AVX-512, and 8 with AVX2 or NEON.
MAX_SUMS, MAX_ROWS, MAX_PACKED_ROWS = (24, 12, 8) if "+avx512f" in CPU_FEATURES else (4, 6, 6)
PREFETCH_LINES = 128
_CODES = ir.VectorType(vectors.I8, LANES)


@inline
def panels_at_once(num_rows: int) -> int:
    return 2 if 2 * num_rows <= MAX_SUMS else 1


class _Operands(NamedTuple):
    """The arguments of every product. Strides count elements."""

    num_rows: Value
    num_panels: Value
    depth: Value
    inputs: Value  # [rows, depth]
    input_stride: Value
    panel: Value
    panel_stride: Value
    outputs: Value  # [rows, panels * LANES], overwritten
    output_stride: Value
    ahead: Value  # line k prefetches `ahead + k * pace`, and likewise for the second panel
    pace: Value


_Widen = Callable[[Value], Value]
_INDEX = types.int64
_OPERAND_TYPES = (_INDEX, _INDEX, _INDEX, *(float_pointer, _INDEX, half_pointer, _INDEX) * 2)


class _Tile:
    """Emits the code for one shape, with its sums in registers."""

    def __init__(self, builder: ir.IRBuilder, operands: _Operands, num_rows: int, num_panels: int) -> None:
        self.builder = builder
        self.operands = operands
        self.rows = range(num_rows)
        self.panels = range(num_panels)
        self.sums = [[cgutils.alloca_once_value(builder, FLOATS(None)) for _ in self.panels] for _ in self.rows]

    def at(self, base: Value, *terms: tuple[Value | int, Value | int]) -> Value:
        return vectors.moved(self.builder, base, *terms)

    def prefetch(self, k: Value) -> None:
        operands = self.operands
        for panel in self.panels:
            ahead = self.at(operands.ahead, (panel, operands.panel_stride), (k, operands.pace))
            vectors.emit_prefetch(self.builder, ahead)

    def add(self, k: Value, panel: int, columns: Value) -> None:
        builder = self.builder
        operands = self.operands
        for row in self.rows:
            factor = builder.load(self.at(operands.inputs, (row, operands.input_stride), (k, 1)))
            total = self.sums[row][panel]
            builder.store(
                vectors.emit_fma(builder, columns, vectors.emit_splat(builder, factor), builder.load(total)), total
            )

    def add_line(self, k: Value, line: Value, widen: _Widen, kind: ir.VectorType) -> None:
        self.prefetch(k)
        for panel in self.panels:
            bits = vectors.emit_load(self.builder, self.at(line, (panel, self.operands.panel_stride)), kind)
            self.add(k, panel, widen(bits))

    def write(self) -> None:
        for row in self.rows:
            for panel in self.panels:
                target = self.at(self.operands.outputs, (row, self.operands.output_stride), (panel, LANES))
                vectors.emit_store(self.builder, target, self.builder.load(self.sums[row][panel]))


def _each_shape(builder: ir.IRBuilder, operands: _Operands, max_rows: int) -> Iterator[_Tile]:
    """Emit a switch over the shapes. The caller emits each shape's loop."""
    shapes = {
        num_rows * 2 + num_panels: (num_rows, num_panels)
        for num_rows in range(1, max_rows + 1)
        for num_panels in range(1, panels_at_once.py_func(num_rows) + 1)
    }
    selector = builder.add(builder.mul(operands.num_rows, I64(2)), operands.num_panels)
    for case in vectors.each_case(builder, selector, shapes):
        tile = _Tile(builder, operands, *shapes[case])
        yield tile
        tile.write()


def _int8_widener(builder: ir.IRBuilder) -> _Widen:
    return lambda codes: builder.sitofp(codes, FLOATS)


def _count_words(kind: ir.VectorType) -> int:
    return int(kind.count * kind.element.width // 16)


def _plain_product(widener: Callable[[ir.IRBuilder], _Widen], kind: ir.VectorType = SHORTS) -> Any:
    """`kind` is the type of a line. Whatever it is, a panel's pointers and strides count 16-bit words."""

    def emit(builder: ir.IRBuilder, *values: Value) -> None:
        operands = _Operands(*values)
        widen = widener(builder)
        for tile in _each_shape(builder, operands, MAX_ROWS):
            with cgutils.for_range(builder, operands.depth) as k:
                tile.add_line(k.index, tile.at(operands.panel, (k.index, _count_words(kind))), widen, kind)

    return primitive(types.void(*_OPERAND_TYPES))(emit)


def _paged_product(widener: Callable[[ir.IRBuilder], _Widen], kind: ir.VectorType) -> Any:
    """Panels that run through pages. Two more arguments: the list of pages, and a page's stride."""

    def emit(builder: ir.IRBuilder, *values: Value) -> None:
        operands = _Operands(*values[:-2])
        (pages, page_stride) = values[-2:]
        for tile in _each_shape(builder, operands, MAX_ROWS):
            with cgutils.for_range_slice(builder, I64(0), operands.depth, I64(PAGE_SIZE)) as (first, index):
                page = builder.sext(builder.load(builder.gep(pages, [index])), I64)
                remaining = builder.sub(operands.depth, first)
                # A whole page gets a loop of its own, whose length LLVM knows.
                with builder.if_else(builder.icmp_signed(">=", remaining, I64(PAGE_SIZE))) as branches:
                    for branch, count in zip(branches, (I64(PAGE_SIZE), remaining), strict=True):
                        with branch, cgutils.for_range(builder, count) as k:
                            line = tile.at(operands.panel, (page, page_stride), (k.index, _count_words(kind)))
                            tile.add_line(builder.add(first, k.index), line, widener(builder), kind)

    return primitive(types.void(*_OPERAND_TYPES, types.CPointer(types.int32), _INDEX))(emit)


times_float16, times_bfloat16 = map(_plain_product, (vectors.float16_widener, vectors.bfloat16_widener))
times_codes = _plain_product(_int8_widener, _CODES)
times_paged_float16 = _paged_product(vectors.float16_widener, SHORTS)
times_paged_codes = _paged_product(_int8_widener, _CODES)


def _packed_product(*, keeps_copy: bool) -> Any:
    """Packed weights. Two more arguments: their high bits, and where to leave bfloat16 panels if a copy is kept."""

    def emit(builder: ir.IRBuilder, *values: Value) -> None:
        operands = _Operands(*values[:-2])
        (high_plane, unpacked) = values[-2:]
        unpack = unpacker(builder)
        widen = vectors.bfloat16_widener(builder)
        for tile in _each_shape(builder, operands, MAX_PACKED_ROWS):
            with cgutils.for_range_slice(builder, I64(0), operands.depth, I64(LINES_PER_GROUP)) as (first, _):
                tile.prefetch(first)
                for pair in range(2):
                    for panel in tile.panels:
                        lows = tile.at(operands.panel, (panel, operands.panel_stride), (first, LOW_WORDS))
                        highs = tile.at(high_plane, (panel, operands.panel_stride), (first, HIGH_WORDS))
                        if pair:
                            vectors.emit_prefetch(builder, tile.at(highs, (PREFETCH_LINES, HIGH_WORDS)))
                        for line, bits in enumerate(unpack(lows, highs, pair), 2 * pair):
                            k = builder.add(first, I64(line))
                            copy = tile.at(unpacked, (builder.mul(I64(panel), operands.depth), LANES), (k, LANES))
                            if keeps_copy:
                                builder.store(bits, builder.bitcast(copy, SHORTS.as_pointer()), align=2)
                            tile.add(k, panel, widen(bits))

    return primitive(types.void(*_OPERAND_TYPES, half_pointer, half_pointer))(emit)


times_packed = _packed_product(keeps_copy=False)
times_packed_and_unpack = _packed_product(keeps_copy=True)
