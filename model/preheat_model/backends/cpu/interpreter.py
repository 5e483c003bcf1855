"""Runs a recorded forward pass on several threads, without returning to Python.

Each instruction is cut into tasks. A thread takes tasks from its own share, which keeps its reads in
one stream, and then from the shares of the others. Threads wait for tasks, never for one another, so a
thread that starts late or loses its core holds up no more than the few tasks in its hands.
"""

from preheat_model.backends.cpu import attention, dense, elementwise, experts, rotation
from preheat_model.backends.cpu.compiling import entry_point, inline, kernel
from preheat_model.backends.cpu.program import (
    DEPARTURES,
    ROW_BLOCK,
    Instruction,
    Model,
    Op,
    Step,
    instruction_of,
    model_at,
    step_at,
)
from preheat_model.backends.cpu.threads import atomic_add, atomic_load, receive, send, sleep, yield_core
from preheat_model.backends.cpu.vectors import Pointer, floats, int64s
from preheat_model.batch import Indices

_MOST_TASKS_AT_ONCE = 8  # Two threads that took a share's tasks in turn would each prefetch what the other needs.
_SPINS = 4000
_YIELDS = 300


@inline
def _count_tasks(op: Instruction, step: Step, num_rows: int) -> int:
    if op.op in (Op.PROJECT, Op.PROJECT_ADD, Op.PROJECT_GATED):
        return int(dense.count_projection_tasks(op, num_rows))
    if op.op == Op.ROTATE:
        return int(num_rows * op.num_kv_heads)
    if op.op == Op.ATTEND:
        return int(attention.count_attention_jobs(step) * op.num_kv_heads)
    if op.op == Op.MERGE:
        return int(step.num_split_tiles * op.num_kv_heads)
    if op.op == Op.SCATTER:
        return num_rows
    return 1 if op.op == Op.SORT else int(num_rows * op.rows_per_token)


@kernel
def _run_task(op: Instruction, model: Model, step: Step, num_rows: int, task: int, scratch: Pointer) -> None:
    if op.op in (Op.PROJECT, Op.PROJECT_ADD, Op.PROJECT_GATED):
        dense.project(op, num_rows, task, scratch)
    elif op.op == Op.EMBED:
        dense.embed(op, step, task, scratch)
    elif op.op == Op.NORM:
        dense.norm(op, task)
    elif op.op == Op.ROUND:
        dense.round_inputs(op, task, scratch)
    elif op.op == Op.QUANTIZE:
        dense.quantize_inputs(op, task, scratch)
    elif op.op == Op.SELECT:
        dense.select(op, step, task)
    elif op.op == Op.ROTATE:
        rotation.rotate_and_store(op, model, step, task, scratch)
    elif op.op == Op.ATTEND:
        attention.attend(op, model, step, task, scratch)
    elif op.op == Op.MERGE:
        attention.merge_pieces(op, model, step, task)
    elif op.op == Op.CHOOSE:
        experts.choose(op, task, scratch)
    elif op.op == Op.SORT:
        experts.sort_slots(op, num_rows, scratch)
    elif op.op == Op.SCATTER:
        experts.scatter(op, num_rows, task)
    elif op.op == Op.MIX:
        experts.mix(op, num_rows, task)
    else:
        elementwise.compute_row(op, task)


@entry_point
def work(model_address: int, thread: int, step_address: int, pipes: Indices) -> None:
    """Thread 0 sends one step down the pipes and runs it. A helper runs every step that comes out of its own.

    They share an entry point because each would carry its own copy of the kernels.
    """
    model = model_at(model_address)
    if thread == 0:
        for pipe in pipes:
            send(pipe, step_address)
        _interpret(model, step_at(step_address), thread)
        return
    while True:
        received = receive(pipes[0])
        if received == 0:
            return
        if received > 0:
            _interpret(model, step_at(received), thread)
            atomic_add(int64s(received) + DEPARTURES, 1)


@kernel
def _interpret(model: Model, step: Step, thread: int) -> None:
    """The counters are [threads + 1, instructions]: tasks taken from each share, and tasks finished."""
    num_threads = model.num_threads
    scratch = floats(model.scratch) + thread * model.scratch_size
    for index in range(model.program_length):
        op = instruction_of(model, index)
        num_rows = step.num_logit_rows if op.on_logit_rows else step.num_tokens
        num_tasks = _count_tasks(op, step, num_rows)
        most_at_once = _MOST_TASKS_AT_ONCE if num_rows < ROW_BLOCK else 1  # Long tasks are better shared finely.
        column = int64s(step.counters) + index
        finished = column + num_threads * model.program_length
        for turn in range(num_threads):
            share = (thread + turn) % num_threads
            first = num_tasks * share // num_threads
            stop = num_tasks * (share + 1) // num_threads
            taken = column + share * model.program_length
            num_done = 0
            while first + atomic_load(taken) < stop:
                num_left = max(stop - first - atomic_load(taken), 0)
                count = min(1 + num_left // (2 * num_threads), most_at_once)
                start = first + atomic_add(taken, count)
                for task in range(start, min(start + count, stop)):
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
            sleep(30)  # The task's thread has lost its core, and the system moves it here only if this one is idle.
        elif tries > _SPINS:
            yield_core()
