"""Prints the assembly of the CPU kernels for another processor: triple, name, features."""

import sys

from llvmlite import binding
from numba import types

from preheat_model.backends.cpu import compiling

triple, processor, features = sys.argv[1:]
compiling.CPU_FEATURES = set(features.split(","))

from preheat_model.backends.cpu import interpreter, program  # noqa: E402
from preheat_model.backends.cpu.vectors import float_pointer  # noqa: E402

import numba  # isort: skip  # noqa: E402

records = map(numba.from_dtype, (program.INSTRUCTION, program.MODEL, program.STEP))
interpreter._run_task.compile((*records, types.int64, types.int64, float_pointer))
(source,) = interpreter._run_task.inspect_llvm().values()

binding.initialize_all_targets()
binding.initialize_all_asmprinters()
machine = binding.Target.from_triple(triple).create_target_machine(processor, features, opt=3)
module = binding.parse_assembly(source)
module.triple, module.data_layout = triple, str(machine.target_data)
print(machine.emit_assembly(module))
