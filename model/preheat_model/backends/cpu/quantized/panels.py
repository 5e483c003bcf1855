"""Emits the code that reads a panel of 16 outputs: from its planes, or from a copy that several tiles share."""

from collections.abc import Callable
from typing import NamedTuple

from llvmlite import ir
from numba.core import cgutils

from preheat_model.backends.cpu.packing import STRIP
from preheat_model.backends.cpu.quantized import packing
from preheat_model.backends.cpu.quantized.layout import CHUNK, LINE_INPUTS, LINES, UNIT, Format, Level
from preheat_model.backends.cpu.quantized.products import BYTES, Products, float8_as_float16, look_up
from preheat_model.backends.cpu.vectors import (
    F32,
    FLOATS,
    I8,
    I16,
    I32,
    I64,
    LANES,
    WORDS,
    Value,
    emit_load,
    emit_prefetch,
    moved,
)

CACHE_LINE = 64
_UNIT_BYTES = STRIP * LINE_INPUTS  # This is a unit's size in each plane of one strip.
_PREFETCH_BYTES = 1024
_PREFETCH_CHUNKS = 3
_FLOAT8_FACTOR = 256.0  # E4M3's exponent has a bias of 7, and float16's has 15.
_ELEMENTS = {"float32": F32, "float16": ir.HalfType(), "bfloat16": I16, "float8_e4m3fn": I8, "int8": I8, "uint8": I8}
_SIZES = {"float32": 4, "float16": 2, "bfloat16": 2}
_COARSE_SCALES, _FINE_SCALES, _COARSE_OFFSETS, _FINE_OFFSETS = range(4)


