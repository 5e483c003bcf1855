"""Emits the product of some rows of inputs and one strip of a quantized matrix.

Within a span, or a group if its scale is a float, a sum is an exact integer. These sums are scaled and added in the
order of the inputs, whatever the tile, so a token gets the same bits alone and in company.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from llvmlite import ir
from numba.core import cgutils

from preheat_model.backends.cpu.packing import STRIP
from preheat_model.backends.cpu.quantized import inputs
from preheat_model.backends.cpu.quantized.layout import CHUNK, LINE_INPUTS, UNIT, Format
from preheat_model.backends.cpu.quantized.panels import CopiedPanel, Copy, PackedPanel, Place, Strip, float8_as_floats
from preheat_model.backends.cpu.quantized.products import Products, Row, products_for
from preheat_model.backends.cpu.vectors import (
    F32,
    FLOATS,
    I8,
    I64,
    LANES,
    WORDS,
    Value,
    each_case,
    emit_fma,
    emit_load,
    emit_opaque,
    emit_splat,
    emit_store,
    moved,
)

TILE_ROWS = 4
_CHUNK_UNITS = CHUNK // UNIT

Panel = PackedPanel | CopiedPanel


@contextmanager
def _loop(builder: ir.IRBuilder, count: Value | int) -> Iterator[Value]:
    """It runs at least once. LLVM is not told its length, or it would unroll it and run out of registers."""
    stop = emit_opaque(builder, I64(count)) if isinstance(count, int) else count
    counter = cgutils.alloca_once_value(builder, I64(0))
    body = builder.append_basic_block()
    builder.branch(body)
    builder.position_at_end(body)
    index = builder.load(counter)
    yield index
    following = builder.add(index, I64(1))
    builder.store(following, counter)
    done = builder.append_basic_block()
    builder.cbranch(builder.icmp_signed("<", following, stop), body, done)
    builder.position_at_end(done)


def _at_most(builder: ir.IRBuilder, value: Value, limit: int) -> Value:
    return builder.select(builder.icmp_signed("<", value, I64(limit)), value, I64(limit))


class _Tile:
    """Adds one chunk of a few rows, times one panel, to their sums."""

    def __init__(self, products: Products, panel: Panel, records: list[Value], outputs: list[Value]) -> None:
        self.builder = products.builder
        self.form = products.form
        self.products = products
        self.panel = panel
        self.records = records
        self.outputs = outputs

    def emit(self, num_units: Value) -> None:
        builder = self.builder
        span_units = self.form.span // UNIT
        with cgutils.for_range_slice(builder, I64(0), num_units, I64(span_units)) as (first_unit, _):
            if self.form.has_integer_scales:
                self._add_block(first_unit, span_units)
            else:
                self._add_unit(first_unit)

    def _add_block(self, first_unit: Value, num_units: int) -> None:
        builder = self.builder
        totals = self._zeros()
        with _loop(builder, num_units) as index:
            unit = builder.add(first_unit, index)
            self.panel.prefetch(unit)
            for group in self._groups_of(unit):
                self._add_products(group, totals)
        with self._sums() as sums:
            for index in range(num_units):
                for group in self._groups_of(builder.add(first_unit, I64(index))):
                    self._add_offsets(group, sums)
            self._add_totals(Place(first_unit), totals, sums)

    def _add_unit(self, unit: Value) -> None:
        self.panel.prefetch(unit)
        for group in self._groups_of(unit):
            totals = self._zeros()
            self._add_products(group, totals)
            with self._sums() as sums:
                self._add_offsets(group, sums)
                self._add_totals(group, totals, sums)

    def _groups_of(self, unit: Value) -> list[Place]:
        return [Place(unit, first) for first in range(0, UNIT, self.form.group_size)]

    def _zeros(self) -> list[Value]:
        return [cgutils.alloca_once_value(self.builder, self.products.total_type(None)) for _ in self.records]

    @contextmanager
    def _sums(self) -> Iterator[list[Value]]:
        sums = [emit_load(self.builder, output, FLOATS) for output in self.outputs]
        yield sums
        for output, each in zip(self.outputs, sums, strict=True):
            emit_store(self.builder, output, each)

    def _from_records(self, first: int, index: Value) -> Iterator[tuple[int, Value]]:
        """One float of each row's record, in every lane."""
        for row, record in enumerate(self.records):
            yield row, emit_splat(self.builder, self.builder.load(moved(self.builder, record, (first, 1), (index, 1))))

    def _row(self, record: Value, group: Place) -> Row:
        builder = self.builder
        size = self.products.input_bytes
        values = builder.bitcast(moved(builder, record, (inputs.VALUES, 1)), I8.as_pointer())
        pairs = inputs.PAIRS_OF_32 if self.form.group_size == UNIT else inputs.PAIRS_OF_16
        return Row(
            inputs=moved(builder, values, (group.unit, UNIT * size), (group.first, size)),
            pair_of_sums=moved(builder, record, (pairs, 1), (group.run_index(builder, self.form.group_size), 1)),
        )

    def _add_products(self, group: Place, totals: list[Value]) -> None:
        rows = [self._row(record, group) for record in self.records]
        firsts = range(group.first, group.first + self.form.group_size, LINE_INPUTS)
        lines = [partial(self.panel.line, Place(group.unit, first)) for first in firsts]
        multiplier = partial(self.panel.multiplier, group) if self.form.has_integer_scales else None
        self.products.add_group(lines, rows, multiplier, totals)

    def _add_offsets(self, group: Place, sums: list[Value]) -> None:
        if not self.form.has_offsets:
            return
        size = self.form.group_size
        offsets = self.panel.offset(group)
        first = inputs.SUMS_OF_32 if size == UNIT else inputs.SUMS_OF_16
        for row, input_sum in self._from_records(first, group.run_index(self.builder, size)):
            sums[row] = emit_fma(self.builder, offsets, input_sum, sums[row])

    def _add_totals(self, place: Place, totals: list[Value], sums: list[Value]) -> None:
        builder = self.builder
        scales = self.panel.scale(place)
        for row, input_scale in self._from_records(inputs.SCALES, place.run_index(builder, self.form.span)):
            total = self.products.as_floats(builder.load(totals[row]))
            sums[row] = emit_fma(builder, total, builder.fmul(scales, input_scale), sums[row])


