"""Kernels that treat each number of a row alone. The rows' padding is computed too, and stays finite."""

from numba import float32

from preheat_model.backends.cpu.compiling import inline, kernel
from preheat_model.backends.cpu.program import Instruction, Op
from preheat_model.backends.cpu.vectors import LANES, LOG2_E, Vector, exp2, floats, fma, load, maximum, splat, store


@inline
def _at_most(values: Vector, limit: float) -> Vector:
    """Clamp the values to the limit. A NaN stays NaN."""
    return splat(0) - maximum(splat(-limit), splat(0) - values)


@inline
def _one_plus_exp2_of_minus(powers: Vector) -> Vector:
    return splat(1) + exp2(splat(0) - maximum(splat(-126), powers))


@inline
def activate(op: Instruction, gates: Vector, ups: Vector) -> Vector:
    """See `Activation`."""
    if op.limit:
        gates = _at_most(gates, float32(op.limit))
        ups = maximum(splat(-op.limit), _at_most(ups, float32(op.limit)))
    slopes = splat(op.slope * LOG2_E)
    if op.cubic:
        slopes = fma(gates * gates, splat(op.cubic * LOG2_E), slopes)
    numerators = splat(1) if op.is_sigmoid_alone else gates
    return numerators / _one_plus_exp2_of_minus(gates * slopes) * (ups + splat(op.up_offset))


@kernel
def compute_row(op: Instruction, row: int) -> None:
    source = floats(op.source) + row * op.source_width
    other = floats(op.other) + row * op.other_width
    target = floats(op.target) + row * op.target_width
    factor = splat(op.factor)
    for k in range(0, op.target_width, LANES):
        values = load(source + k)
        if op.op == Op.ADD:
            values = fma(load(other + k), factor, values)
        elif op.op == Op.SCALE:
            values = values * factor
        elif op.op == Op.GATE:
            values = activate(op, values, load(other + k))
        else:
            # The cap, as tanh(x) = 2 * sigmoid(2x) - 1. The last term keeps an overflow from passing for the limit.
            sigmoids = splat(1) / _one_plus_exp2_of_minus(values * splat(2 * LOG2_E / op.factor))
            values = (sigmoids + sigmoids - splat(1)) * factor + (values - values)
        store(target + k, values)
