"""Paged attention, piece by piece. One layer's KV is [2, kv heads, slots, dim].

A program's rows are its tokens times the query heads of one KV head. Scores are in base 2.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from preheat_model.backends.cuda import gpu
from preheat_model.backends.cuda.gpu import let_next_start, wait_for_last
from preheat_model.backends.cuda.inputs import PIECE_FIELDS, Inputs
from preheat_model.backends.cuda.planning import KEY_BLOCK, TileSize, max_parts
from preheat_model.backends.cuda.rotation import load_turn, load_turned
from preheat_model.backends.operands import Attention
from preheat_model.batch import PAGE_SIZE
from preheat_model.spec import AttentionSpec

_PAGE_SIZE, _PIECE_FIELDS = tl.constexpr(PAGE_SIZE), tl.constexpr(PIECE_FIELDS)
_NO_PEAK = tl.constexpr(-1e30)  # finite, since a row may see no key at all
_ONE_TOKEN_KEYS = _MERGED_PARTS = 32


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
) -> tuple[tl.tensor, tl.tensor]:
    """Zero from `stop` on, since those slots may hold NaN."""
    k, head = tl.arange(0, block_dim)[None, :], head.to(tl.int64)
    page = tl.load(pages + position // _PAGE_SIZE, mask=position < stop, other=0).to(tl.int64)
    at, stored = (page * _PAGE_SIZE + position % _PAGE_SIZE)[:, None] * dim + k, (position < stop)[:, None] & (k < dim)
    keys = tl.load(kv + head * num_slots * dim + at, mask=stored, other=0.0)
    return keys, tl.load(kv + (num_kv_heads + head) * num_slots * dim + at, mask=stored, other=0.0)


@triton.jit
def _take_in(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    is_seen: tl.tensor,
    scale: float,
    peak: tl.tensor,
    total: tl.tensor,
    sums: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One round of the running softmax."""
    scores = tl.where(is_seen, tl.dot(q, tl.trans(keys), input_precision="ieee") * scale, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
    sums = tl.dot(weights.to(values.dtype), values, sums * fade[:, None], input_precision="ieee")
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
    k, part, total = tl.arange(0, sums.shape[1])[None, :], parts + place * (dim + 4), tl.where(total == 0, 1.0, total)
    tl.store(part[:, None] + k, sums / total[:, None], mask=live[:, None] & (k < dim))
    tl.store(part + dim, peak + tl.log2(total), mask=live)


@triton.jit
def _attend_kernel(
    queries: tl.tensor,
    kv: tl.tensor,
    pieces: tl.tensor,
    positions: tl.tensor,
    lists: tl.tensor,
    parts: tl.tensor,
    out: tl.tensor,
    num_slots: int,
    scale: float,
    num_kv_heads: tl.constexpr,
    group: tl.constexpr,
    dim: tl.constexpr,
    block_dim: tl.constexpr,
    block_rows: tl.constexpr,
    block_keys: tl.constexpr,
    overlaps: tl.constexpr,
) -> None:
    let_next_start(overlaps)
    head, piece = tl.program_id(0), pieces + tl.program_id(1) * _PIECE_FIELDS
    pages, first_token, num_tokens = lists + tl.load(piece), tl.load(piece + 1), tl.load(piece + 2)
    start, stop, first_part = tl.load(piece + 3), tl.load(piece + 4), tl.load(piece + 5)
    row, k = tl.arange(0, block_rows), tl.arange(0, block_dim)[None, :]
    live, num_heads = row < num_tokens * group, num_kv_heads * group
    last_seen = tl.minimum(tl.load(positions + first_token + row // group, mask=live, other=0), stop - 1)
    wait_for_last(overlaps)

    if num_tokens > 0:  # a graph launches more programs than a step may need
        place = row // group * num_heads + head * group + row % group
        at, stored = (first_token * num_heads + place)[:, None] * dim + k, live[:, None] & (k < dim)
        q = tl.load(queries + at, mask=stored, other=0.0)
        peak, total = tl.full([block_rows], _NO_PEAK, tl.float32), tl.zeros([block_rows], tl.float32)
        sums = tl.zeros([block_rows, block_dim], tl.float32)
        for first_key in range(start, stop, block_keys):
            position = first_key + tl.arange(0, block_keys)
            keys, values = load_kv(kv, pages, head, position, stop, num_slots, num_kv_heads, dim, block_dim)
            is_seen = position[None, :] <= last_seen[:, None]
            peak, total, sums = _take_in(q, keys, values, is_seen, scale, peak, total, sums)
        if first_part == 0:
            tl.store(out + at, sums / total[:, None], mask=stored)
        else:
            _store_part(parts, first_part * num_heads + place, live, peak, total, sums, dim)


@triton.jit
def _attend_one_kernel(
    qkv: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    rotations: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    pages: tl.tensor,
    kv: tl.tensor,
    parts: tl.tensor,
    eps: float,
    num_slots: int,
    scale: float,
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
    head, split, num_past, slot = tl.program_id(0), tl.program_id(1), tl.load(positions), tl.load(slots)
    span = tl.cdiv(num_past, tl.num_programs(1) * block_keys) * block_keys
    position, stop = split * span + tl.arange(0, block_keys), tl.minimum(num_past, (split + 1) * span)
    keys, values = load_kv(kv, pages, head, position, stop, num_slots, num_kv_heads, dim, block_dim)
    query_own, query_crossed = load_turn(rotations + num_past * dim, query_norm, block_rows, dim, block_dim)
    key_own, key_crossed = load_turn(rotations + num_past * dim, key_norm, 1, dim, block_dim)
    wait_for_last(overlaps)

    row, k, num_heads = tl.arange(0, block_rows), tl.arange(0, block_dim)[None, :], num_kv_heads * group
    is_normed: tl.constexpr = query_norm is not None
    live, place = row < group, head * group + row
    q = load_turned(qkv + place[:, None] * dim, live[:, None], query_own, query_crossed, eps, is_normed, dim)
    own_key = qkv + (num_heads + head) * dim + tl.zeros([1, 1], tl.int32)
    key = load_turned(own_key, k >= 0, key_own, key_crossed, eps, is_normed, dim)
    value = tl.load(own_key + num_kv_heads * dim + k, mask=k < dim, other=0.0)
    # The last share is the shortest, so it also takes the token itself.
    takes_own = split == tl.num_programs(1) - 1
    peak = tl.where(takes_own, tl.sum(q.to(tl.float32) * key.to(tl.float32), 1) * scale, _NO_PEAK)
    total = tl.where(takes_own, 1.0, tl.zeros([block_rows], tl.float32))
    sums = total[:, None] * value.to(tl.float32)

    peak, total, sums = _take_in(q, keys, values, position[None, :] < stop, scale, peak, total, sums)
    for first_key in range(split * span + block_keys, stop, block_keys):
        later = first_key + tl.arange(0, block_keys)
        later_keys, later_values = load_kv(kv, pages, head, later, stop, num_slots, num_kv_heads, dim, block_dim)
        peak, total, sums = _take_in(q, later_keys, later_values, later[None, :] < stop, scale, peak, total, sums)
    _store_part(parts, split * num_heads + place, live, peak, total, sums, dim)
    if takes_own:
        tl.store(kv + (head.to(tl.int64) * num_slots + slot) * dim + k, key, mask=k < dim)
        tl.store(kv + ((num_kv_heads + head).to(tl.int64) * num_slots + slot) * dim + k, value, mask=k < dim)


@triton.jit
def _merge_kernel(
    parts: tl.tensor,
    part_ends: tl.tensor,
    lists: tl.tensor,
    out: tl.tensor,
    num_heads: tl.constexpr,
    dim: tl.constexpr,
    block_dim: tl.constexpr,
    block_parts: tl.constexpr,
    overlaps: tl.constexpr,
) -> None:
    """One head of one token."""
    let_next_start(overlaps)
    head, token, k = tl.program_id(0), tl.program_id(1), tl.arange(0, block_dim)
    start, stop = tl.load(part_ends + token), tl.load(part_ends + token + 1)
    entry = start + tl.arange(0, block_parts)
    listed = tl.load(lists + entry, mask=entry < stop, other=0)
    wait_for_last(overlaps)

    peak, total, sums = tl.full([], _NO_PEAK, tl.float32), tl.zeros([], tl.float32), tl.zeros([block_dim], tl.float32)
    for _ in range(start, stop, block_parts):
        part, live = parts + (listed * num_heads + head) * (dim + 4), entry < stop
        logs = tl.load(part + dim, mask=live, other=float("-inf"))
        means = tl.load(part[:, None] + k[None, :], mask=live[:, None] & (k[None, :] < dim), other=0.0)
        entry += block_parts
        listed = tl.load(lists + entry, mask=entry < stop, other=0)
        new_peak = tl.maximum(peak, tl.max(logs, 0))
        shares, fade = tl.exp2(logs - new_peak), tl.exp2(peak - new_peak)
        peak, total, sums = new_peak, total * fade + tl.sum(shares, 0), sums * fade + tl.sum(means * shares[:, None], 0)
    if start < stop:
        tl.store(out + (token * num_heads + head) * dim + k, sums / total, mask=k < dim)


class PagedAttention:
    def __init__(self, spec: AttentionSpec, device: torch.device, dtype: torch.dtype) -> None:
        self._spec, self._block_dim = spec, max(16, triton.next_power_of_2(spec.head_dim))
        self._scale = math.log2(math.e) / math.sqrt(spec.head_dim)
        self._heads = (spec.num_kv_heads, spec.group_size, spec.head_dim, self._block_dim)
        self._row_bytes = self._block_dim * dtype.itemsize

        processors, least_rows = gpu.current().num_processors, triton.next_power_of_2(spec.group_size)
        self._rows = (max(16, least_rows), max(128, least_rows))
        waves = (max(1, count * processors // spec.num_kv_heads) for count in (2, 1))
        self.tile_sizes = [TileSize(rows // spec.group_size, n) for rows, n in zip(self._rows, waves, strict=True)]
        self._parts = torch.zeros(max_parts(self.tile_sizes), spec.num_heads, spec.head_dim + 4, device=device)
        self._num_splits = min(self.tile_sizes[0].wave, _MERGED_PARTS * max(1, 8 // spec.num_kv_heads))
        self._every_split = torch.arange(self._num_splits, dtype=torch.int32, device=device)
        self._split_ends = self._every_split.new_tensor([0, self._num_splits])

    def attend(self, queries: Tensor, kv: Tensor, inputs: Inputs) -> Tensor:
        (small, large), out = self._rows, torch.empty_like(queries)
        for pieces, rows, warps, stages in ((inputs.large_pieces, large, 8, 5), (inputs.small_pieces, small, 4, 3)):
            if len(pieces):
                gpu.launch(
                    _attend_kernel, (self._spec.num_kv_heads, len(pieces) // PIECE_FIELDS),
                    queries, kv, pieces, inputs.positions, inputs.lists, self._parts, out, kv.shape[2], self._scale,
                    *self._heads, rows, KEY_BLOCK, num_warps=warps, num_stages=self._stages(rows, KEY_BLOCK, stages),
                )  # fmt: skip
        return self._merge(inputs.part_ends, inputs.lists, out)

    def rotate_and_attend_one(
        self, qkv: Tensor, attention: Attention, rotations: Tensor, kv: Tensor, inputs: Inputs
    ) -> Tensor:
        spec, rows = self._spec, self._rows[0]
        gpu.launch(
            _attend_one_kernel, (spec.num_kv_heads, self._num_splits),
            qkv, attention.query_norm, attention.key_norm, rotations,
            inputs.positions, inputs.slots, inputs.lists, kv, self._parts,
            attention.norm_eps, kv.shape[2], self._scale, *self._heads, rows, _ONE_TOKEN_KEYS,
            num_stages=self._stages(rows, _ONE_TOKEN_KEYS, 3),
        )  # fmt: skip
        return self._merge(self._split_ends, self._every_split, qkv.new_empty(1, spec.num_heads * spec.head_dim))

    def _merge(self, part_ends: Tensor, lists: Tensor, out: Tensor) -> Tensor:
        if num_merged := len(part_ends) - 1:
            heads, dim = self._spec.num_heads, self._spec.head_dim
            operands = (self._parts, part_ends, lists, out, heads, dim, self._block_dim, _MERGED_PARTS)
            gpu.launch(_merge_kernel, (heads, num_merged), *operands, num_stages=1)
        return out

    def _stages(self, rows: int, keys: int, most: int) -> int:
        return gpu.count_stages(2 * keys * self._row_bytes, rows * self._row_bytes, most=most)
