"""Operations that take each row by itself: norms, gates, sums and scales. They compute in float32."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from preheat_model.backends.cuda import gpu
from preheat_model.backends.cuda.gpu import let_next_start, wait_for_last
from preheat_model.backends.cuda.weights import padded_depth
from preheat_model.backends.operands import Norm
from preheat_model.spec import Activation

_BLOCK = 1024
_NO_LIMIT = tl.constexpr(math.inf)


@triton.jit
def activate(gates: tl.tensor, ups: tl.tensor, activation: tl.constexpr) -> tl.tensor:
    """The terms that an activation does not use are left out when it is compiled."""
    if activation.limit != _NO_LIMIT:  # `where` keeps a NaN, which a minimum would drop
        gates = tl.where(gates > activation.limit, activation.limit, gates)
        ups = tl.where(ups > activation.limit, activation.limit, ups)
        ups = tl.where(ups < -activation.limit, -activation.limit, ups)
    if activation.up_offset != 0:
        ups += activation.up_offset
    if activation.cubic != 0:
        shares = tl.sigmoid(gates * (activation.slope + activation.cubic * gates * gates))
    else:
        shares = tl.sigmoid(gates * activation.slope)
    if not activation.is_sigmoid_alone:
        shares = gates * shares
    return shares * ups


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
    k = tl.arange(0, block)
    start = tl.program_id(0).to(tl.int64) * size
    gains = tl.load(weight + k, mask=k < size, other=0.0)
    wait_for_last(overlaps)
    row = tl.load(hidden + start + k, mask=k < size, other=0.0).to(tl.float32)
    tl.store(out + start + k, row * tl.rsqrt(tl.sum(row * row, 0) / size + eps) * gains.to(tl.float32), mask=k < size)


@triton.jit
def _own_places(stride: tl.constexpr, size: tl.constexpr, block: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The program's block of its row, and which of its elements exist."""
    k = tl.program_id(1) * block + tl.arange(0, block)
    return tl.program_id(0).to(tl.int64) * stride + k, k < size


@triton.jit
def _gate_kernel(
    gates: tl.tensor,
    ups: tl.tensor,
    stride: tl.constexpr,
    activation: tl.constexpr,
    out: tl.tensor,
    size: tl.constexpr,
    block: tl.constexpr,
    overlaps: tl.constexpr,
) -> None:
    let_next_start(overlaps)
    wait_for_last(overlaps)
    source, live = _own_places(stride, size, block)
    gate_values = tl.load(gates + source, mask=live, other=0.0).to(tl.float32)
    up_values = tl.load(ups + source, mask=live, other=0.0).to(tl.float32)
    place, live = _own_places(size, size, block)
    tl.store(out + place, activate(gate_values, up_values, activation), mask=live)


@triton.jit
def _scale_add_kernel(
    scaled: tl.tensor,
    factor: float,
    addend: tl.tensor,
    out: tl.tensor,
    size: tl.constexpr,
    block: tl.constexpr,
    overlaps: tl.constexpr,
) -> None:
    let_next_start(overlaps)
    wait_for_last(overlaps)
    place, live = _own_places(size, size, block)
    values = tl.load(scaled + place, mask=live, other=0.0).to(tl.float32) * factor
    if addend is not None:
        values += tl.load(addend + place, mask=live, other=0.0).to(tl.float32)
    tl.store(out + place, values, mask=live)


@triton.jit
def _cap_kernel(
    logits: tl.tensor, limit: float, out: tl.tensor, size: tl.constexpr, block: tl.constexpr, overlaps: tl.constexpr
) -> None:
    let_next_start(overlaps)
    wait_for_last(overlaps)
    place, live = _own_places(size, size, block)
    values = tl.load(logits + place, mask=live, other=0.0).to(tl.float32)
    tanh = 2 * tl.sigmoid(2 * values / limit) - 1
    tl.store(out + place, limit * tanh, mask=live)


def norm(rows: Tensor, norm: Norm) -> Tensor:
    num_tokens, size = rows.shape
    out = torch.empty_like(rows)
    gpu.launch(_norm_kernel, (num_tokens,), rows, norm.weight, out, norm.eps, size, padded_depth(size))
    return out


def gate(gates: Tensor, ups: Tensor, activation: Activation) -> Tensor:
    """They may be the two halves of one tensor's rows."""
    return _fill(gates.new_empty(gates.shape), _gate_kernel, gates, ups, gates.stride(0), activation)


def scale_add(scaled: Tensor, factor: float, addend: Tensor | None = None) -> Tensor:
    return _fill(torch.empty_like(scaled), _scale_add_kernel, scaled, float(factor), addend)


def cap(logits: Tensor, limit: float) -> Tensor:
    """In float32, since the best logits end up close together."""
    return _fill(torch.empty_like(logits, dtype=torch.float32), _cap_kernel, logits, float(limit))


def _fill(out: Tensor, kernel: Any, *operands: object) -> Tensor:
    num_tokens, size = out.shape
    gpu.launch(kernel, (num_tokens, triton.cdiv(size, _BLOCK)), *operands, out, size, _BLOCK)
    return out
