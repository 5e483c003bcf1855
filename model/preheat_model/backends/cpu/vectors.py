"""Vectors of 16 floats, pointers and atomics for Numba, as portable LLVM IR.

LLVM splits a vector into one AVX-512, two AVX2 or four NEON registers. Nothing here is fast-math,
so the compiler never reorders a sum.
"""

import math
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model, type_callable

LANES = 16
LOG2_E = math.log2(math.e)
ROUNDER = 1.5 * 2**23  # Adding this rounds a float to an integer, which lands in the low bits.

# These exist only inside compiled code. Adding an integer to a pointer moves it by elements.
Vector: TypeAlias = Any
Pointer: TypeAlias = Any
Value: TypeAlias = Any  # This is an LLVM value, which exists while code is generated.

F32 = ir.FloatType()
I8 = ir.IntType(8)
I16 = ir.IntType(16)
I32 = ir.IntType(32)
I64 = ir.IntType(64)
FLOATS, HALVES, SHORTS, WORDS = (ir.VectorType(element, LANES) for element in (F32, ir.HalfType(), I16, I32))
PAIRS = ir.VectorType(I32, LANES // 2)


class VectorType(types.Type):
    pass


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: VectorType) -> None:
        super().__init__(manager, numba_type, FLOATS)


vector = VectorType("Vector")
float_pointer, half_pointer, int_pointer = map(types.CPointer, (types.float32, types.uint16, types.int64))
byte_pointer = types.CPointer(types.int8)


def primitive(signature: Any) -> Callable[[Callable[..., Value]], Any]:
    """Make `emit(builder, *values)` callable from compiled code."""

    def define(emit: Callable[..., Value]) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> Value:
            result = emit(builder, *values)
            if signature.return_type == types.void:
                return context.get_dummy_value()
            return result

        def stub(*arguments: Any) -> Any:
            raise TypeError(f"{emit.__name__} exists only in compiled code")

        class Template(AbstractTemplate):
            key = stub

            def generic(self, arguments: Any, keywords: Any) -> Any:
                return signature

        infer_global(stub, types.Function(Template))
        lower_builtin(stub, *signature.args)(generate)
        return stub

    return define


def call(builder: ir.IRBuilder, name: str, returns: ir.Type, *values: Value) -> Value:
    signature = ir.FunctionType(returns, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)


def each_case(builder: ir.IRBuilder, selector: Value, cases: Iterable[int]) -> Iterator[int]:
    """Emit a switch. The caller emits the code of each case as it is yielded."""
    done = builder.append_basic_block()
    switch = builder.switch(selector, done)
    for case in cases:
        block = builder.append_basic_block()
        switch.add_case(I64(case), block)
        builder.position_at_end(block)
        yield case
        builder.branch(done)
    builder.position_at_end(done)


# Pointers


def moved(builder: ir.IRBuilder, base: Value, *terms: tuple[Value | int, Value | int]) -> Value:
    """`base` moved by a sum of products."""
    for term in terms:
        base = builder.gep(base, [builder.mul(*(I64(f) if isinstance(f, int) else f for f in term))])
    return base


def cast_to(kind: Any) -> Any:
    """A function that makes a pointer or a record from an address or from another pointer."""

    def cast(address: Any) -> Pointer:
        raise TypeError("pointers exist only in compiled code")

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Value:
        convert = builder.inttoptr if isinstance(signature.args[0], types.Integer) else builder.bitcast
        return convert(values[0], context.get_value_type(signature.return_type))

    type_callable(cast)(lambda context: lambda address: kind)
    lower_builtin(cast, types.Any)(generate)
    return cast


floats, halves, signed_bytes, int64s = map(cast_to, (float_pointer, half_pointer, byte_pointer, int_pointer))
octets, int32s = (cast_to(types.CPointer(element)) for element in (types.uint8, types.int32))


@primitive(types.int64(float_pointer))
def address_of(builder: ir.IRBuilder, at: Value) -> Value:
    return builder.ptrtoint(at, I64)


@type_callable(operator.add)
def _type_pointer_step(context: Any) -> Any:
    return lambda at, step: at if isinstance(at, types.CPointer) and isinstance(step, types.Integer) else None


