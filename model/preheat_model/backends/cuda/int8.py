"""Products of several tokens with int8 weights. Activations keep their precision."""

import triton
import triton.language as tl
from torch import Tensor

from preheat_model.backends.base import Matrix
from preheat_model.backends.cuda.dense import load_weights

MAX_FUSED_TOKENS = 256
"""Past this a product is bound by arithmetic, so the weights are expanded once and left to cuBLAS."""

_BLOCK_ROWS, _BLOCK_DEPTH = 32, 128


@triton.jit(do_not_specialize=["num_tokens"])
def _int8_product_kernel(
    inputs: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    scales: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    num_tokens: int,
    width: tl.constexpr,
    depth: tl.constexpr,
    block_tokens: tl.constexpr,
    block_rows: tl.constexpr,
    block_depth: tl.constexpr,
) -> None:
    # Programs that read the same weights are neighbours, so all but the first find them in the cache.
    token = (tl.program_id(0) * block_tokens + tl.arange(0, block_tokens))[:, None]
    row = tl.program_id(1) * block_rows + tl.arange(0, block_rows)
    live, sums = row < width, tl.zeros([block_tokens, block_rows], tl.float32)
    for start in range(0, depth, block_depth):
        k = start + tl.arange(0, block_depth)[None, :]
        x = tl.load(inputs + token * depth + k, mask=(token < num_tokens) & (k < depth), other=0.0)
        weights = load_weights(weight, scales, row, live, start, depth, block_depth).to(x.dtype)
        sums = tl.dot(x, tl.trans(weights), sums, input_precision="ieee")
    place, stored = token * width + row[None, :], (token < num_tokens) & live[None, :]
    if bias is not None:
        sums += tl.load(bias + row, mask=live, other=0.0).to(tl.float32)[None, :]
    if residual is not None:
        sums += tl.load(residual + place, mask=stored, other=0.0).to(tl.float32)
    tl.store(out + place, sums, mask=stored)


def project(inputs: Tensor, matrix: Matrix, residual: Tensor | None) -> Tensor:
    (num_tokens, depth), width = inputs.shape, len(matrix.weight)
    out, block_tokens = inputs.new_empty(num_tokens, width), 16 if num_tokens <= 16 else 64
    _int8_product_kernel[triton.cdiv(num_tokens, block_tokens), triton.cdiv(width, _BLOCK_ROWS)](
        inputs, *matrix, residual, out, num_tokens, width, depth, block_tokens, _BLOCK_ROWS, _BLOCK_DEPTH,
        num_warps=4, num_stages=4,
    )  # fmt: skip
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


def expand(matrix: Matrix, inputs: Tensor) -> Tensor:
    """The weights as [outputs, inputs], in the type of `inputs`."""
    width, depth = len(matrix.weight), inputs.shape[1]
    out = inputs.new_empty(width, depth)
    _expand_kernel[triton.cdiv(width, _BLOCK_ROWS), triton.cdiv(depth, _BLOCK_DEPTH)](
        matrix.weight, matrix.scales, out, width, depth, _BLOCK_ROWS, _BLOCK_DEPTH
    )
    return out
