"""Kernels that treat each token alone. They compute in float32, whatever the tensors hold."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from preheat_model.backends.base import Matrix
from preheat_model.backends.quantization import GROUP

_BYTES_PER_PROGRAM = 16384
_GROUP = tl.constexpr(GROUP)


@triton.jit
def _normed(row: tl.tensor, weight: tl.tensor, eps: float, size: tl.constexpr) -> tl.tensor:
    return row * tl.rsqrt(tl.sum(row * row, 0) / size + eps) * weight.to(tl.float32)


@triton.jit
def _silu(x: tl.tensor) -> tl.tensor:
    return x * tl.sigmoid(x)


@triton.jit
def _norm_kernel(
    hidden: tl.tensor, weight: tl.tensor, out: tl.tensor, eps: float, size: tl.constexpr, block: tl.constexpr
) -> None:
    k, start = tl.arange(0, block), tl.program_id(0).to(tl.int64) * size
    row = tl.load(hidden + start + k, mask=k < size, other=0.0).to(tl.float32)
    tl.store(out + start + k, _normed(row, tl.load(weight + k, mask=k < size, other=0.0), eps, size), mask=k < size)


def rms_norm(hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
    out, size = torch.empty_like(hidden), hidden.shape[1]
    _norm_kernel[(len(hidden),)](hidden, weight, out, eps, size, triton.next_power_of_2(size))
    return out


@triton.jit
def _gate_kernel(gate_up: tl.tensor, out: tl.tensor, size: tl.constexpr, block: tl.constexpr) -> None:
    row, k = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    gate = tl.load(gate_up + 2 * row * size + k, mask=k < size, other=0.0).to(tl.float32)
    up = tl.load(gate_up + (2 * row + 1) * size + k, mask=k < size, other=0.0).to(tl.float32)
    tl.store(out + row * size + k, _silu(gate) * up, mask=k < size)


def apply_gate(gate_up: Tensor) -> Tensor:
    size, block = gate_up.shape[1] // 2, 1024
    out = gate_up.new_empty(len(gate_up), size)
    _gate_kernel[len(out), triton.cdiv(size, block)](gate_up, out, size, block)
    return out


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
    """[rows, block_depth] in float32, from input `start` on, and zero past the matrix's edges."""
    row, live = row[:, None].to(tl.int64), live[:, None]
    if scales is None:
        k = start + tl.arange(0, block_depth)[None, :]
        weights = tl.load(weight + row * depth + k, mask=live & (k < depth), other=0.0).to(tl.float32)
    else:
        num_groups: tl.constexpr = (depth + _GROUP - 1) // _GROUP
        group = start // _GROUP + tl.arange(0, block_depth // _GROUP)[None, :]
        place, stored = row * num_groups + group, live & (group < num_groups)
        at = weight + place[:, :, None] * _GROUP + tl.arange(0, _GROUP)[None, None, :]
        values = tl.load(at, mask=stored[:, :, None], other=0).to(tl.float32)
        values *= tl.load(scales + place, mask=stored, other=0.0).to(tl.float32)[:, :, None]
        weights = tl.reshape(values, row.shape[0], block_depth)
    return weights


@triton.jit
def _dot_rows(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    scales: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    depth: tl.constexpr,
) -> tl.tensor:
    sums = tl.sum(load_weights(weight, scales, row, live, 0, depth, x.shape[0]) * x[None, :], 1)
    if bias is not None:
        sums += tl.load(bias + row, mask=live, other=0.0).to(tl.float32)
    return sums


@triton.jit
def _one_token_kernel(
    inputs: tl.tensor,
    norm: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    scales: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    eps: float,
    width: tl.constexpr,
    depth: tl.constexpr,
    gated: tl.constexpr,
    block_rows: tl.constexpr,
    block_depth: tl.constexpr,
) -> None:
    row, k = tl.program_id(0) * block_rows + tl.arange(0, block_rows), tl.arange(0, block_depth)
    live = row < width
    x = tl.load(inputs + k, mask=k < depth, other=0.0).to(tl.float32)
    if norm is not None:  # every program repeats it, which costs less than a kernel of its own
        x = _normed(x, tl.load(norm + k, mask=k < depth, other=0.0), eps, depth)
    sums = _dot_rows(x, weight, bias, scales, row, live, depth)
    if gated:
        sums = _silu(sums) * _dot_rows(x, weight, bias, scales, width + row, live, depth)
    if residual is not None:
        sums += tl.load(residual + row, mask=live, other=0.0).to(tl.float32)
    tl.store(out + row, sums, mask=live)


def project_one_token(
    inputs: Tensor,
    matrix: Matrix,
    *,
    norm: Tensor | None = None,
    eps: float = 0.0,
    gated: bool = False,
    residual: Tensor | None = None,
) -> Tensor:
    """A projection fused with the norm before it, and with the gate or the residual after it."""
    depth, parts = inputs.shape[1], 2 if gated else 1
    width, block_depth = len(matrix.weight) // parts, max(GROUP, triton.next_power_of_2(depth))
    block_rows = max(1, _BYTES_PER_PROGRAM // (parts * block_depth * matrix.weight.itemsize))
    out = inputs.new_empty(1, width)
    _one_token_kernel[(triton.cdiv(width, block_rows),)](
        inputs, norm, *matrix, residual, out, eps, width, depth, gated, block_rows, block_depth, num_warps=8
    )
    return out
