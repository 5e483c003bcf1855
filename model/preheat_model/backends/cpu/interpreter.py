"""Runs a recorded forward pass on several threads, without returning to Python.

Each instruction is cut into tasks. A thread takes tasks from its own share, which keeps its reads in
one stream, and then from the shares of the others. Threads wait for tasks, never for one another, so a
thread that starts late or loses its core holds up no more than the task in its hands.
"""

from typing import Any

from numpy.typing import NDArray

from preheat_model.backends.cpu import attention, dense
from preheat_model.backends.cpu.compiling import entry_point, inline, kernel
from preheat_model.backends.cpu.program import Instruction, Model, Op, Step
from preheat_model.backends.cpu.vectors import (
    Pointer,
    atomic_add,
    atomic_load,
    floats,
    int64s,
    sleep,
    yield_core,
)

_SPINS, _YIELDS = 4000, 300


@inline
def _count_tasks(op: Instruction, model: Model, step: Step, num_rows: int) -> int:
    if op.op == Op.ROTATE:
        return int(num_rows * model.num_kv_heads)
    if op.op == Op.ATTEND:
        return int(step.num_tiles * model.num_kv_heads * max(step.num_splits, 1))
    if op.op == Op.MERGE:
        return int(step.num_tiles * model.num_kv_heads * min(step.num_splits, 1))
    if op.op in (Op.EMBED, Op.NORM, Op.ROUND, Op.SELECT):
        return num_rows
    return int(dense.count_projection_tasks(op, num_rows))


@kernel
def _run_task(op: Instruction, model: Model, step: Step, num_rows: int, task: int, scratch: Pointer) -> None:
    if op.op == Op.EMBED:
        dense.embed(op, step, task, scratch)
    elif op.op == Op.NORM:
        dense.norm(op, model, task)
    elif op.op == Op.ROUND:
        dense.round_inputs(op, model, task, scratch)
    elif op.op == Op.SELECT:
        dense.select(op, step, task)
    elif op.op == Op.ROTATE:
        attention.rotate_and_store(op, model, step, task, scratch)
    elif op.op == Op.ATTEND:
        attention.attend(op, model, step, task, scratch)
    elif op.op == Op.MERGE:
        attention.merge_splits(op, model, step, task)
    else:
        dense.project(op, num_rows, task, scratch)


@entry_point
def interpret(
    program: NDArray[Any], models: NDArray[Any], steps: NDArray[Any], counters: NDArray[Any], thread: int
) -> None:
    """`counters` is zeros, [threads + 1, instructions]: tasks taken from each share, and tasks finished."""
    model, step = models[0], steps[0]
    num_threads = model.num_threads
    scratch = floats(model.scratch) + thread * model.scratch_size
    for index in range(len(program)):
        op = program[index]
        num_rows = step.num_logit_rows if op.on_logit_rows else step.num_tokens
        num_tasks = _count_tasks(op, model, step, num_rows)
        column = int64s(counters.ctypes.data) + index
        finished = column + num_threads * counters.shape[1]
        for turn in range(num_threads):
            share = (thread + turn) % num_threads
            first, stop = num_tasks * share // num_threads, num_tasks * (share + 1) // num_threads
            taken, num_done = column + share * counters.shape[1], 0
            while first + atomic_load(taken) < stop:
                task = first + atomic_add(taken, 1)
                if task < stop:
                    _run_task(op, model, step, num_rows, task, scratch)
                    num_done += 1
            if num_done:
                atomic_add(finished, num_done)
            if atomic_load(finished) == num_tasks:
                break
        _wait_until(finished, num_tasks)


@inline
def _wait_until(counter: Pointer, value: int) -> None:
    tries = 0
    while atomic_load(counter) < value:
        tries += 1
        if tries > _SPINS + _YIELDS:
            sleep(30)  # the task's thread has lost its core, and the system moves it here only if this one is idle
        elif tries > _SPINS:
            yield_core()
