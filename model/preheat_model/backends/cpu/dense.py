"""Kernels that treat each token alone: embedding, norm and projections.

A projection's task computes a strip of two panels, of 16 outputs each, for a block of tokens. In a gated matrix
the two are the gate and the up projection of the same outputs. The product itself is in `exact` or `int8`.
"""

import math

import numpy as np

from preheat_model.backends.cpu import exact, experts, int8
from preheat_model.backends.cpu.compiling import inline, kernel
from preheat_model.backends.cpu.elementwise import activate
from preheat_model.backends.cpu.packing import STRIP
from preheat_model.backends.cpu.program import ROW_BLOCK, Instruction, Op, Step, matrix_of
from preheat_model.backends.cpu.vectors import (
    LANES,
    Pointer,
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
    token_id = int64s(step.token_ids)[row]
    target = floats(op.target) + row * op.target_width
    if op.is_int8:
        int8.read_output(op, token_id, target)
    else:
        exact.read_output(op, token_id, target, scratch)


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


@inline
def _count_strips(op: Instruction) -> int:
    return int(op.target_width // (LANES if op.op == Op.PROJECT_GATED else STRIP))


@inline
def count_projection_tasks(op: Instruction, num_rows: int) -> int:
    num_blocks = experts.count_possible_groups(op, num_rows) if op.matrices else -(-num_rows // ROW_BLOCK)
    return int(_count_strips(op) * num_blocks)


@kernel
def project(op: Instruction, num_rows: int, task: int, sums: Pointer) -> None:
    block, strip = divmod(task, _count_strips(op))
    if op.matrices:
        expert, first_row, count = experts.group_at(op, block)
        matrix = matrix_of(op, expert)
    else:
        num_blocks = -(-num_rows // ROW_BLOCK)
        first_row = num_rows * block // num_blocks
        count = num_rows * (block + 1) // num_blocks - first_row
        matrix = op
    if count == 0:
        return
    inputs = floats(op.source) + first_row * op.source_width
    if matrix.is_int8:
        int8.multiply(matrix, inputs, count, strip, sums)
    else:
        exact.multiply(matrix, inputs, count, strip, sums, halves(sums + ROW_BLOCK * STRIP))

    for row in range(count):
        first = load(sums + row * STRIP)
        second = load(sums + (row * STRIP + LANES))
        if matrix.bias:
            bias = floats(matrix.bias) + strip * STRIP
            first = first + load(bias)
            second = second + load(bias + LANES)
        target = floats(op.target) + (first_row + row) * op.target_width
        if op.op == Op.PROJECT_GATED:
            store(target + strip * LANES, activate(op, first, second))
            continue
        target = target + strip * STRIP
        if op.op == Op.PROJECT_ADD:
            first = first + load(target)
            second = second + load(target + LANES)
        store(target, first)
        store(target + LANES, second)