@lower_builtin(operator.add, types.CPointer, types.Integer)
def _step_pointer(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Value:
    return builder.gep(values[0], [context.cast(builder, values[1], signature.args[1], types.int64)])


# Loads and stores


def emit_splat(builder: ir.IRBuilder, value: Value, count: int = LANES) -> Value:
    first = builder.insert_element(ir.VectorType(value.type, count)(None), value, I32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(I32, count)(None))


def emit_pick(builder: ir.IRBuilder, lanes: Iterable[int], first: Value, second: Value | None = None) -> Value:
    """Those lanes of one vector, or of two laid end to end."""
    order = list(lanes)
    return builder.shuffle_vector(first, second or first, ir.VectorType(I32, len(order))(order))


def emit_load(builder: ir.IRBuilder, at: Value, kind: ir.Type) -> Value:
    return builder.load(builder.bitcast(at, kind.as_pointer()), align=1)


def emit_store(builder: ir.IRBuilder, at: Value, values: Value) -> None:
    builder.store(values, builder.bitcast(at, FLOATS.as_pointer()), align=4)


def emit_opaque(builder: ir.IRBuilder, constant: Value) -> Value:
    """The same integer, hidden from LLVM's optimizer."""
    return builder.asm(ir.FunctionType(constant.type, [constant.type]), "", "=r,0", [constant], False)


def emit_mask(builder: ir.IRBuilder, bits: int) -> Value:
    """Eight 32-bit copies of `bits`. LLVM would reload a constant in every round of a loop."""
    return emit_splat(builder, emit_opaque(builder, I32(bits)), PAIRS.count)


def float16_widener(builder: ir.IRBuilder) -> Callable[[Value], Value]:
    return lambda bits: builder.fpext(builder.bitcast(bits, HALVES), FLOATS)


def bfloat16_widener(builder: ir.IRBuilder) -> Callable[[Value], Value]:
    """Lanes i and i + 8 lie side by side, so one shift and one mask widen all sixteen."""
    upper_half = emit_mask(builder, 0xFFFF0000)

    def widen(bits: Value) -> Value:
        pairs = builder.bitcast(bits, PAIRS)
        low = builder.shl(pairs, PAIRS([16] * PAIRS.count))
        high = builder.and_(pairs, upper_half)
        return builder.bitcast(emit_pick(builder, range(LANES), low, high), FLOATS)

    return widen


def emit_prefetch(builder: ir.IRBuilder, at: Value, *, cache_level: int = 1) -> None:
    locality = I32(4 - cache_level)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), builder.bitcast(at, I8.as_pointer()), I32(0), locality, I32(1))


def emit_fma(builder: ir.IRBuilder, left: Value, right: Value, addend: Value) -> Value:
    return call(builder, "llvm.fma.v16f32", FLOATS, left, right, addend)


splat = primitive(vector(types.float32))(emit_splat)
store = primitive(types.void(float_pointer, vector))(emit_store)
prefetch = primitive(types.void(half_pointer))(emit_prefetch)
fma = primitive(vector(vector, vector, vector))(emit_fma)


@primitive(vector(float_pointer))
def load(builder: ir.IRBuilder, at: Value) -> Value:
    return emit_load(builder, at, FLOATS)


@primitive(types.uint16(types.float32))
def to_float16(builder: ir.IRBuilder, value: Value) -> Value:
    return builder.bitcast(builder.fptrunc(value, ir.HalfType()), I16)


@primitive(types.float32(types.uint16))
def from_bfloat16(builder: ir.IRBuilder, bits: Value) -> Value:
    return builder.bitcast(builder.shl(builder.zext(bits, I32), I32(16)), F32)


# Arithmetic


def _define_operator(symbol: Callable[[Any, Any], Any], instruction: str) -> None:
    type_callable(symbol)(lambda context: lambda left, right: vector if left == right == vector else None)
    lower_builtin(symbol, vector, vector)(lambda context, builder, _, values: getattr(builder, instruction)(*values))


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


def _emit_maximum(builder: ir.IRBuilder, left: Value, right: Value) -> Value:
    """`right` where either is NaN."""
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


def _across_lanes(combine: Callable[[ir.IRBuilder, Value, Value], Value]) -> Any:
    def emit(builder: ir.IRBuilder, values: Value) -> Value:
        while (half := values.type.count // 2) >= 1:
            values = combine(builder, *(emit_pick(builder, range(first, first + half), values) for first in (0, half)))
        return builder.extract_element(values, I32(0))

    return primitive(types.float32(vector))(emit)


maximum = primitive(vector(vector, vector))(_emit_maximum)
lane_max = _across_lanes(_emit_maximum)
lane_sum = _across_lanes(ir.IRBuilder.fadd)


@primitive(vector(vector, types.int32, types.float32))
def keep_first(builder: ir.IRBuilder, values: Value, count: Value, filler: Value) -> Value:
    kept = builder.icmp_signed("<", WORDS(list(range(LANES))), emit_splat(builder, count))
    return builder.select(kept, values, emit_splat(builder, filler))


# 2**f for f within a half of zero, highest power first. The relative error is under 3e-7.
_EXP2_TERMS = (0.00133908634, 0.00967603192, 0.0555035711, 0.240221075, 0.693147188, 1.0)


@primitive(vector(vector))
def exp2(builder: ir.IRBuilder, powers: Value) -> Value:
    """Zero for powers below -126, and NaN for NaN. Powers must not exceed 127."""

    def constant(value: float) -> Value:
        return FLOATS([float(value)] * LANES)

    powers = _emit_maximum(builder, constant(-127), powers)
    rounder = constant(ROUNDER + 127)  # with the exponent's bias
    rounded = builder.fadd(powers, rounder)
    fraction = builder.fsub(powers, builder.fsub(rounded, rounder))
    result = constant(_EXP2_TERMS[0])
    for term in _EXP2_TERMS[1:]:
        result = emit_fma(builder, result, fraction, constant(term))
    scale = builder.shl(builder.bitcast(rounded, WORDS), WORDS([23] * LANES))
    return builder.fmul(result, builder.bitcast(scale, FLOATS))
