"""Projections of many tokens: cuBLAS's products, with a kernel each for the norm and the gate."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from preheat_model.backends.cuda import gpu
from preheat_model.backends.cuda.fused import Projection, gate
from preheat_model.backends.cuda.gpu import let_next_start, wait_for_last
from preheat_model.backends.cuda.weights import as_floats, padded_depth

_GATE_BLOCK = 1024


@triton.jit
def _norm_kernel(
    hidden: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: float,
    size: tl.constexpr,
    block: tl.constexpr,
    overlaps: tl.constexpr,
) -> None:
    let_next_start(overlaps)
    k, start = tl.arange(0, block), tl.program_id(0).to(tl.int64) * size
    gains = tl.load(weight + k, mask=k < size, other=0.0)
    wait_for_last(overlaps)
    row = tl.load(hidden + start + k, mask=k < size, other=0.0).to(tl.float32)
    tl.store(out + start + k, row * tl.rsqrt(tl.sum(row * row, 0) / size + eps) * gains.to(tl.float32), mask=k < size)


@triton.jit
def _gate_kernel(
    gate_up: tl.tensor, out: tl.tensor, size: tl.constexpr, block: tl.constexpr, overlaps: tl.constexpr
) -> None:
    let_next_start(overlaps)
    wait_for_last(overlaps)
    row, k = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    gates = tl.load(gate_up + 2 * row * size + k, mask=k < size, other=0.0).to(tl.float32)
    ups = tl.load(gate_up + (2 * row + 1) * size + k, mask=k < size, other=0.0).to(tl.float32)
    tl.store(out + row * size + k, gate(gates, ups), mask=k < size)


def project(inputs: Tensor, projection: Projection) -> Tensor:
    matrix, norm, eps, is_gated, residual = projection
    num_tokens, depth = inputs.shape
    if norm is not None:
        raw, inputs = inputs, torch.empty_like(inputs)
        gpu.launch(_norm_kernel, (num_tokens,), raw, norm, inputs, eps, depth, padded_depth(depth))
    weight = as_floats(matrix, inputs)
    if residual is not None:
        if matrix.bias is not None:
            residual += matrix.bias
        return residual.addmm_(inputs, weight.T)
    product = functional.linear(inputs, weight, matrix.bias)
    if not is_gated:
        return product
    width = len(weight) // 2
    out = product.new_empty(num_tokens, width)
    gpu.launch(_gate_kernel, (num_tokens, -(-width // _GATE_BLOCK)), product, out, width, _GATE_BLOCK)
    return out
