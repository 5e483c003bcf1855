"""Kernels that treat each token alone: embedding, norm and projections.

A matrix is stored as panels of 16 outputs, [panels, inputs, 16] in bfloat16. A task computes a strip of
two panels. In a gated matrix these are the gate and the up projection of the same 16 outputs.
"""

import math

import numpy as np

from preheat_model.backends.cpu.program import Instruction, Model, Op, Step
from preheat_model.backends.cpu.tiles import MAX_ROWS, panels_at_once, times_weights
from preheat_model.backends.cpu.vectors import (
    LANES,
    LOG2_E,
    Pointer,
    Vector,
    exp2,
    floats,
    fma,
    from_bfloat16,
    halves,
    inline,
    int64s,
    kernel,
    lane_sum,
    load,
    maximum,
    splat,
    store,
)

STRIP = 2 * LANES
ROW_BLOCK = 96  # the tokens of one task: their inputs stay in the cache while the strips pass
SCRATCH_SIZE = ROW_BLOCK * STRIP
_PREFETCH_DISTANCE = 1024  # weights


@kernel
def embed(op: Instruction, step: Step, row: int) -> None:
    """Reads one column of a packed matrix, so a tied head needs no second copy."""
    panel, lane = divmod(int64s(step.token_ids)[row], LANES)
    place = lane % (LANES // 2) * 2 + lane // (LANES // 2)
    column = halves(op.weights) + (panel * op.target_width * LANES + place)
    target = floats(op.target) + row * op.target_width
    for k in range(op.target_width):
        target[k] = from_bfloat16(column[k * LANES])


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
def norm(op: Instruction, model: Model, row: int) -> None:
    source, target = floats(op.source) + row * op.source_width, floats(op.target) + row * op.target_width
    rms_norm(source, floats(op.weights), target, model.hidden_size, model.norm_eps)


@inline
def _count_strips(op: Instruction) -> int:
    return int(op.target_width // (LANES if op.op == Op.PROJECT_GATED else STRIP))


@inline
def count_projection_tasks(op: Instruction, num_rows: int) -> int:
    return _count_strips(op) * -(-num_rows // ROW_BLOCK)


@kernel
def project(op: Instruction, num_rows: int, task: int, sums: Pointer) -> None:
    block, strip = divmod(task, _count_strips(op))
    num_blocks = -(-num_rows // ROW_BLOCK)
    first_row = num_rows * block // num_blocks
    num_rows = num_rows * (block + 1) // num_blocks - first_row
    depth = op.source_width
    _multiply(floats(op.source) + first_row * depth, num_rows, depth, halves(op.weights) + strip * STRIP * depth, sums)

    for row in range(num_rows):
        first, second = load(sums + row * STRIP), load(sums + (row * STRIP + LANES))
        if op.extra:
            bias = floats(op.extra) + strip * STRIP
            first, second = first + load(bias), second + load(bias + LANES)
        target = floats(op.target) + (first_row + row) * op.target_width
        if op.op == Op.PROJECT_GATED:
            store(target + strip * LANES, _silu(first) * second)
            continue
        target = target + strip * STRIP
        if op.op == Op.PROJECT_ADD:
            first, second = first + load(target), second + load(target + LANES)
        store(target, first)
        store(target + LANES, second)


@kernel
def _multiply(inputs: Pointer, num_rows: int, depth: int, strip: Pointer, sums: Pointer) -> None:
    """sums[rows, STRIP] = inputs[rows, depth] times the strip."""
    panel_size = depth * LANES
    num_tiles = -(-num_rows // MAX_ROWS)
    num_panels = panels_at_once(-(-num_rows // num_tiles))
    # With several tiles, each fetches its share of the next panel, so memory is busy during all of them.
    distance = _PREFETCH_DISTANCE if num_tiles == 1 else num_panels * panel_size
    pace = -(-LANES // num_tiles)
    for index in range(0, 2, num_panels):
        panel = strip + index * panel_size
        for tile in range(num_tiles):
            row, stop = num_rows * tile // num_tiles, num_rows * (tile + 1) // num_tiles
            source, target = inputs + row * depth, sums + (row * STRIP + index * LANES)
            ahead = panel + (distance + panel_size * tile // num_tiles)
            times_weights(stop - row, num_panels, depth, source, depth, panel, panel_size, target, STRIP, ahead, pace)


@inline
def _silu(x: Vector) -> Vector:
    power = maximum(splat(-126), x * splat(LOG2_E))
    return x / (splat(1) + exp2(splat(0) - power))
