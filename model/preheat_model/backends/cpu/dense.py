"""Kernels that treat each token alone: embedding, norm and projections.

A projection's task computes a strip of two panels, of 16 outputs each, for a block of tokens. In a gated matrix
the two are the gate and the up projection of the same outputs. The product itself is in `exact`, `int8` or
`quantized`.
"""

import math

import numpy as np

from preheat_model.backends.cpu import exact, experts, int8
from preheat_model.backends.cpu.compiling import inline, kernel
from preheat_model.backends.cpu.elementwise import activate
from preheat_model.backends.cpu.packing import STRIP
from preheat_model.backends.cpu.program import ROW_BLOCK, Instruction, Op, Step, matrix_of
from preheat_model.backends.cpu.quantized import inputs as quantized_inputs
from preheat_model.backends.cpu.quantized.kernels import call_kernel
from preheat_model.backends.cpu.vectors import (
    LANES,
    Pointer,
    address_of,
    floats,
    fma,
    halves,
    int64s,
    lane_sum,
    load,
    splat,
    store,
)


def scratch_size(depth: int) -> int:
    """Floats for a block's sums and one strip unpacked to bfloat16."""
    return ROW_BLOCK * STRIP + depth * STRIP // 2


@kernel
def embed(op: Instruction, step: Step, row: int, scratch: Pointer) -> None:
    """Reads one output's weights from a matrix, so a tied head needs no second copy."""
    output = int64s(step.token_ids)[row] - op.first_output
    if not 0 <= output < op.num_outputs:
        return
    target = floats(op.target) + row * op.target_width
    if op.kernel:
        call_kernel(op.kernel, op.weights, output, address_of(scratch), 0, 0, 0)
        for k in range(op.size):
            target[int64s(op.input_order)[k] if op.input_order else k] = scratch[k]
    elif op.is_int8:
        int8.read_output(op, output, target)
    else:
        exact.read_output(op, output, target, scratch)


@kernel
def select(op: Instruction, step: Step, row: int) -> None:
    source = floats(op.source) + int64s(step.logit_rows)[row] * op.source_width
    for k in range(0, op.source_width, LANES):
        store(floats(op.target) + (row * op.target_width + k), load(source + k))


@kernel
def rms_norm(source: Pointer, weight: Pointer, target: Pointer, size: int, eps: float) -> None:
    """Reads and writes whole vectors: `source` and `weight` are padded with zeros."""
    squares = splat(0)
    for k in range(0, size, LANES):
        squares = fma(load(source + k), load(source + k), squares)
    mean = lane_sum(squares) / size
    # Overflow must surface as NaN. A scale of zero would hide it.
    scale = splat(1 / math.sqrt(mean + eps) if mean < np.inf else np.nan)
    for k in range(0, size, LANES):
        store(target + k, load(source + k) * scale * load(weight + k))


@kernel
def norm(op: Instruction, row: int) -> None:
    source = floats(op.source) + row * op.source_width
    target = floats(op.target) + row * op.target_width
    rms_norm(source, floats(op.weights), target, op.size, op.eps)


@kernel
def round_inputs(op: Instruction, row: int, scratch: Pointer) -> None:
    """Round the inputs of an int8 projection, after a norm if the instruction has one."""
    source = floats(op.source) + row * op.source_width
    size = op.source_width
    if op.weights:
        rms_norm(source, floats(op.weights), scratch, op.size, op.eps)
        source = scratch
        size = op.size
    int8.round_inputs(source, size, floats(op.target) + row * op.target_width, op.target_width)


@kernel
def quantize_inputs(op: Instruction, row: int, scratch: Pointer) -> None:
    """Prepare the inputs of a quantized projection, after a norm if the instruction has one."""
    source = floats(op.source) + row * op.source_width
    if op.weights:
        rms_norm(source, floats(op.weights), scratch, op.size, op.eps)
        source = scratch
    order = matrix_of(op, experts.expert_of(op, row) if op.groups else 0).input_order if op.matrices else 0
    if order:
        reordered = scratch + op.source_width
        for k in range(op.size):
            reordered[k] = source[int64s(order)[k]]
        source = reordered
    target = floats(op.target) + row * op.target_width
    quantized_inputs.prepare(source, op.size, op.span, target, scratch + 2 * op.source_width)


@inline
def count_projection_tasks(op: Instruction, num_rows: int) -> int:
    num_blocks = experts.count_possible_groups(op, num_rows) if op.groups else -(-num_rows // ROW_BLOCK)
    return int(op.num_strips * num_blocks)


@kernel
def project(op: Instruction, num_rows: int, task: int, sums: Pointer) -> None:
    own_task = experts.spread_task(op, num_rows, task) if op.groups else task
    if own_task < 0:
        return
    block, strip = divmod(own_task, op.num_strips)
    if op.groups:
        expert, first_row, count = experts.group_at(op, block)
    else:
        num_blocks = -(-num_rows // ROW_BLOCK)
        first_row = num_rows * block // num_blocks
        count = num_rows * (block + 1) // num_blocks - first_row
        expert = 0
    matrix = matrix_of(op, expert)
    first_output = strip * (LANES if op.op == Op.PROJECT_GATED else STRIP)
    if first_output >= matrix.num_outputs:
        return
    inputs = floats(op.source) + first_row * op.source_width
    if matrix.kernel:
        call_kernel(matrix.kernel, matrix.weights, strip, address_of(sums), count, address_of(inputs), op.source_width)
    elif matrix.is_int8:
        int8.multiply(matrix, inputs, count, strip, sums)
    else:
        exact.multiply(matrix, inputs, count, strip, sums, halves(sums + ROW_BLOCK * STRIP))
    for row in range(count):
        target = floats(op.target) + ((first_row + row) * op.target_width + matrix.first_output + first_output)
        _finish_row(op, matrix, strip, sums + row * STRIP, target)


@inline
def _finish_row(op: Instruction, matrix: Instruction, strip: int, sums: Pointer, target: Pointer) -> None:
    if matrix.bias:
        for k in range(0, STRIP, LANES):
            store(sums + k, load(sums + k) + load(floats(matrix.bias) + (strip * STRIP + k)))
    num_outputs = matrix.num_outputs - strip * STRIP
    if op.op == Op.PROJECT_GATED:
        store(target, activate(op, load(sums), load(sums + LANES)))
    elif num_outputs < STRIP:  # Another part's outputs may follow.
        for k in range(num_outputs):
            target[k] = sums[k] + target[k] if op.op == Op.PROJECT_ADD else sums[k]
    else:
        for k in range(0, STRIP, LANES):
            store(target + k, load(sums + k) + load(target + k) if op.op == Op.PROJECT_ADD else load(sums + k))
