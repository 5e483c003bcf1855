"""Projections with the checkpoint's own weights, in the layout of `packing`."""

from preheat_model.backends.cpu.compiling import inline, kernel
from preheat_model.backends.cpu.packing import (
    HIGH_WORDS,
    LINES_PER_GROUP,
    LOW_WORDS,
    STRIP,
    corrections_of,
    planes_of,
    read_correction,
    scales_of,
    unpack_group,
)
from preheat_model.backends.cpu.program import Instruction
from preheat_model.backends.cpu.tiles import (
    MAX_PACKED_ROWS,
    MAX_ROWS,
    PREFETCH_LINES,
    panels_at_once,
    times_bfloat16,
    times_packed,
    times_packed_and_unpack,
)
from preheat_model.backends.cpu.vectors import LANES, Pointer, halves, load, prefetch, store


@inline
def read_output(op: Instruction, output: int, target: Pointer, scratch: Pointer) -> None:
    panel, lane = divmod(output, LANES)
    lows, highs = planes_of(op.weights, op.plane_stride, panel, op.target_width)
    scale = scales_of(op.scales, panel)[lane]
    for first in range(0, op.target_width, LINES_PER_GROUP):
        unpack_group(lows + first * LOW_WORDS, highs + first * HIGH_WORDS, scratch)
        for line in range(LINES_PER_GROUP):
            target[first + line] = scratch[line * LANES + lane] * scale
    for correction in corrections_of(op.scales, panel):
        k, its_lane, amount = read_correction(correction)
        if its_lane == lane:
            target[k] += amount * scale


@inline
def multiply(op: Instruction, inputs: Pointer, num_rows: int, strip: int, sums: Pointer, unpacked: Pointer) -> None:
    """sums[rows, STRIP] = inputs[rows, depth] times the strip. `unpacked` is room for it in bfloat16."""
    width = panels_at_once(min(num_rows, MAX_ROWS))
    for k in range(0, 4 * LANES, LANES):  # This covers the footers of both panels.
        prefetch(halves(scales_of(op.scales, 2 * strip) + k))
    for side in range(0, 2, width):
        _multiply_panels(op, inputs, num_rows, 2 * strip + side, width, sums + side * LANES, unpacked)
    for side in range(2):
        _correct_and_scale(op, inputs, num_rows, 2 * strip + side, sums + side * LANES)


@kernel
def _multiply_panels(
    op: Instruction, inputs: Pointer, num_rows: int, panel: int, width: int, sums: Pointer, unpacked: Pointer
) -> None:
    depth = op.source_width
    side = op.plane_stride
    lows, highs = planes_of(op.weights, side, panel, depth)
    ahead = lows + PREFETCH_LINES * LOW_WORDS
    if num_rows <= MAX_PACKED_ROWS:
        times_packed(num_rows, width, depth, inputs, depth, lows, side, sums, STRIP, ahead, LOW_WORDS, highs, unpacked)
        return
    # The first tile unpacks the weights for the others, which have nothing to prefetch.
    lead = min(MAX_PACKED_ROWS, (num_rows + 1) // 2)
    times_packed_and_unpack(
        lead, width, depth, inputs, depth, lows, side, sums, STRIP, ahead, LOW_WORDS, highs, unpacked
    )
    others = -(-(num_rows - lead) // MAX_ROWS)
    for tile in range(others):
        row = lead + (num_rows - lead) * tile // others
        stop = lead + (num_rows - lead) * (tile + 1) // others
        times_bfloat16(
            stop - row, width, depth, inputs + row * depth, depth, unpacked, depth * LANES,
            sums + row * STRIP, STRIP, unpacked, 0,
        )  # fmt: skip


@inline
def _correct_and_scale(op: Instruction, inputs: Pointer, num_rows: int, panel: int, sums: Pointer) -> None:
    for correction in corrections_of(op.scales, panel):
        k, lane, amount = read_correction(correction)
        for row in range(num_rows):
            sums[row * STRIP + lane] += inputs[row * op.source_width + k] * amount
    for k in range(0, num_rows * STRIP, STRIP):
        store(sums + k, load(sums + k) * load(scales_of(op.scales, panel)))
