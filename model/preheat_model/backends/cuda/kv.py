"""How kernels read and write one layer's KV, which is [2, kv heads, slots, dim] or, as int8, laid out by `kv_int8`.

A plane is one head's keys, or its values. The type of `kv` selects the code, so 16-bit KV pays nothing for int8.
"""

import triton
import triton.language as tl

from preheat_model.backends.kv_int8 import LARGEST_CODE, LEAST_DIVISOR
from preheat_model.batch import PAGE_SIZE
from preheat_model.spec import KV_SCALE_BYTES

_PAGE_SIZE = tl.constexpr(PAGE_SIZE)
_SCALE_BYTES = tl.constexpr(KV_SCALE_BYTES)
_LARGEST_CODE = tl.constexpr(LARGEST_CODE)
_LEAST_DIVISOR = tl.constexpr(LEAST_DIVISOR)
_MAX_STAGES = tl.constexpr(9)  # This covers heads of 512.


@triton.jit
def _butterfly(heads: tl.tensor, distance: tl.constexpr) -> tl.tensor:
    """Each pair of elements that lie so far apart becomes its sum and its difference."""
    pairs = tl.reshape(heads, [heads.numel // (2 * distance), 2, distance])
    sums = tl.sum(pairs, 1, keep_dims=True)
    is_second = tl.arange(0, 2)[None, :, None] == 1
    return tl.reshape(tl.where(is_second, sums - 2 * pairs, sums), heads.shape)


@triton.jit
def hadamard(heads: tl.tensor, dim: tl.constexpr) -> tl.tensor:
    """As `kv_int8.hadamard`, along the last axis, whose padding stays apart."""
    size: tl.constexpr = dim & -dim
    spread = heads.to(tl.float32)
    for stage in tl.static_range(_MAX_STAGES):
        if 2**stage < size:
            spread = _butterfly(spread, 2**stage)
    return spread * size**-0.5


@triton.jit
def change_basis(heads: tl.tensor, kv: tl.tensor, dim: tl.constexpr) -> tl.tensor:
    """To the basis in which `kv` is stored, or back from it."""
    if kv.dtype.element_ty == tl.int8:
        heads = hadamard(heads, dim).to(heads.dtype)
    return heads


@triton.jit
def _locate_int8(
    kv: tl.tensor, plane: tl.tensor, page: tl.tensor, offset: tl.tensor, num_slots: int, dim: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to a slot's first code and to its scale."""
    codes = kv + (plane.to(tl.int64) * (num_slots // _PAGE_SIZE) + page) * (_PAGE_SIZE * (dim + _SCALE_BYTES))
    scales = (codes + _PAGE_SIZE * dim).to(tl.pointer_type(tl.float32))
    return codes + offset * dim, scales + offset


@triton.jit
def load_kv(
    kv: tl.tensor,
    pages: tl.tensor,
    head: tl.tensor,
    position: tl.tensor,
    stop: tl.tensor,
    num_slots: int,
    num_kv_heads: tl.constexpr,
    dim: tl.constexpr,
    block_dim: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Keys, values, and the scales of each. Zero from `stop` on, since those slots may hold NaN."""
    k = tl.arange(0, block_dim)[None, :]
    head = head.to(tl.int64)
    live = position < stop
    page = tl.load(pages + position // _PAGE_SIZE, mask=live, other=0).to(tl.int64)
    offset = position % _PAGE_SIZE
    stored = live[:, None] & (k < dim)
    if kv.dtype.element_ty == tl.int8:
        keys_at, key_scales_at = _locate_int8(kv, head, page, offset, num_slots, dim)
        values_at, value_scales_at = _locate_int8(kv, num_kv_heads + head, page, offset, num_slots, dim)
        keys = tl.load(keys_at[:, None] + k, mask=stored, other=0)
        values = tl.load(values_at[:, None] + k, mask=stored, other=0)
        key_scales = tl.load(key_scales_at, mask=live, other=0.0)
        value_scales = tl.load(value_scales_at, mask=live, other=0.0)
    else:
        at = (page * _PAGE_SIZE + offset)[:, None] * dim + k
        keys = tl.load(kv + head * num_slots * dim + at, mask=stored, other=0.0)
        values = tl.load(kv + (num_kv_heads + head) * num_slots * dim + at, mask=stored, other=0.0)
        key_scales = tl.full(position.shape, 1.0, tl.float32)
        value_scales = key_scales
    return keys, values, key_scales, value_scales


@triton.jit
def encode(heads: tl.tensor, kv: tl.tensor, dim: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Heads as `kv` stores them, [heads, block_dim], and their scales, [heads, 1]."""
    if kv.dtype.element_ty == tl.int8:
        spread = hadamard(heads, dim)
        # The maximum passes over a NaN, which the sum keeps.
        scales = tl.max(tl.abs(spread), 1, keep_dims=True) / _LARGEST_CODE + tl.sum(spread * 0, 1, keep_dims=True)
        encoded = tl.floor(spread / tl.maximum(scales, _LEAST_DIVISOR) + 0.5).to(tl.int8)
    else:
        scales = tl.full([heads.shape[0], 1], 1.0, tl.float32)
        encoded = heads
    return encoded, scales


@triton.jit
def store_slot(
    kv: tl.tensor,
    planes: tl.tensor,
    slot: tl.tensor,
    encoded: tl.tensor,
    scales: tl.tensor,
    live: tl.tensor,
    num_slots: int,
    dim: tl.constexpr,
) -> None:
    """What `encode` made of one token. `planes` and `live` are [heads, 1]."""
    k = tl.arange(0, encoded.shape[1])[None, :]
    if kv.dtype.element_ty == tl.int8:
        at, scales_at = _locate_int8(kv, planes, slot // _PAGE_SIZE, slot % _PAGE_SIZE, num_slots, dim)
        tl.store(scales_at, scales, mask=live)
    else:
        at = kv + (planes.to(tl.int64) * num_slots + slot) * dim
    tl.store(at + k, encoded, mask=live & (k < dim))


@triton.jit
def load_slot(
    kv: tl.tensor, planes: tl.tensor, slot: tl.tensor, num_slots: int, dim: tl.constexpr, block_dim: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """What `store_slot` wrote."""
    k = tl.arange(0, block_dim)[None, :]
    if kv.dtype.element_ty == tl.int8:
        at, scales_at = _locate_int8(kv, planes, slot // _PAGE_SIZE, slot % _PAGE_SIZE, num_slots, dim)
        scales = tl.load(scales_at)
    else:
        at = kv + (planes.to(tl.int64) * num_slots + slot) * dim
        scales = tl.full(planes.shape, 1.0, tl.float32)
    return tl.load(at + k, mask=k < dim, other=0), scales
