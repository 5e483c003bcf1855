"""The heads' norms, RoPE, and the writing of KV. One layer's KV is [2, kv heads, slots, dim]."""

import triton
import triton.language as tl
from torch import Tensor

from preheat_model.backends.cuda import gpu
from preheat_model.backends.cuda.gpu import let_next_start, wait_for_last
from preheat_model.backends.cuda.inputs import Inputs
from preheat_model.backends.operands import Attention


@triton.jit
def load_turn(
    angles: tl.tensor, norm: tl.tensor, num_rows: tl.constexpr, dim: tl.constexpr, block_dim: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The factors of each element of a head, and of its partner in the other half. Both are [rows, block_dim]."""
    k = tl.broadcast_to(tl.arange(0, block_dim)[None, :], num_rows, block_dim)
    own, sines = tl.load(angles + k % (dim // 2)), tl.load(angles + dim // 2 + k % (dim // 2))
    crossed = tl.where(k < dim // 2, -sines, sines)
    if norm is not None:
        own *= tl.load(norm + k % dim).to(tl.float32)
        crossed *= tl.load(norm + (k + dim // 2) % dim).to(tl.float32)
    return own, crossed


@triton.jit
def load_turned(
    heads: tl.tensor,
    live: tl.tensor,
    own: tl.tensor,
    crossed: tl.tensor,
    eps: float,
    is_normed: tl.constexpr,
    dim: tl.constexpr,
) -> tl.tensor:
    """`heads` is [heads, 1] pointers."""
    k = tl.arange(0, own.shape[1])[None, :]
    x = tl.load(heads + k, mask=live & (k < dim), other=0.0).to(tl.float32)
    partner = tl.load(heads + (k + dim // 2) % dim, mask=live & (k < dim), other=0.0).to(tl.float32)
    turned = x * own + partner * crossed
    if is_normed:
        turned *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / dim + eps)
    return turned.to(heads.dtype.element_ty)


@triton.jit
def _rotate_kernel(
    qkv: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    rotations: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    queries: tl.tensor,
    kv: tl.tensor,
    num_slots: int,
    eps: float,
    num_heads: tl.constexpr,
    num_kv_heads: tl.constexpr,
    dim: tl.constexpr,
    block_heads: tl.constexpr,
    block_kv_heads: tl.constexpr,
    block_dim: tl.constexpr,
    overlaps: tl.constexpr,
) -> None:
    """All heads of one token."""
    let_next_start(overlaps)
    token, k = tl.program_id(0).to(tl.int64), tl.arange(0, block_dim)[None, :]
    angles, slot = rotations + tl.load(positions + token) * dim, tl.load(slots + token)
    query_own, query_crossed = load_turn(angles, query_norm, block_heads, dim, block_dim)
    key_own, key_crossed = load_turn(angles, key_norm, block_kv_heads, dim, block_dim)
    wait_for_last(overlaps)

    qkv += token * (num_heads + 2 * num_kv_heads) * dim
    head, kv_head = tl.arange(0, block_heads)[:, None], tl.arange(0, block_kv_heads)[:, None]
    is_normed: tl.constexpr = query_norm is not None
    live, stored = kv_head < num_kv_heads, (kv_head < num_kv_heads) & (k < dim)
    query = load_turned(qkv + head * dim, head < num_heads, query_own, query_crossed, eps, is_normed, dim)
    key = load_turned(qkv + (num_heads + kv_head) * dim, live, key_own, key_crossed, eps, is_normed, dim)
    value = tl.load(qkv + (num_heads + num_kv_heads + kv_head) * dim + k, mask=stored)
    tl.store(queries + (token * num_heads + head) * dim + k, query, mask=(head < num_heads) & (k < dim))
    tl.store(kv + (kv_head.to(tl.int64) * num_slots + slot) * dim + k, key, mask=stored)
    tl.store(kv + ((num_kv_heads + kv_head).to(tl.int64) * num_slots + slot) * dim + k, value, mask=stored)


def rotate_and_store(qkv: Tensor, attention: Attention, rotations: Tensor, inputs: Inputs, kv: Tensor) -> Tensor:
    spec = attention.spec
    norms = (attention.query_norm, attention.key_norm)
    sizes = (spec.num_heads, spec.num_kv_heads, spec.head_dim)
    queries = qkv.new_empty(len(qkv), spec.num_heads * spec.head_dim)
    gpu.launch(
        _rotate_kernel, (len(qkv),), qkv, *norms, rotations, inputs.positions, inputs.slots,
        queries, kv, kv.shape[2], attention.norm_eps, *sizes, *(1 << (size - 1).bit_length() for size in sizes),
    )  # fmt: skip
    return queries
