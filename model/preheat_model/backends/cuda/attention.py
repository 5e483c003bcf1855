"""RoPE, the writing of KV, and paged attention. One layer's KV is [2, kv heads, slots, dim]."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from preheat_model.backends.base import HeadNorms
from preheat_model.batch import PAGE_SIZE
from preheat_model.config import ModelConfig


class Tiles(NamedTuple):
    """Query tiles of one size. A tile's rows are its tokens times the query heads of one KV head."""

    table: Tensor  # [tiles, 3]: chunk, first token, tokens
    num_rows: int
    num_splits: int = 1
    """Programs that share a tile's context. More than one only if every tile of the step is a single token."""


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
    block_dim: tl.constexpr,
) -> None:
    """One token and one head, counting through the queries, then the keys, then the values."""
    token, head, k = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64), tl.arange(0, block_dim)
    live, partner = k < dim, (k + dim // 2) % dim
    source = qkv + (token * (num_heads + 2 * num_kv_heads) + head) * dim
    x = tl.load(source + k, mask=live, other=0.0).to(tl.float32)
    if head < num_heads + num_kv_heads:
        other = tl.load(source + partner).to(tl.float32)
        if query_norm is not None:
            scale, is_query = tl.rsqrt(tl.sum(x * x, 0) / dim + eps), head < num_heads
            x *= scale * tl.where(is_query, tl.load(query_norm + k % dim), tl.load(key_norm + k % dim)).to(tl.float32)
            other *= scale * tl.where(is_query, tl.load(query_norm + partner), tl.load(key_norm + partner)).to(
                tl.float32
            )
        cosines = rotations + tl.load(positions + token) * dim + k % (dim // 2)
        x = x * tl.load(cosines) + tl.where(k < dim // 2, -other, other) * tl.load(cosines + dim // 2)
    if head < num_heads:
        tl.store(queries + (token * num_heads + head) * dim + k, x, mask=live)
    else:
        tl.store(kv + ((head - num_heads) * num_slots + tl.load(slots + token)) * dim + k, x, mask=live)


def rotate_and_store(
    config: ModelConfig,
    qkv: Tensor,
    norms: HeadNorms | None,
    rotations: Tensor,
    places: tuple[Tensor, Tensor],
    kv: Tensor,
) -> Tensor:
    """`places` is each token's position and slot."""
    heads, kv_heads, dim = config.num_heads, config.num_kv_heads, config.head_dim
    queries = qkv.new_empty(len(qkv), heads * dim)
    _rotate_kernel[len(qkv), heads + 2 * kv_heads](
        qkv, *(norms or (None, None)), rotations, *places, queries, kv, kv.shape[2], config.norm_eps,
        heads, kv_heads, dim, triton.next_power_of_2(dim), num_warps=1,
    )  # fmt: skip
    return queries


@triton.jit(do_not_specialize=["table_stride"])
def _attend_kernel(
    queries: tl.tensor,
    kv: tl.tensor,
    tiles: tl.tensor,
    positions: tl.tensor,
    page_table: tl.tensor,
    out: tl.tensor,
    out_lse: tl.tensor,
    table_stride: int,
    num_slots: int,
    scale: float,
    num_kv_heads: tl.constexpr,
    group: tl.constexpr,
    dim: tl.constexpr,
    page_size: tl.constexpr,
    block_rows: tl.constexpr,
    block_keys: tl.constexpr,
    block_dim: tl.constexpr,
) -> None:
    """One tile, one KV head and one part of the context. Writes normalised sums, and their log-sum-exp if split."""
    tile = tiles + 3 * (tl.num_programs(0) - 1 - tl.program_id(0))  # the longest causal tiles start first
    head, split, num_splits = tl.program_id(1).to(tl.int64), tl.program_id(2), tl.num_programs(2)
    pages, first_token, num_tokens = page_table + tl.load(tile) * table_stride, tl.load(tile + 1), tl.load(tile + 2)
    first_position = tl.load(positions + first_token).to(tl.int32)
    length = first_position + num_tokens.to(tl.int32)
    span = tl.cdiv(length, num_splits * block_keys) * block_keys
    stop = tl.minimum(length, (split + 1) * span)

    row, k = tl.arange(0, block_rows), tl.arange(0, block_dim)[None, :]
    live = row < num_tokens * group
    place = ((first_token + row // group) * num_kv_heads + head) * group + row % group  # among all tokens' heads
    q = tl.load(queries + place[:, None] * dim + k, mask=live[:, None] & (k < dim), other=0.0)
    keys, values = kv + head * num_slots * dim, kv + (num_kv_heads + head) * num_slots * dim
    peak, total = tl.full([block_rows], float("-inf"), tl.float32), tl.zeros([block_rows], tl.float32)
    sums = tl.zeros([block_rows, block_dim], tl.float32)
    for start in range(split * span, stop, block_keys):
        position = start + tl.arange(0, block_keys)
        page = tl.load(pages + position // page_size, mask=position < stop, other=0).to(tl.int64)
        at = (page * page_size + position % page_size)[:, None] * dim + k
        stored = (position < stop)[:, None] & (k < dim)  # later slots may hold NaN
        scores = tl.dot(q, tl.trans(tl.load(keys + at, mask=stored, other=0.0)), input_precision="ieee") * scale
        scores = tl.where(position[None, :] <= (first_position + row // group)[:, None], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        peak, total = new_peak, total * fade + tl.sum(weights, 1)
        v = tl.load(values + at, mask=stored, other=0.0)
        sums = tl.dot(weights.to(v.dtype), v, sums * fade[:, None], input_precision="ieee")

    total = tl.where(total == 0, 1.0, total)  # a part past the end of the context
    place = place * num_splits + split
    tl.store(out + place[:, None] * dim + k, sums / total[:, None], mask=live[:, None] & (k < dim))
    if out_lse is not None:
        tl.store(out_lse + place, peak + tl.log2(total), mask=live)


@triton.jit
def _merge_kernel(
    parts: tl.tensor,
    lse: tl.tensor,
    out: tl.tensor,
    num_splits: tl.constexpr,
    dim: tl.constexpr,
    block_dim: tl.constexpr,
) -> None:
    place, k = tl.program_id(0), tl.arange(0, block_dim)
    part = place * num_splits + tl.arange(0, num_splits)
    logs = tl.load(lse + part)
    shares = tl.exp2(logs - tl.max(logs, 0))
    sums = tl.load(parts + part[:, None] * dim + k[None, :], mask=k[None, :] < dim, other=0.0)
    tl.store(out + place * dim + k, tl.sum(sums * shares[:, None], 0) / tl.sum(shares, 0), mask=k < dim)


def attend(
    config: ModelConfig, queries: Tensor, kv: Tensor, all_tiles: list[Tiles], positions: Tensor, page_table: Tensor
) -> Tensor:
    dim, block_dim = config.head_dim, max(16, triton.next_power_of_2(config.head_dim))
    out, num_places = torch.empty_like(queries), len(queries) * config.num_heads
    for table, num_rows, num_splits in all_tiles:
        parts, lse = out, None
        if num_splits > 1:
            lse = queries.new_empty(num_places, num_splits, dtype=torch.float32)
            parts = lse.new_empty(num_places, num_splits, dim)
        _attend_kernel[len(table), config.num_kv_heads, num_splits](
            queries, kv, table, positions, page_table, parts, lse, page_table.stride(0), kv.shape[2],
            math.log2(math.e) / math.sqrt(dim), config.num_kv_heads, config.group_size, dim, PAGE_SIZE,
            num_rows, 64, block_dim, num_warps=4, num_stages=3,
        )  # fmt: skip
        if num_splits > 1:
            _merge_kernel[(num_places,)](parts, lse, out, num_splits, dim, block_dim)
    return out