def emit_multiply(builder: ir.IRBuilder, form: Format, arguments: list[Value]) -> None:
    """sums[rows, STRIP] = the rows times the strip. A row's width is counted in floats."""
    header, strip_index, sums_address, num_rows, rows_address, width = arguments
    sums, rows = (builder.inttoptr(address, F32.as_pointer()) for address in (sums_address, rows_address))
    strip = Strip(builder, form, header, strip_index)
    products = products_for(builder, form)
    copy = Copy(builder, form)
    with _loop(builder, builder.mul(num_rows, I64(STRIP // LANES))) as index:
        emit_store(builder, moved(builder, sums, (index, LANES)), FLOATS(None))

    with cgutils.for_range_slice(builder, I64(0), strip.num_units, I64(_CHUNK_UNITS)) as (first_unit, chunk):
        num_units = _at_most(builder, builder.sub(strip.num_units, first_unit), _CHUNK_UNITS)
        records = moved(builder, rows, (chunk, inputs.record_size.py_func(inputs.span_of(form))))

        def emit_tiles(first_row: Value, count: Value, panel_at: Callable[[Value], Panel]) -> None:
            first_record = moved(builder, records, (first_row, width))
            for height in each_case(builder, count, range(1, TILE_ROWS + 1)):
                with _loop(builder, 2) as side:
                    first_sum = moved(builder, sums, (first_row, STRIP), (side, LANES))
                    own_records = [moved(builder, first_record, (row, width)) for row in range(height)]
                    outputs = [moved(builder, first_sum, (row, STRIP)) for row in range(height)]
                    _Tile(products, panel_at(side), own_records, outputs).emit(num_units)

        def packed_panel(side: Value) -> PackedPanel:
            return PackedPanel(strip, side, first_unit, products)

        strip.prefetch_levels(first_unit)
        with builder.if_else(builder.icmp_signed("<=", num_rows, I64(TILE_ROWS))) as (one_tile, several_tiles):
            with one_tile:
                emit_tiles(I64(0), num_rows, packed_panel)
            with several_tiles:
                with _loop(builder, num_units) as unit, _loop(builder, 2) as side:
                    copy.fill(packed_panel(side), side, unit)
                with cgutils.for_range_slice(builder, I64(0), num_rows, I64(TILE_ROWS)) as (first_row, _):
                    count = _at_most(builder, builder.sub(num_rows, first_row), TILE_ROWS)
                    emit_tiles(first_row, count, partial(CopiedPanel, copy))


def emit_read(builder: ir.IRBuilder, form: Format, arguments: list[Value]) -> None:
    """Writes one output's weights as floats, padding included."""
    header, output, target_address = arguments[:3]
    target = builder.inttoptr(target_address, F32.as_pointer())
    strip = Strip(builder, form, header, builder.udiv(output, I64(STRIP)))
    side = builder.udiv(builder.urem(output, I64(STRIP)), I64(LANES))
    panel = PackedPanel(strip, side, I64(0), products_for(builder, form))
    floats = ir.VectorType(F32, LINE_INPUTS)

    def own(values: Value) -> Value:
        return builder.extract_element(values, builder.urem(output, I64(LANES)))

    with _loop(builder, strip.num_units) as unit:
        for first in range(0, UNIT, LINE_INPUTS):
            group = Place(unit, first - first % form.group_size)
            word = own(builder.bitcast(panel.line(Place(unit, first)), WORDS))
            codes = builder.bitcast(word, ir.VectorType(I8, LINE_INPUTS))
            values = float8_as_floats(builder, codes) if form.coding.is_float8 else builder.sitofp(codes, floats)
            values = builder.fsub(values, floats([float(form.zero - form.zero_in_offsets)] * LINE_INPUTS))
            weights = builder.fmul(values, emit_splat(builder, own(panel.whole_scale(group)), LINE_INPUTS))
            if form.has_offsets:
                weights = builder.fadd(weights, emit_splat(builder, own(panel.offset(group)), LINE_INPUTS))
            at = moved(builder, target, (unit, UNIT), (first, 1))
            builder.store(weights, builder.bitcast(at, floats.as_pointer()), align=4)
