"""What compiled threads need to work together: atomics, and a few calls into the C library."""

from llvmlite import ir
from numba import types
from numba.core import cgutils

from preheat_model.backends.cpu.vectors import I32, I64, Value, call, int_pointer, primitive


@primitive(types.int64(int_pointer, types.int64))
def atomic_add(builder: ir.IRBuilder, counter: Value, amount: Value) -> Value:
    """Returns the value from before."""
    return builder.atomic_rmw("add", counter, amount, "acq_rel")


@primitive(types.int64(int_pointer))
def atomic_load(builder: ir.IRBuilder, counter: Value) -> Value:
    return builder.load_atomic(counter, "acquire", 8)


@primitive(types.void())
def yield_core(builder: ir.IRBuilder) -> None:
    call(builder, "sched_yield", I32)


@primitive(types.void(types.int32))
def sleep(builder: ir.IRBuilder, microseconds: Value) -> None:
    call(builder, "usleep", I32, microseconds)


@primitive(types.void(types.int32, types.int64))
def send(builder: ir.IRBuilder, pipe: Value, message: Value) -> None:
    call(builder, "write", I64, pipe, cgutils.alloca_once_value(builder, message), I64(8))


@primitive(types.int64(types.int32))
def receive(builder: ir.IRBuilder, pipe: Value) -> Value:
    """Waits for a positive message. Returns zero once the pipe is closed, and -1 after a signal."""
    message = cgutils.alloca_once(builder, I64)
    size = call(builder, "read", I64, pipe, message, I64(8))
    return builder.select(builder.icmp_signed(">", size, I64(0)), builder.load(message), size)
