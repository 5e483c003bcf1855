"""The one inner loop of the CPU back end: a few rows of floats times panels of 16-bit columns.

A panel is `depth` lines of 16 columns. Each output is one chain of fused multiply-adds in order of depth,
whatever the tile's shape. That is why a token gets the same bits alone and in company.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils

from preheat_model.backends.cpu import vectors
from preheat_model.backends.cpu.vectors import FLOATS, I64, LANES, Value, float_pointer, half_pointer, inline, primitive
from preheat_model.batch import PAGE_SIZE

CPU_FEATURES = set((config.CPU_FEATURES or binding.get_host_cpu_features().flatten()).split(","))

# Vectors of sums that fit in registers beside the operands.
MAX_SUMS = 24 if "+avx512f" in CPU_FEATURES else 6
MAX_ROWS = min(MAX_SUMS, 12)


@inline
def panels_at_once(num_rows: int) -> int:
    return 2 if 2 * num_rows <= MAX_SUMS else 1


class _Tile(NamedTuple):
    """The arguments of every product. Strides count elements."""

    num_rows: Value
    num_panels: Value
    depth: Value
    inputs: Value
    input_stride: Value
    panel: Value
    panel_stride: Value
    outputs: Value  # [rows, panels * LANES], overwritten
    output_stride: Value
    # Line k prefetches `ahead + k * ahead_step`, and likewise for the second panel.
    ahead: Value
    ahead_step: Value


_TILE_TYPES = (*[types.int64] * 3, *[t for p in (float_pointer, half_pointer, float_pointer, half_pointer) for t in (p, types.int64)])

_AddLine = Callable[[Value, Value], None]


def _emit_tiles(
    builder: ir.IRBuilder, tile: _Tile, widen: Callable[..., Value], each_line: Callable[[_AddLine], None]
) -> None:
    """One unrolled loop for each shape of tile, and a switch that picks among them."""
    done = builder.append_basic_block()
    switch = builder.switch(builder.add(builder.mul(tile.num_rows, I64(2)), tile.num_panels), done)
    for num_rows in range(1, MAX_ROWS + 1):
        for num_panels in range(1, panels_at_once.py_func(num_rows) + 1):
            case = builder.append_basic_block()
            switch.add_case(I64(num_rows * 2 + num_panels), case)
            builder.position_at_end(case)
            _emit_tile(builder, tile._replace(num_rows=num_rows, num_panels=num_panels), widen, each_line)
            builder.branch(done)
    builder.position_at_end(done)


def _emit_tile(
    builder: ir.IRBuilder, tile: _Tile, widen: Callable[..., Value], each_line: Callable[[_AddLine], None]
) -> None:
    def at(base: Value, index: int, stride: Value, offset: Value = I64(0)) -> Value:  # noqa: B008
        return builder.gep(base, [builder.add(builder.mul(I64(index), stride), offset)])

    rows, panels = range(tile.num_rows), range(tile.num_panels)
    sums = [[cgutils.alloca_once_value(builder, FLOATS(None)) for _ in panels] for _ in rows]

    def add_line(k: Value, line: Value) -> None:
        for panel in panels:
            vectors.emit_prefetch(builder, at(tile.ahead, panel, tile.panel_stride, builder.mul(k, tile.ahead_step)))
        factors = [builder.load(at(tile.inputs, row, tile.input_stride, k)) for row in rows]
        for panel in panels:
            columns = widen(builder, at(line, panel, tile.panel_stride))
            for row in rows:
                factor, total = vectors.emit_splat(builder, factors[row]), sums[row][panel]
                builder.store(vectors.emit_fma(builder, columns, factor, builder.load(total)), total)

    each_line(add_line)
    for row in rows:
        for panel in panels:
            target = at(tile.outputs, row, tile.output_stride, I64(panel * LANES))
            vectors.emit_store(builder, target, builder.load(sums[row][panel]))


def _contiguous_product(widen: Callable[..., Value]) -> Any:
    def emit(builder: ir.IRBuilder, *values: Value) -> None:
        tile = _Tile(*values)

        def each_line(add_line: _AddLine) -> None:
            with cgutils.for_range(builder, tile.depth) as k:
                add_line(k.index, builder.gep(tile.panel, [builder.mul(k.index, I64(LANES))]))

        _emit_tiles(builder, tile, widen, each_line)

    return primitive(types.void(*_TILE_TYPES))(emit)


times_weights = _contiguous_product(vectors.emit_load_bfloat16)
times_keys = _contiguous_product(vectors.emit_load_float16)


@primitive(types.void(*_TILE_TYPES, types.CPointer(types.int32), types.int64))
def times_values(builder: ir.IRBuilder, *values: Value) -> None:
    """The panels run through a list of pages, so two more arguments follow: that list, and a page's stride."""
    tile, (pages, page_stride) = _Tile(*values[:-2]), values[-2:]

    def each_line(add_line: _AddLine) -> None:
        with cgutils.for_range_slice(builder, I64(0), tile.depth, I64(PAGE_SIZE)) as (first, index):
            page = builder.sext(builder.load(builder.gep(pages, [index])), I64)
            lines = builder.gep(tile.panel, [builder.mul(page, page_stride)])
            count = vectors.call(builder, "llvm.smin.i64", I64, builder.sub(tile.depth, first), I64(PAGE_SIZE))
            with cgutils.for_range(builder, count) as k:
                add_line(builder.add(first, k.index), builder.gep(lines, [builder.mul(k.index, I64(LANES))]))

    _emit_tiles(builder, tile, vectors.emit_load_float16, each_line)
