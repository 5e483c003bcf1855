"""Kernels that treat each token alone: embedding, norm and projections.

A projection's task computes a strip of two panels (see `packing`) for a block of tokens. In a gated matrix
the two are the gate and the up projection of the same 16 outputs.
"""

import math

import numpy as np

from preheat_model.backends.cpu import int8
from preheat_model.backends.cpu.compiling import inline, kernel
from preheat_model.backends.cpu.packing import (
    LINES_PER_GROUP,
    STRIP,
    WORDS_PER_GROUP,
    corrections_of,
    panel_words,
    read_correction,
    scales_of,
    unpack_group,
)
from preheat_model.backends.cpu.program import Instruction, Model, Op, Step
from preheat_model.backends.cpu.tiles import (
    MAX_PACKED_ROWS,
    MAX_ROWS,
    panels_at_once,
    times_bfloat16,
    times_packed,
    times_packed_and_unpack,
)
from preheat_model.backends.cpu.vectors import (
    LANES,
    LOG2_E,
    Pointer,
    Vector,
    exp2,
    floats,
    fma,
    halves,
    int64s,
    lane_sum,
    load,
    maximum,
    splat,
    store,
)

ROW_BLOCK = 96  # the tokens of one task: their inputs stay in the cache while the strips pass
_PREFETCH_WORDS = 640


def scratch_size(depth: int) -> int:
    """Floats for a block's sums and one strip unpacked to bfloat16."""
    return ROW_BLOCK * STRIP + depth * STRIP // 2


@kernel
def embed(op: Instruction, step: Step, row: int, scratch: Pointer) -> None:
    """Reads one output's weights from a matrix, so a tied head needs no second copy."""
    token_id, target = int64s(step.token_ids)[row], floats(op.target) + row * op.target_width
    if op.scales:
        int8.read_output(op, token_id, target)
    else:
        _read_packed_output(op, token_id, target, scratch)


@inline
def _read_packed_output(op: Instruction, output: int, target: Pointer, scratch: Pointer) -> None:
    index, lane = divmod(output, LANES)
    depth = op.target_width
    panel = halves(op.weights) + index * panel_words(depth)
    scale = scales_of(panel, depth)[lane]
    for group in range(depth // LINES_PER_GROUP):
        unpack_group(panel + group * WORDS_PER_GROUP, scratch)
        for line in range(LINES_PER_GROUP):
            target[group * LINES_PER_GROUP + line] = scratch[line * LANES + lane] * scale
    for correction in corrections_of(panel, depth):
        k, its_lane, amount = read_correction(correction)
        if its_lane == lane:
            target[k] += amount * scale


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


@kernel
def round_inputs(op: Instruction, model: Model, row: int, scratch: Pointer) -> None:
    """For an int8 projection, after a norm if the instruction has one."""
    source = floats(op.source) + row * op.source_width
    size = op.source_width
    if op.weights:
        rms_norm(source, floats(op.weights), scratch, model.hidden_size, model.norm_eps)
        source, size = scratch, model.hidden_size
    int8.round_inputs(source, size, floats(op.target) + row * op.target_width, op.target_width)


@inline
def _count_strips(op: Instruction) -> int:
    return int(op.target_width // (LANES if op.op == Op.PROJECT_GATED else STRIP))


@inline
def count_projection_tasks(op: Instruction, num_rows: int) -> int:
    return int(_count_strips(op) * -(-num_rows // ROW_BLOCK))


@kernel
def project(op: Instruction, num_rows: int, task: int, sums: Pointer) -> None:
    block, strip = divmod(task, _count_strips(op))
    num_blocks = -(-num_rows // ROW_BLOCK)
    first_row = num_rows * block // num_blocks
    num_rows = num_rows * (block + 1) // num_blocks - first_row
    inputs = floats(op.source) + first_row * op.source_width
    if op.scales:
        int8.multiply(op, inputs, num_rows, strip, sums)
    else:
        _multiply_packed(op, inputs, num_rows, strip, sums)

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


@inline
def _multiply_packed(op: Instruction, inputs: Pointer, num_rows: int, strip: int, sums: Pointer) -> None:
    depth = op.source_width
    panels = halves(op.weights) + 2 * strip * panel_words(depth)
    _multiply(inputs, num_rows, depth, panels, sums)
    _correct(inputs, num_rows, depth, panels, sums)
    for index in range(2):
        scales = load(scales_of(panels + index * panel_words(depth), depth))
        for k in range(index * LANES, num_rows * STRIP, STRIP):
            store(sums + k, load(sums + k) * scales)


@kernel
def _multiply(inputs: Pointer, num_rows: int, depth: int, strip: Pointer, sums: Pointer) -> None:
    """sums[rows, STRIP] = inputs[rows, depth] times the strip."""
    size, unpacked = panel_words(depth), halves(sums + ROW_BLOCK * STRIP)
    if num_rows <= MAX_PACKED_ROWS:
        width, pace = panels_at_once(num_rows), WORDS_PER_GROUP // LINES_PER_GROUP
        for index in range(0, 2, width):
            panel, target = strip + index * size, sums + index * LANES
            ahead = panel + _PREFETCH_WORDS
            times_packed(num_rows, width, depth, inputs, depth, panel, size, target, STRIP, ahead, pace, unpacked)
        return
    # The first tile unpacks the weights for the others. Each fetches its share of the weights that come
    # next, so that memory is busy during all of them.
    lead = min(MAX_PACKED_ROWS, (num_rows + 1) // 2)
    others, width = -(-(num_rows - lead) // MAX_ROWS), panels_at_once(MAX_ROWS)
    pace = -(-WORDS_PER_GROUP // (LINES_PER_GROUP * (others + 1)))
    for index in range(0, 2, width):
        panel, target, ahead = strip + index * size, sums + index * LANES, strip + (index + width) * size
        times_packed_and_unpack(lead, width, depth, inputs, depth, panel, size, target, STRIP, ahead, pace, unpacked)
        for tile in range(others):
            row, stop = lead + (num_rows - lead) * tile // others, lead + (num_rows - lead) * (tile + 1) // others
            ahead = ahead + pace * depth
            times_bfloat16(
                stop - row, width, depth, inputs + row * depth, depth, unpacked, depth * LANES,
                target + row * STRIP, STRIP, ahead, pace,
            )  # fmt: skip


@inline
def _correct(inputs: Pointer, num_rows: int, depth: int, strip: Pointer, sums: Pointer) -> None:
    for index in range(2):
        for correction in corrections_of(strip + index * panel_words(depth), depth):
            k, lane, amount = read_correction(correction)
            for row in range(num_rows):
                sums[row * STRIP + index * LANES + lane] += inputs[row * depth + k] * amount


@inline
def _silu(x: Vector) -> Vector:
    power = maximum(splat(-126), x * splat(LOG2_E))
    return x / (splat(1) + exp2(splat(0) - power))
