"""The kernels of paged attention. See `kv` for how it is stored.

A program's rows are its tokens times the query heads of one KV head. Scores are in base 2.
"""

import math

import triton
import triton.language as tl

from preheat_model.backends.cuda.gpu import let_next_start, wait_for_last
from preheat_model.backends.cuda.inputs import PIECE_FIELDS
from preheat_model.backends.cuda.kv import change_basis, encode, hadamard, load_kv, load_slot, store_slot
from preheat_model.backends.cuda.rotation import load_turn, load_turned, load_values

_PIECE_FIELDS = tl.constexpr(PIECE_FIELDS)
_TO_BASE_2 = tl.constexpr(math.log2(math.e))
_NO_PEAK = tl.constexpr(-1e30)  # finite, since a row may see no key at all


@triton.jit
def _take_in(
    q: tl.tensor,
    block: tl.tuple,
    is_seen: tl.tensor,
    scale: float,
    peak: tl.tensor,
    total: tl.tensor,
    sums: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One round of the running softmax, over a block from `load_kv`. Scales go on scores and weights, the fewer."""
    keys, values, key_scales, value_scales = block
    products = tl.dot(q, tl.trans(keys.to(q.dtype)), input_precision="ieee")
    scores = tl.where(is_seen, products * (key_scales * scale)[None, :], float("-inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights = tl.exp2(scores - new_peak[:, None])
    fade = tl.exp2(peak - new_peak)
    scaled = (weights * value_scales[None, :]).to(q.dtype)
    sums = tl.dot(scaled, values.to(q.dtype), sums * fade[:, None], input_precision="ieee")
    return new_peak, total * fade + tl.sum(weights, 1), sums


@triton.jit
def _store_part(
    parts: tl.tensor,
    place: tl.tensor,
    live: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    sums: tl.tensor,
    dim: tl.constexpr,
) -> None:
    """A part is `dim` weighted means and then their log-sum-exp, padded to keep the alignment."""
    k = tl.arange(0, sums.shape[1])[None, :]
    part = parts + place * (dim + 4)
    total = tl.where(total == 0, 1.0, total)
    tl.store(part[:, None] + k, sums / total[:, None], mask=live[:, None] & (k < dim))
    tl.store(part + dim, peak + tl.log2(total), mask=live)


@triton.jit
def attend_kernel(
    queries: tl.tensor,
    kv: tl.tensor,
    pieces: tl.tensor,
    positions: tl.tensor,
    lists: tl.tensor,
    sinks: tl.tensor,
    parts: tl.tensor,
    out: tl.tensor,
    num_slots: int,
    scale: float,
    window: tl.constexpr,
    num_kv_heads: tl.constexpr,
    group: tl.constexpr,
    dim: tl.constexpr,
    block_dim: tl.constexpr,
    block_rows: tl.constexpr,
    block_keys: tl.constexpr,
    overlaps: tl.constexpr,
) -> None:
    let_next_start(overlaps)
    head = tl.program_id(0)
    piece = pieces + tl.program_id(1) * _PIECE_FIELDS
    pages = lists + tl.load(piece)
    first_token = tl.load(piece + 1)
    num_tokens = tl.load(piece + 2)
    start = tl.load(piece + 3)
    stop = tl.load(piece + 4)
    first_part = tl.load(piece + 5)
    row = tl.arange(0, block_rows)
    k = tl.arange(0, block_dim)[None, :]
    live = row < num_tokens * group
    num_heads = num_kv_heads * group
    own_position = tl.load(positions + first_token + row // group, mask=live, other=0)
    last_seen = tl.minimum(own_position, stop - 1)
    wait_for_last(overlaps)

    if num_tokens > 0:  # a graph launches more programs than a step may need
        place = row // group * num_heads + head * group + row % group
        at = (first_token * num_heads + place)[:, None] * dim + k
        stored = live[:, None] & (k < dim)
        q = tl.load(queries + at, mask=stored, other=0.0)
        peak = tl.full([block_rows], _NO_PEAK, tl.float32)
        total = tl.zeros([block_rows], tl.float32)
        sums = tl.zeros([block_rows, block_dim], tl.float32)
        for first_key in range(start, stop, block_keys):
            position = first_key + tl.arange(0, block_keys)
            block = load_kv(kv, pages, head, position, stop, num_slots, num_kv_heads, dim, block_dim)
            is_seen = position[None, :] <= last_seen[:, None]
            if window is not None:
                is_seen &= position[None, :] > own_position[:, None] - window
            peak, total, sums = _take_in(q, block, is_seen, scale, peak, total, sums)
        if first_part == 0:
            if sinks is not None:
                total += tl.exp2(tl.load(sinks + head * group + row % group).to(tl.float32) * _TO_BASE_2 - peak)
            tl.store(out + at, change_basis(sums / total[:, None], kv, dim), mask=stored)
        else:
            _store_part(parts, first_part * num_heads + place, live, peak, total, sums, dim)


@triton.jit
def attend_one_kernel(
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
    pages: tl.tensor,
    kv: tl.tensor,
    parts: tl.tensor,
    num_slots: int,
    scale: float,
    window: tl.constexpr,
    num_kv_heads: tl.constexpr,
    group: tl.constexpr,
    dim: tl.constexpr,
    block_dim: tl.constexpr,
    block_rows: tl.constexpr,
    block_keys: tl.constexpr,
    overlaps: tl.constexpr,
) -> None:
    """A step's only token: norms, RoPE, its KV, and one share of its context, whose first keys load before the wait."""
    let_next_start(overlaps)
    head = tl.program_id(0)
    split = tl.program_id(1)
    num_past = tl.load(positions)
    slot = tl.load(slots)
    first_seen = 0 if window is None else tl.maximum(num_past + 1 - window, 0)
    span = tl.cdiv(num_past - first_seen, tl.num_programs(1) * block_keys) * block_keys
    start = first_seen + split * span
    stop = tl.minimum(num_past, start + span)
    position = start + tl.arange(0, block_keys)
    block = load_kv(kv, pages, head, position, stop, num_slots, num_kv_heads, dim, block_dim)
    angles_at = num_past * rotation_stride
    query_own, query_crossed = load_turn(query_rotations + angles_at, query_norm, block_rows, dim, block_dim)
    key_own, key_crossed = load_turn(key_rotations + angles_at, key_norm, 1, dim, block_dim)
    wait_for_last(overlaps)

    row = tl.arange(0, block_rows)
    k = tl.arange(0, block_dim)[None, :]
    num_heads = num_kv_heads * group
    is_normed: tl.constexpr = query_norm is not None
    live = row < group
    place = head * group + row
    q = load_turned(qkv + place[:, None] * dim, live[:, None], query_own, query_crossed, eps, is_normed, dim)
    q = change_basis(q, kv, dim)
    key_plane = head + tl.zeros([1, 1], tl.int32)
    value_plane = num_kv_heads + key_plane
    if stores_kv:
        own_key = qkv + (num_heads + head) * dim + tl.zeros([1, 1], tl.int32)
        key = load_turned(own_key, k >= 0, key_own, key_crossed, eps, is_normed, dim)
        value = load_values(own_key + num_kv_heads * dim, k < dim, value_norm, eps, dim)
        key, key_scale = encode(key, kv, dim)
        value, value_scale = encode(value, kv, dim)
    else:  # an earlier layer stored them in this step, so they could not be read before the wait
        key, key_scale = load_slot(kv, key_plane, slot, num_slots, dim, block_dim)
        value, value_scale = load_slot(kv, value_plane, slot, num_slots, dim, block_dim)
    # The last share is the shortest, so it also takes the token itself.
    takes_own = split == tl.num_programs(1) - 1
    peak = tl.where(takes_own, tl.sum(q.to(tl.float32) * (key.to(tl.float32) * key_scale), 1) * scale, _NO_PEAK)
    total = tl.where(takes_own, 1.0, tl.zeros([block_rows], tl.float32))
    sums = total[:, None] * (value.to(tl.float32) * value_scale)

    peak, total, sums = _take_in(q, block, position[None, :] < stop, scale, peak, total, sums)
    for first_key in range(start + block_keys, stop, block_keys):
        later = first_key + tl.arange(0, block_keys)
        later_block = load_kv(kv, pages, head, later, stop, num_slots, num_kv_heads, dim, block_dim)
        peak, total, sums = _take_in(q, later_block, later[None, :] < stop, scale, peak, total, sums)
    _store_part(parts, split * num_heads + place, live, peak, total, sums, dim)
    if stores_kv and takes_own:
        store_slot(kv, key_plane, slot, key, key_scale, key_plane >= 0, num_slots, dim)
        store_slot(kv, value_plane, slot, value, value_scale, value_plane >= 0, num_slots, dim)


@triton.jit
def merge_kernel(
    parts: tl.tensor,
    part_ends: tl.tensor,
    lists: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    num_heads: tl.constexpr,
    dim: tl.constexpr,
    block_dim: tl.constexpr,
    block_parts: tl.constexpr,
    has_int8_kv: tl.constexpr,
    overlaps: tl.constexpr,
) -> None:
    """One head of one token."""
    let_next_start(overlaps)
    head = tl.program_id(0)
    token = tl.program_id(1)
    k = tl.arange(0, block_dim)
    start = tl.load(part_ends + token)
    stop = tl.load(part_ends + token + 1)
    entry = start + tl.arange(0, block_parts)
    listed = tl.load(lists + entry, mask=entry < stop, other=0)
    wait_for_last(overlaps)

    peak = tl.full([], _NO_PEAK, tl.float32)
    total = tl.zeros([], tl.float32)
    sums = tl.zeros([block_dim], tl.float32)
    if sinks is not None:  # a sink is one more part, whose means are zero
        peak = tl.load(sinks + head).to(tl.float32) * _TO_BASE_2
        total += 1
    for _ in range(start, stop, block_parts):
        part = parts + (listed * num_heads + head) * (dim + 4)
        live = entry < stop
        logs = tl.load(part + dim, mask=live, other=float("-inf"))
        means = tl.load(part[:, None] + k[None, :], mask=live[:, None] & (k[None, :] < dim), other=0.0)
        entry += block_parts
        listed = tl.load(lists + entry, mask=entry < stop, other=0)
        new_peak = tl.maximum(peak, tl.max(logs, 0))
        shares = tl.exp2(logs - new_peak)
        fade = tl.exp2(peak - new_peak)
        peak = new_peak
        total = total * fade + tl.sum(shares, 0)
        sums = sums * fade + tl.sum(means * shares[:, None], 0)
    if has_int8_kv:
        sums = hadamard(sums, dim)
    if start < stop:
        tl.store(out + (token * num_heads + head) * dim + k, sums / total, mask=k < dim)
