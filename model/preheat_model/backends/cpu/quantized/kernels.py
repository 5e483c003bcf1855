"""Compiles a format's kernels when a model first needs them, and calls them by their addresses."""

import hashlib
from collections.abc import Callable
from functools import cache
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from preheat_model.backends.cpu.quantized.layout import Format
from preheat_model.backends.cpu.vectors import I64, Value, primitive

Emitter = Callable[[ir.IRBuilder, Format, list[Value]], None]

_NUM_ARGUMENTS = 6
_ARGUMENTS = (types.int64,) * _NUM_ARGUMENTS
_requested: dict[str, tuple[Emitter, Format]] = {}


@intrinsic(prefer_literal=True)
def _emit(typing_context: Any, name: Any, arguments: Any) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> Value:
        emit, form = _requested[name.literal_value]
        emit(builder, form, [builder.extract_value(values[1], index) for index in range(_NUM_ARGUMENTS)])
        return context.get_dummy_value()

    return types.void(name, arguments), generate


@cache
def compile_kernel(emit: Emitter, form: Format) -> Any:
    """A C function of six integers. Its name stands for its code, so each has its own file in Numba's cache."""
    name = f"{emit.__name__}_{hashlib.sha256(repr(form).encode()).hexdigest()[:16]}"
    _requested[name] = (emit, form)

    def function(first: int, second: int, third: int, fourth: int, fifth: int, sixth: int) -> None:
        _emit(name, (first, second, third, fourth, fifth, sixth))

    function.__qualname__ = name
    return numba.cfunc(types.void(*_ARGUMENTS), cache=True, error_model="numpy")(function)


@primitive(types.void(types.int64, *_ARGUMENTS))
def call_kernel(builder: ir.IRBuilder, address: Value, *arguments: Value) -> None:
    signature = ir.FunctionType(ir.VoidType(), [I64] * _NUM_ARGUMENTS)
    builder.call(builder.inttoptr(address, signature.as_pointer()), arguments)
