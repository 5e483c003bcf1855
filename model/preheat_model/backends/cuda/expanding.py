"""Writes rows of a matrix out as floats: those of a step's tokens, or all of them for cuBLAS."""

import triton
import triton.language as tl
from torch import Tensor

from preheat_model.backends.cuda.codes import operands_of
from preheat_model.backends.cuda.weights import input_of, load_stored, padded_depth, widen
from preheat_model.backends.operands import Matrix


@triton.jit
def _embed_kernel(
    token_ids: tl.tensor,
    drawn: tl.tensor,
    planes: tl.tuple,
    form: tl.constexpr,
    out: tl.tensor,
    depth: tl.constexpr,
    block_depth: tl.constexpr,
) -> None:
    token = tl.program_id(0) + tl.arange(0, 1)
    k = tl.arange(0, block_depth)[None, :]
    given = tl.load(token_ids + token)
    token_id = tl.where(given < 0, tl.load(drawn + ~given, mask=given < 0, other=0), given)
    row = widen(load_stored(planes, form, token_id, token >= 0, 0, depth, block_depth), form)
    tl.store(out + token[:, None].to(tl.int64) * depth + input_of(planes, 0, k, depth), row, mask=k < depth)


def embed(table: Matrix, token_ids: Tensor, drawn: Tensor, out: Tensor) -> Tensor:
    """A step's first kernel. Its launch is an ordinary one, so all later kernels find earlier steps complete."""
    depth = out.shape[1]
    _embed_kernel[(len(out),)](token_ids, drawn, *operands_of(table), out, depth, padded_depth(depth))
    return out


@triton.jit
def _expand_kernel(
    planes: tl.tuple,
    form: tl.constexpr,
    out: tl.tensor,
    width: tl.constexpr,
    depth: tl.constexpr,
    block_rows: tl.constexpr,
    block_depth: tl.constexpr,
) -> None:
    row = tl.program_id(0) * block_rows + tl.arange(0, block_rows)
    start = tl.program_id(1) * block_depth
    live = row < width
    k = start + tl.arange(0, block_depth)[None, :]
    weights = widen(load_stored(planes, form, row, live, start, depth, block_depth), form)
    at = out + row[:, None].to(tl.int64) * depth + input_of(planes, 0, k, depth)
    tl.store(at, weights, mask=live[:, None] & (k < depth))


def as_floats(matrix: Matrix, inputs: Tensor) -> Tensor:
    """The weights as [outputs, inputs], in the type of `inputs`."""
    planes, form = operands_of(matrix)
    if form is None:
        return planes.words
    out = inputs.new_empty(matrix.num_outputs, matrix.num_inputs)
    block_rows = 16
    block_depth = 256
    grid = (triton.cdiv(matrix.num_outputs, block_rows), triton.cdiv(matrix.num_inputs, block_depth))
    _expand_kernel[grid](planes, form, out, *out.shape, block_rows, block_depth)
    return out
