"""Reads a matrix's weights, as floats or as int8 with their scales."""

import triton
import triton.language as tl
from torch import Tensor

from preheat_model.backends.operands import Matrix
from preheat_model.backends.quantization import GROUP

_GROUP = tl.constexpr(GROUP)


@triton.jit
def load_stored(
    weight: tl.tensor, row: tl.tensor, live: tl.tensor, start: tl.tensor, depth: tl.constexpr, block_depth: tl.constexpr
) -> tl.tensor:
    """[rows, block_depth] from input `start` on, and zero past the matrix's edges."""
    length: tl.constexpr = (depth + _GROUP - 1) // _GROUP * _GROUP if weight.dtype.element_ty == tl.int8 else depth
    k = start + tl.arange(0, block_depth)[None, :]
    return tl.load(weight + row[:, None].to(tl.int64) * length + k, mask=live[:, None] & (k < length), other=0)


@triton.jit
def load_scales(
    scales: tl.tensor, row: tl.tensor, live: tl.tensor, start: tl.tensor, depth: tl.constexpr, block_depth: tl.constexpr
) -> tl.tensor:
    """[rows, groups], for the same weights."""
    return load_stored(scales, row, live, start // _GROUP, (depth + _GROUP - 1) // _GROUP, block_depth // _GROUP)


@triton.jit
def in_groups(values: tl.tensor) -> tl.tensor:
    return tl.reshape(values, values.shape[0], values.shape[1] // _GROUP, _GROUP)


@triton.jit
def widen(values: tl.tensor) -> tl.tensor:
    """To float32. A GPU converts bytes barely as fast as it reads them, so they go into a float's low bits instead."""
    if values.dtype == tl.int8:
        bits = values.to(tl.uint8, bitcast=True).to(tl.int32) ^ 0x4B000080  # those of 2**23 + 128 + the value
        values = bits.to(tl.float32, bitcast=True) - (2.0**23 + 128)
    return values.to(tl.float32)


@triton.jit
def sum_products(weights: tl.tensor, factors: tl.tensor, inputs: tl.tensor) -> tl.tensor:
    """For each row of stored weights, which have their scales in `factors` if they are int8."""
    terms = widen(weights) * inputs
    if factors is not None:
        terms = tl.sum(in_groups(terms), 2) * factors.to(tl.float32)
    return tl.sum(terms, 1)


@triton.jit
def load_weights(
    weight: tl.tensor,
    scales: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    start: tl.tensor,
    depth: tl.constexpr,
    block_depth: tl.constexpr,
) -> tl.tensor:
    weights = load_stored(weight, row, live, start, depth, block_depth)
    if scales is not None:
        factors = load_scales(scales, row, live, start, depth, block_depth).to(tl.float32)
        weights = tl.reshape(in_groups(widen(weights)) * factors[:, :, None], row.shape[0], block_depth)
    return weights


@triton.jit
def _embed_kernel(
    token_ids: tl.tensor,
    drawn: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    depth: tl.constexpr,
    block_depth: tl.constexpr,
) -> None:
    token, k = tl.program_id(0) + tl.arange(0, 1), tl.arange(0, block_depth)[None, :]
    given = tl.load(token_ids + token)
    token_id = tl.where(given < 0, tl.load(drawn + ~given, mask=given < 0, other=0), given)
    row = load_weights(weight, scales, token_id, token >= 0, 0, depth, block_depth)
    tl.store(out + token[:, None].to(tl.int64) * depth + k, row, mask=k < depth)


def embed(table: Matrix, token_ids: Tensor, drawn: Tensor, out: Tensor) -> Tensor:
    """A step's first kernel. Its launch is an ordinary one, so all later kernels find earlier steps complete."""
    depth = out.shape[1]
    _embed_kernel[(len(out),)](token_ids, drawn, table.weight, table.scales, out, depth, padded_depth(depth))
    return out


@triton.jit
def _expand_kernel(
    weight: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    width: tl.constexpr,
    depth: tl.constexpr,
    block_rows: tl.constexpr,
    block_depth: tl.constexpr,
) -> None:
    row, start = tl.program_id(0) * block_rows + tl.arange(0, block_rows), tl.program_id(1) * block_depth
    live, k = row < width, start + tl.arange(0, block_depth)[None, :]
    weights = load_weights(weight, scales, row, live, start, depth, block_depth)
    tl.store(out + row[:, None].to(tl.int64) * depth + k, weights, mask=live[:, None] & (k < depth))


def as_floats(matrix: Matrix, inputs: Tensor) -> Tensor:
    """The weights as [outputs, inputs], in the type of `inputs`."""
    if matrix.scales is None:
        return matrix.weight
    width, depth, block_rows, block_depth = len(matrix.weight), inputs.shape[1], 32, 128
    out = inputs.new_empty(width, depth)
    _expand_kernel[triton.cdiv(width, block_rows), triton.cdiv(depth, block_depth)](
        matrix.weight, matrix.scales, out, width, depth, block_rows, block_depth
    )
    return out


def padded_depth(depth: int) -> int:
    return max(GROUP, 1 << (depth - 1).bit_length())
