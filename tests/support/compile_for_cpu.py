"""Prints the assembly of the CPU kernels for another processor: triple, name, features."""

import sys

from llvmlite import binding
from numba import types
from numba.core import codegen

from preheat_model.backends.cpu import compiling

binding.initialize_all_targets()
binding.initialize_all_asmprinters()
compiling.TRIPLE, compiling.CPU_NAME, features = sys.argv[1:]
compiling.CPU_FEATURES = set(features.split(","))
# The JIT for this processor would choke on the instructions of another.
codegen.JITCPUCodegen._add_module = codegen.JITCPUCodegen.set_env = lambda *_: None

from preheat_model.backends.cpu import interpreter, program  # noqa: E402
from preheat_model.backends.cpu.vectors import float_pointer  # noqa: E402

import numba  # isort: skip  # noqa: E402

records = map(numba.from_dtype, (program.INSTRUCTION, program.MODEL, program.STEP))
interpreter._run_task.compile((*records, types.int64, types.int64, float_pointer))
(source,) = interpreter._run_task.inspect_llvm().values()
print(compiling.assembly_of(source))
