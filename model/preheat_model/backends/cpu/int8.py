"""Projections with int8 weights: their layout, the rounding of their inputs, and the product.

Inputs are rounded to 16 bits, with one scale for each token. On AVX2 that is as fast as 8 bits would be, and it
leaves room for outliers. A row of inputs is its integers, then its scale in a vector of its own.
"""

from concurrent.futures import ThreadPoolExecutor

import torch
from numba import float32
from torch import Tensor
from torch.nn import functional

from preheat_model.backends.cpu.arena import Arena
from preheat_model.backends.cpu.compiling import inline, kernel
from preheat_model.backends.cpu.dots import (
    INPUTS_PER_LANE,
    LARGEST_INPUT,
    LINE_BYTES,
    LINE_INPUTS,
    MAX_INT8_ROWS,
    PLANES,
    store_inputs,
    times_int8,
)
from preheat_model.backends.cpu.packing import STRIP
from preheat_model.backends.cpu.program import Instruction
from preheat_model.backends.cpu.vectors import (
    LANES,
    Pointer,
    from_bfloat16,
    halves,
    lane_max,
    lane_sum,
    load,
    maximum,
    prefetch,
    signed_bytes,
    splat,
    store,
)
from preheat_model.backends.quantization import GROUP, count_groups, quantize

_GROUP_BYTES = GROUP * LANES // PLANES  # This is a group's size in each plane of one panel.
_PREFETCH_BYTES = 768
_WEIGHTS_PER_JOB = 1 << 18  # These are few enough to be quantized within a core's cache.
_SMALLEST_PEAK = 2.0**-100


def arrange(weight: Tensor, arena: Arena, num_threads: int) -> tuple[Tensor, Tensor]:
    """[outputs, inputs] to values [planes, panels, bytes] and scales [panels, groups * LANES], in whole strips."""
    if excess := -len(weight) % STRIP:
        weight = functional.pad(weight, (0, 0, 0, excess))
    num_panels = len(weight) // LANES
    num_groups = count_groups(weight.shape[1])
    planes = arena.take([PLANES, num_panels, num_groups * _GROUP_BYTES], torch.int8)
    scales = arena.take([num_panels, num_groups * LANES], torch.bfloat16)
    step = 1 + _WEIGHTS_PER_JOB // (LANES * weight.shape[1])
    with ThreadPoolExecutor(num_threads) as pool:
        list(pool.map(_fill_panels, weight.split(step * LANES), planes.split(step, dim=1), scales.split(step)))
    return planes, scales


@torch.inference_mode()  # The mode belongs to a thread, and tensors made in it cannot be written outside it.
def _fill_panels(weight: Tensor, planes: Tensor, panel_scales: Tensor) -> None:
    values, scales = quantize(weight)
    lane = torch.int16 if INPUTS_PER_LANE == 2 else torch.int32  # A lane's inputs stay side by side.
    lines = values.view(lane).view(len(panel_scales), LANES, -1, PLANES, LINE_INPUTS // INPUTS_PER_LANE)
    lines = lines.permute(3, 0, 2, 4, 1)
    planes.view(lane).view(lines.shape).copy_(lines)
    panel_scales.copy_(scales.view(len(panel_scales), 2, LANES // 2, -1).permute(0, 3, 2, 1).flatten(1))


def input_width(depth: int) -> int:
    """The size of a row of inputs, counted in floats."""
    return count_groups(depth) * GROUP // 2 + LANES


@kernel
def round_inputs(source: Pointer, size: int, target: Pointer, width: int) -> None:
    peaks = splat(_SMALLEST_PEAK)
    flaws = splat(0)
    for k in range(0, size, LANES):
        values = load(source + k)
        peaks = maximum(maximum(values, splat(0) - values), peaks)
        flaws = flaws + (values - values)  # Integers cannot hold NaN or infinity, so the scale carries them.
    peak = lane_max(peaks)
    factor = splat(float32(LARGEST_INPUT) / peak)
    for k in range(0, size, LANES):
        store_inputs(halves(target) + k, load(source + k) * factor)
    target[width - LANES] = peak / float32(LARGEST_INPUT) + lane_sum(flaws)


@kernel
def read_output(op: Instruction, output: int, target: Pointer) -> None:
    index, lane = divmod(output, LANES)
    num_groups = -(-op.target_width // GROUP)
    panel = signed_bytes(op.weights) + (index * num_groups * _GROUP_BYTES + lane * INPUTS_PER_LANE)
    scales = halves(op.scales) + (index * num_groups * LANES + lane % 8 * 2 + lane // 8)
    for k in range(op.target_width):
        line, place = divmod(k, LINE_INPUTS)
        place = place // INPUTS_PER_LANE * INPUTS_PER_LANE * LANES + place % INPUTS_PER_LANE
        value = panel[line % PLANES * op.plane_stride + line // PLANES * LINE_BYTES + place]
        target[k] = float32(value) * from_bfloat16(scales[k // GROUP * LANES])


@inline
def multiply(op: Instruction, inputs: Pointer, num_rows: int, strip: int, sums: Pointer) -> None:
    """sums[rows, STRIP] = the rows of inputs times the strip."""
    width = op.source_width
    num_groups = (width - LANES) * 2 // GROUP
    num_tiles = -(-num_rows // MAX_INT8_ROWS)
    size = num_groups * _GROUP_BYTES
    pace = -(-LINE_BYTES // num_tiles)
    for index in range(2 * strip, 2 * strip + 2):
        panel = signed_bytes(op.weights) + index * size
        scales = halves(op.scales) + index * num_groups * LANES
        for k in range(0, num_groups * LANES, 2 * LANES):
            prefetch(scales + (num_groups * LANES + k))
        # Each of several tiles fetches its share of the next panel, so that memory is busy during all of them.
        ahead = panel + (size if num_tiles > 1 else _PREFETCH_BYTES)
        for tile in range(num_tiles):
            row = num_rows * tile // num_tiles
            stop = num_rows * (tile + 1) // num_tiles
            times_int8(
                stop - row, num_groups, halves(inputs + row * width), 2 * width, panel, op.plane_stride, scales,
                sums + (row * STRIP + index % 2 * LANES), STRIP, ahead + size * tile // num_tiles, pace,
            )  # fmt: skip
    for row in range(num_rows):
        scale = splat(inputs[(row + 1) * width - LANES])
        for k in range(row * STRIP, (row + 1) * STRIP, LANES):
            store(sums + k, load(sums + k) * scale)
