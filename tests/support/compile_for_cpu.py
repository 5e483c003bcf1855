"""Prints the assembly of the CPU kernels for another processor: triple, name, features, and which kernels."""

import sys

from llvmlite import binding, ir
from numba import types
from numba.core import codegen

from preheat_model.backends.cpu import compiling

binding.initialize_all_targets()
binding.initialize_all_asmprinters()
compiling.TRIPLE, compiling.CPU_NAME, features, which = sys.argv[1:]
compiling.CPU_FEATURES = set(features.split(","))
# The JIT for this processor would choke on the instructions of another.
codegen.JITCPUCodegen._add_module = codegen.JITCPUCodegen.set_env = lambda *_: None

from preheat_model.backends.cpu import interpreter, program  # noqa: E402
from preheat_model.backends.cpu.quantized import matmul  # noqa: E402
from preheat_model.backends.cpu.quantized.layout import Format, Level  # noqa: E402
from preheat_model.backends.cpu.vectors import I64, float_pointer  # noqa: E402
from preheat_model.quantized import Coding  # noqa: E402

import numba  # isort: skip  # noqa: E402

BLOCKS = Level("float16", 256)
ONE_LEVEL = (Level("float16", 32), None, None, None)
FORMATS = [
    Format(Coding(4), (BLOCKS, Level("uint8", 32)) * 2),
    Format(Coding(6, 32), (BLOCKS, Level("int8", 16), None, None)),
    Format(Coding(4, table=tuple(range(-120, 120, 15))), ONE_LEVEL),
    Format(Coding(8, is_float8=True), ONE_LEVEL),
]


def quantized_kernels():
    module = ir.Module()
    for form in FORMATS:
        for emit in (matmul.emit_multiply, matmul.emit_read):
            function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * 6), module.get_unique_name("kernel"))
            builder = ir.IRBuilder(function.append_basic_block())
            emit(builder, form, list(function.args))
            builder.ret_void()
    return str(module)


def interpreter_kernels():
    records = map(numba.from_dtype, (program.INSTRUCTION, program.MODEL, program.STEP))
    interpreter._run_task.compile((*records, types.int64, types.int64, float_pointer))
    (source,) = interpreter._run_task.inspect_llvm().values()
    return source


print(compiling.assembly_of({"quantized": quantized_kernels, "interpreter": interpreter_kernels}[which]()))
