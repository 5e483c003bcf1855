"""The heads' norms, RoPE, and the writing of KV."""

import triton
import triton.language as tl
from torch import Tensor

from preheat_model.backends.cuda import gpu
from preheat_model.backends.cuda.gpu import let_next_start, wait_for_last
from preheat_model.backends.cuda.inputs import Inputs
from preheat_model.backends.cuda.kv import change_basis, encode, store_slot
from preheat_model.backends.operands import Attention
from preheat_model.rope import Rotations


@triton.jit
def load_turn(
    angles: tl.tensor, norm: tl.tensor, num_rows: tl.constexpr, dim: tl.constexpr, block_dim: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The factors of each element of a head, and of its partner in the other half. Both are [rows, block_dim]."""
    k = tl.broadcast_to(tl.arange(0, block_dim)[None, :], num_rows, block_dim)
    own = tl.load(angles + k % (dim // 2))
    sines = tl.load(angles + dim // 2 + k % (dim // 2))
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
def load_values(heads: tl.tensor, stored: tl.tensor, norm: tl.tensor, eps: float, dim: tl.constexpr) -> tl.tensor:
    """`heads` is [heads, 1] pointers, and `stored` is [heads, block_dim]."""
    k = tl.arange(0, stored.shape[1])[None, :]
    values = tl.load(heads + k, mask=stored, other=0.0)
    if norm is not None:
        x = values.to(tl.float32)
        gains = tl.load(norm + k, mask=k < dim, other=0.0).to(tl.float32)
        values = (x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / dim + eps) * gains).to(values.dtype)
    return values


@triton.jit
def _rotate_kernel(
    qkv: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    value_norm: tl.tensor,
    query_rotations: tl.tensor,
    key_rotations: tl.tensor,
    rotation_stride: tl.constexpr,
    eps: float,
    stores_kv: tl.constexpr,
    positions: tl.tensor,
    slots: tl.tensor,
    queries: tl.tensor,
    kv: tl.tensor,
    num_slots: int,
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
    token = tl.program_id(0).to(tl.int64)
    k = tl.arange(0, block_dim)[None, :]
    angles_at = tl.load(positions + token) * rotation_stride
    slot = tl.load(slots + token)
    query_own, query_crossed = load_turn(query_rotations + angles_at, query_norm, block_heads, dim, block_dim)
    key_own, key_crossed = load_turn(key_rotations + angles_at, key_norm, block_kv_heads, dim, block_dim)
    wait_for_last(overlaps)

    qkv += token * (num_heads + 2 * num_kv_heads if stores_kv else num_heads) * dim
    head = tl.arange(0, block_heads)[:, None]
    is_normed: tl.constexpr = query_norm is not None
    query = load_turned(qkv + head * dim, head < num_heads, query_own, query_crossed, eps, is_normed, dim)
    if stores_kv:  # all loads come before the first store, so that they are in flight together
        kv_head = tl.arange(0, block_kv_heads)[:, None]
        live = kv_head < num_kv_heads
        stored = live & (k < dim)
        key = load_turned(qkv + (num_heads + kv_head) * dim, live, key_own, key_crossed, eps, is_normed, dim)
        value = load_values(qkv + (num_heads + num_kv_heads + kv_head) * dim, stored, value_norm, eps, dim)
        key, key_scales = encode(key, kv, dim)
        value, value_scales = encode(value, kv, dim)
        store_slot(kv, kv_head, slot, key, key_scales, live, num_slots, dim)
        store_slot(kv, num_kv_heads + kv_head, slot, value, value_scales, live, num_slots, dim)
    query = change_basis(query, kv, dim)
    tl.store(queries + (token * num_heads + head) * dim + k, query, mask=(head < num_heads) & (k < dim))


def head_operands(attention: Attention, rotations: Rotations) -> tuple[object, ...]:
    """What a kernel needs to make queries, keys and values of a projection's heads."""
    norms = (attention.query_norm, attention.key_norm, attention.value_norm)
    stores_kv = attention.spec.kv_from is None
    return (*norms, rotations.queries, rotations.keys, rotations.keys.stride(0), attention.norm_eps, stores_kv)


def count_warps(head_dim: int) -> int:
    """Wider heads get more threads, so that each holds no more in its registers."""
    return max(4, int(triton.next_power_of_2(head_dim)) // 32)


def rotate_and_store(qkv: Tensor, attention: Attention, rotations: Rotations, inputs: Inputs, kv: Tensor) -> Tensor:
    spec = attention.spec
    sizes = (spec.num_heads, spec.num_kv_heads, spec.head_dim)
    queries = qkv.new_empty(len(qkv), spec.query_width)
    gpu.launch(
        _rotate_kernel, (len(qkv),), qkv, *head_operands(attention, rotations), inputs.positions, inputs.slots,
        queries, kv, kv.shape[2], *sizes, *(1 << (size - 1).bit_length() for size in sizes),
        num_warps=count_warps(spec.head_dim),
    )  # fmt: skip
    return queries
