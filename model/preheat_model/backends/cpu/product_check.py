"""Compares a format's kernels with the expanded weights, on inputs that rounding to 8 bits does not change.

A whole model's logits move so much with that rounding that a small fault could hide in them. Here none can.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from preheat_model.backends.base import Backend
from preheat_model.backends.cpu.quantized.layout import LARGEST_INPUT, Format
from preheat_model.backends.cpu.quantized.matmul import TILE_ROWS
from preheat_model.backends.operands import Rows
from preheat_model.batch import Batch, Chunk, pages_for
from preheat_model.quantized import Quantized, Weight

_NUM_ROWS = 2 * TILE_ROWS  # Each count up to this has its own machine code.


def row_runner(backend: Backend, table: Weight, weight: Weight | None = None) -> Callable[[Sequence[int]], Tensor]:
    """A function from the numbers of some rows of the table to those rows, or to their product with the weight."""
    matrices = [backend.load_matrix(each) for each in (table, weight) if each is not None]
    width = table.shape[1] if weight is None else len(weight)
    pages = range(pages_for(backend.max_logit_rows))
    backend.allocate(len(pages), backend.max_logit_rows)

    def compute() -> Rows:
        rows = backend.keep_logit_rows(backend.embed(matrices[0]))
        return rows if weight is None else backend.project(rows, matrices[1])

    def run(rows: Sequence[int]) -> Tensor:
        batch = Batch.of([Chunk(0, len(rows), pages, len(rows))])
        return backend.run(compute, batch, np.array(rows))[:, :width].clone()

    return run


def product_error(backend: Backend, weight: Quantized) -> float:
    """The largest, in standard deviations of the products. The back end must be new."""
    inputs = _inputs_for(weight)
    expected = inputs.double() @ weight.expand().double().T
    run = row_runner(backend, inputs, weight)
    errors = torch.cat([run(range(count)) - expected[:count] for count in range(1, _NUM_ROWS + 1)])
    relative = errors.abs() / expected.std().clamp(min=1e-30)
    return float(relative.nan_to_num(torch.inf).where(expected.isfinite().all(), 0).max())


def _inputs_for(weight: Quantized) -> Tensor:
    """Each span is integers that include the largest, times a power of two of its own."""
    generator = torch.Generator().manual_seed(0)
    depth = weight.shape[1]
    span = Format.of(weight).span
    shape = (_NUM_ROWS, -(-depth // span))
    integers = torch.randint(-LARGEST_INPUT, LARGEST_INPUT, (*shape, span), generator=generator)
    integers[..., 0] = LARGEST_INPUT
    inputs = (integers * 2.0 ** torch.randint(3, (*shape, 1), generator=generator)).flatten(1)[:, :depth]
    if weight.input_order is None:
        return inputs
    return inputs[:, weight.input_order.argsort()]