class Place(NamedTuple):
    """An input within a chunk."""

    unit: Value
    first: int = 0
    """Its place in the unit."""

    def run_index(self, builder: ir.IRBuilder, size: int) -> Value:
        """The number of the run of that many inputs in which it lies."""
        if size >= UNIT:
            return builder.udiv(self.unit, I64(size // UNIT))
        return builder.add(builder.mul(self.unit, I64(UNIT // size)), I64(self.first // size))


class Strip:
    """The addresses of one strip's weights."""

    def __init__(self, builder: ir.IRBuilder, form: Format, header: Value, index: Value) -> None:
        def field(place: int) -> Value:
            return builder.load(builder.gep(builder.inttoptr(header, I64.as_pointer()), [I64(place)]))

        def start(place: int, length: Value, size: int) -> Value:
            return moved(builder, builder.inttoptr(field(place), I8.as_pointer()), (builder.mul(index, length), size))

        self.builder = builder
        self.form = form
        self.num_units = field(packing.NUM_UNITS)
        self.plane_bytes = field(packing.PLANE_BYTES)
        self.planes = start(packing.PLANES, self.num_units, _UNIT_BYTES)
        self.levels = {
            number: (level, start(packing.LEVELS + 2 * number, field(packing.LEVELS + 2 * number + 1), _bytes(level)))
            for number, level in enumerate(form.levels)
            if level
        }

    def prefetch_levels(self, first_unit: Value) -> None:
        builder = self.builder
        for level, start in self.levels.values():
            index = builder.udiv(builder.mul(first_unit, I64(UNIT)), I64(level.num_inputs))
            chunk_bytes = -(-CHUNK // level.num_inputs) * _bytes(level)
            for offset in range(_PREFETCH_CHUNKS * chunk_bytes, (_PREFETCH_CHUNKS + 1) * chunk_bytes, CACHE_LINE):
                emit_prefetch(builder, moved(builder, start, (index, _bytes(level)), (offset, 1)), cache_level=2)


def _bytes(level: Level) -> int:
    """The size of a strip's numbers for one group or block."""
    return STRIP * _SIZES.get(level.dtype, 1)


class PackedPanel:
    def __init__(self, strip: Strip, side: Value, first_unit: Value, products: Products) -> None:
        self._strip = strip
        self._builder = strip.builder
        self._form = strip.form
        self._side = side
        self._first_unit = first_unit
        self._products = products

    def prefetch(self, unit: Value) -> None:
        for plane in range(self._form.coding.bits):
            ahead = moved(self._builder, self._words_at(plane, unit), (_PREFETCH_BYTES, 1))
            emit_prefetch(self._builder, ahead, cache_level=2)  # The first level can wait for too few lines at once.

    def line(self, place: Place) -> Value:
        """The values of the codes, with `Format.zero` added."""
        builder = self._builder
        coding = self._form.coding
        words = WORDS(None)
        for field in self._form.fields:
            plane, slot = divmod(place.first // LINE_INPUTS, LINES // field.width)
            bits = emit_load(builder, self._words_at(field.shift + plane, place.unit), WORDS)
            distance = slot * field.width - field.shift
            shift = builder.lshr if distance > 0 else builder.shl
            mask = ((1 << field.width) - 1 << field.shift) * 0x01010101
            words = builder.or_(words, builder.and_(shift(bits, WORDS([abs(distance)] * LANES)), WORDS([mask] * LANES)))
        codes = builder.bitcast(words, BYTES)
        if coding.is_float8:
            return codes
        if coding.table:
            return look_up(builder, [value + self._form.zero for value in coding.table], codes)
        if self._form.is_signed:
            return builder.xor(codes, BYTES([128] * BYTES.count))
        return codes

    def multiplier(self, place: Place) -> Value:
        """A group's integer scale, as the products take it."""
        return self._products.multiplier(self._integers(_FINE_SCALES, place))

    def scale(self, place: Place) -> Value:
        """What remains of the scale after the multiplier."""
        if self._form.has_integer_scales:
            return self._floats(_COARSE_SCALES, place)
        if self._form.coding.is_float8:
            return self._builder.fmul(self.whole_scale(place), FLOATS([_FLOAT8_FACTOR] * LANES))
        return self.whole_scale(place)

    def whole_scale(self, place: Place) -> Value:
        return self._both_levels(_COARSE_SCALES, _FINE_SCALES, place)

    def offset(self, place: Place) -> Value:
        builder = self._builder
        terms = []
        if zero := self._form.zero_in_offsets:
            terms.append(builder.fmul(self.whole_scale(place), FLOATS([float(-zero)] * LANES)))
        if _COARSE_OFFSETS in self._strip.levels:
            terms.append(self._both_levels(_COARSE_OFFSETS, _FINE_OFFSETS, place))
        return builder.fadd(*terms) if len(terms) > 1 else terms[0]

    def _words_at(self, plane: int, unit: Value) -> Value:
        strip = self._strip
        terms = (self._first_unit, _UNIT_BYTES), (self._side, CACHE_LINE), (plane, strip.plane_bytes)
        return moved(self._builder, strip.planes, *terms, (unit, _UNIT_BYTES))

    def _both_levels(self, coarse: int, fine: int, place: Place) -> Value:
        if fine in self._strip.levels:
            return self._builder.fmul(self._floats(coarse, place), self._floats(fine, place))
        return self._floats(coarse, place)

    def _stored(self, number: int, place: Place) -> Value:
        builder = self._builder
        level, start = self._strip.levels[number]
        if CHUNK % level.num_inputs == 0:  # Then the compiler can do most of the arithmetic outside the loops.
            chunk_index = Place(self._first_unit).run_index(builder, level.num_inputs)
            index = builder.add(chunk_index, place.run_index(builder, level.num_inputs))
        else:
            first = builder.add(builder.mul(builder.add(self._first_unit, place.unit), I64(UNIT)), I64(place.first))
            index = builder.udiv(first, I64(level.num_inputs))
        at = moved(builder, start, (self._side, _bytes(level) // 2), (index, _bytes(level)))
        return emit_load(builder, at, ir.VectorType(_ELEMENTS[level.dtype], LANES))

    def _integers(self, number: int, place: Place) -> Value:
        widen = self._builder.sext if self._strip.levels[number][0].dtype == "int8" else self._builder.zext
        return widen(self._stored(number, place), WORDS)

    def _floats(self, number: int, place: Place) -> Value:
        builder = self._builder
        dtype = self._strip.levels[number][0].dtype
        if dtype in ("int8", "uint8"):
            return builder.sitofp(self._integers(number, place), FLOATS)
        stored = self._stored(number, place)
        if dtype == "float8_e4m3fn":
            return float8_as_floats(builder, stored)
        if dtype == "bfloat16":
            return builder.bitcast(builder.shl(builder.zext(stored, WORDS), WORDS([16] * LANES)), FLOATS)
        return builder.fpext(stored, FLOATS)


def float8_as_floats(builder: ir.IRBuilder, codes: Value) -> Value:
    kind = ir.VectorType(F32, codes.type.count)
    return builder.fmul(builder.fpext(float8_as_float16(builder, codes), kind), kind([_FLOAT8_FACTOR] * kind.count))


class Copy:
    """Room for one chunk of a strip, with every code in a byte and every scale as the tiles take it."""

    def __init__(self, builder: ir.IRBuilder, form: Format) -> None:
        self.builder = builder
        self.form = form
        scale_inputs = form.span if form.has_integer_scales else form.group_size
        self.inputs_per_vector = {"line": LINE_INPUTS, "scale": scale_inputs}
        if form.has_integer_scales:
            self.inputs_per_vector["multiplier"] = form.group_size
        if form.has_offsets:
            self.inputs_per_vector["offset"] = form.group_size
        self._memory = {
            name: cgutils.alloca_once(builder, WORDS, size=I32(2 * CHUNK // size))
            for name, size in self.inputs_per_vector.items()
        }

    def address(self, name: str, side: Value, place: Place) -> Value:
        size = self.inputs_per_vector[name]
        return moved(self.builder, self._memory[name], (side, CHUNK // size), (place.run_index(self.builder, size), 1))

    def fill(self, panel: PackedPanel, side: Value, unit: Value) -> None:
        panel.prefetch(unit)
        for name, size in self.inputs_per_vector.items():
            for first in range(0, UNIT, size):
                place = Place(unit, first)
                self.builder.store(
                    self.builder.bitcast(getattr(panel, name)(place), WORDS), self.address(name, side, place)
                )


class CopiedPanel:
    def __init__(self, copy: Copy, side: Value) -> None:
        def reader(name: str, kind: ir.Type) -> Callable[[Place], Value]:
            return lambda place: copy.builder.bitcast(copy.builder.load(copy.address(name, side, place)), kind)

        self.line = reader("line", BYTES)
        self.multiplier = reader("multiplier", WORDS)
        self.scale = reader("scale", FLOATS)
        self.offset = reader("offset", FLOATS)

    def prefetch(self, unit: Value) -> None:
        """The copy is in the cache."""
