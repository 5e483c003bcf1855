"""Which rows of a matrix a program takes, and what becomes of their sums: the bias, the gate and the residual."""

import triton
import triton.language as tl

from preheat_model.backends.cuda.pointwise import activate


@triton.jit
def own_rows(
    block: tl.tensor, width: tl.constexpr, activation: tl.constexpr, block_rows: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A block's rows of the matrix, and which of them exist. Under a gate, its rows and the up rows alternate."""
    row = block * block_rows + tl.arange(0, block_rows)
    if activation is not None:
        live = row < 2 * width
        row = row // 2 + row % 2 * width
    else:
        live = row < width
    return row, live


@triton.jit
def finish(
    sums: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    block: tl.tensor,
    token: tl.tensor,
    num_tokens: tl.tensor,
    width: tl.constexpr,
    activation: tl.constexpr,
) -> None:
    """`sums` is [tokens, the block's rows]."""
    if bias is not None:
        row, live = own_rows(block, width, activation, sums.shape[1])
        sums += tl.load(bias + row, mask=live, other=0.0).to(tl.float32)[None, :]
    if activation is not None:
        gates, ups = tl.split(tl.reshape(sums, sums.shape[0], sums.shape[1] // 2, 2))
        sums = activate(gates, ups, activation)
    column = block * sums.shape[1] + tl.arange(0, sums.shape[1])[None, :]
    place = token * width + column
    stored = (token < num_tokens) & (column < width)
    if residual is not None:
        sums += tl.load(residual + place, mask=stored, other=0.0).to(tl.float32)
    tl.store(out + place, sums, mask=stored)
