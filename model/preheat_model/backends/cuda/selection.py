"""The sampler's operations that torch would run as a sort, as many small kernels, or on one processor.

They never wait for the host, and any row, even of NaN, gives columns that exist. A row's result depends on no other.
Floats are compared as integers of the same order, so a threshold is found bit by bit, with nothing sorted.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

SHORT_ROW = 8192
"""The most that one program holds."""
MAX_RANKS = 64

_BLOCK = 2048
_DIGIT_BITS = 4
_LOWEST = tl.constexpr(-(1 << 31))


@triton.jit
def _ordered(values: tl.tensor) -> tl.tensor:
    return _flip_negatives(values.to(tl.int32, bitcast=True))


@triton.jit
def _flip_negatives(bits: tl.tensor) -> tl.tensor:
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _as_floor(key: tl.tensor) -> tl.tensor:
    """Below minus infinity lie NaNs, and the search ends there if the whole row falls short."""
    return tl.where(key == _LOWEST, float("-inf"), _flip_negatives(key).to(tl.float32, bitcast=True))


@triton.jit
def _reaches(mass: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    return (mass >= wanted) & (mass > 0)


@triton.jit
def _bisect(keys: tl.tensor, masses: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """The highest key that, with all above it, has the wanted mass."""
    floor = tl.full([], _LOWEST, tl.int32)
    for done in range(32):
        higher = floor ^ (tl.full([], 1, tl.int32) << (31 - done))
        floor = tl.where(_reaches(tl.sum(tl.where(keys >= higher, masses, 0), 0), wanted), higher, floor)
    return floor


@triton.jit
def _load_row(rows: tl.tensor, column: tl.tensor, width: int, other: tl.constexpr) -> tl.tensor:
    return tl.load(rows + tl.program_id(0).to(tl.int64) * width + column, mask=column < width, other=other)


@triton.jit(do_not_specialize=["width", "count"])
def _rank_kernel(
    values: tl.tensor,
    unsorted: tl.tensor,
    out: tl.tensor,
    width: int,
    count: int,
    block: tl.constexpr,
    block_ranks: tl.constexpr,
) -> None:
    column = tl.arange(0, block)
    place = tl.arange(0, block_ranks)
    keys = _ordered(_load_row(values, column, width, 0.0))
    live = column < width
    floor = _bisect(keys, live.to(tl.int32), count)
    above = live & (keys > floor)
    tied = live & (keys == floor)
    # The best fill the list from its start. Those tied with the last one fill it from its end, as far as they fit.
    before = tl.cumsum(above.to(tl.int32) + (tied.to(tl.int32) << 16), 0)
    target = tl.where(above, (before & 0xFFFF) - 1, count - (before >> 16))
    unsorted += tl.program_id(0) * count
    tl.store(unsorted + target, column, mask=above | (tied & (target >= tl.sum(above.to(tl.int32), 0))))
    tl.debug_barrier()
    chosen = tl.load(unsorted + place, mask=place < count, other=width)
    best = _ordered(_load_row(values, chosen, width, 0.0))
    is_ahead = (best[None, :] > best[:, None]) | (
        (best[None, :] == best[:, None]) & (chosen[None, :] < chosen[:, None])
    )
    rank = tl.sum((is_ahead & (place[None, :] < count)).to(tl.int32), 1)
    tl.store(out + tl.program_id(0) * count + rank, chosen, mask=place < count)


def rank(values: Tensor, count: int) -> Tensor:
    """The columns of a short row's best values, the best first."""
    unsorted = values.new_empty(len(values), count, dtype=torch.int32)
    out = torch.empty_like(unsorted, dtype=torch.int64)
    block, warps = _short_block(values)
    _rank_kernel[(len(values),)](
        _aligned(values), unsorted, out, values.shape[1], count, block, MAX_RANKS, num_warps=warps
    )
    return out


@triton.jit(do_not_specialize=["width"])
def _short_floor_kernel(
    keys: tl.tensor, masses: tl.tensor, wanted: tl.tensor, out: tl.tensor, width: int, block: tl.constexpr
) -> None:
    column = tl.arange(0, block)
    row = tl.program_id(0)
    ordered = _ordered(_load_row(keys, column, width, 0.0))
    tl.store(out + row, _as_floor(_bisect(ordered, _load_row(masses, column, width, 0.0), tl.load(wanted + row))))


@triton.jit(do_not_specialize=["num_done"])
def _long_floor_kernel(
    keys: tl.tensor,
    masses: tl.tensor,
    wanted: tl.tensor,
    floors: tl.tensor,
    sums: tl.tensor,
    out: tl.tensor,
    num_done: int,
    width: tl.constexpr,
    block: tl.constexpr,
    block_blocks: tl.constexpr,
    digit_bits: tl.constexpr,
) -> None:
    """One round of the search, for one block of a row. It settles the last round's digit, and weighs the next.

    `floors` is [rows, rounds], and `sums` is [rows, rounds, blocks, digits].
    """
    num_rounds: tl.constexpr = 32 // digit_bits
    num_digits: tl.constexpr = 1 << digit_bits
    row = tl.program_id(0)
    index = tl.program_id(1)
    num_blocks = tl.cdiv(width, block)
    this_round = row * num_rounds + num_done
    digit = tl.arange(0, num_digits)
    floor = tl.full([], _LOWEST, tl.int32)
    if num_done > 0:
        each = tl.arange(0, block_blocks)[:, None]
        earlier = sums + ((this_round - 1) * num_blocks + each) * num_digits + digit[None, :]
        totals = tl.sum(tl.load(earlier, mask=each < num_blocks, other=0.0), 0)
        settled = tl.max(tl.where(_reaches(totals, tl.load(wanted + row)), digit, 0), 0)
        floor = tl.load(floors + this_round - 1) ^ (settled << (32 - num_done * digit_bits))
    if num_done == num_rounds:
        tl.store(out + row, _as_floor(floor))
    else:
        column = index * block + tl.arange(0, block)
        ordered = _ordered(_load_row(keys, column, width, 0.0))
        own = _load_row(masses, column, width, 0.0)
        tried = floor ^ (digit << (32 - (num_done + 1) * digit_bits))
        weighed = tl.sum(tl.where(ordered[None, :] >= tried[:, None], own[None, :], 0.0), 1)
        tl.store(sums + (this_round * num_blocks + index) * num_digits + digit, weighed)
        tl.store(floors + this_round, floor, mask=index == 0)


def floor_at_mass(keys: Tensor, masses: Tensor, wanted: Tensor) -> Tensor:
    num_rows, width = keys.shape
    out = keys.new_empty(len(keys), 1)
    operands = (_aligned(keys), _aligned(masses), wanted)
    if width <= SHORT_ROW:
        block, warps = _short_block(keys)
        _short_floor_kernel[(num_rows,)](*operands, out, width, block, num_warps=warps)
        return out
    num_rounds = 32 // _DIGIT_BITS
    num_blocks = -(-width // _BLOCK)
    floors = keys.new_empty(num_rows, num_rounds, dtype=torch.int32)
    sums = keys.new_empty(num_rows, num_rounds, num_blocks, 1 << _DIGIT_BITS)
    for num_done in range(num_rounds + 1):
        _long_floor_kernel[num_rows, num_blocks if num_done < num_rounds else 1](
            *operands, floors, sums, out, num_done, width, _BLOCK, triton.next_power_of_2(num_blocks), _DIGIT_BITS
        )
    return out


@triton.jit
def _weigh_kernel(logits: tl.tensor, sums: tl.tensor, width: tl.constexpr, block: tl.constexpr) -> None:
    """Each block's peak, and its sum of exponentials under that peak."""
    x = _load_row(logits, tl.program_id(1) * block + tl.arange(0, block), width, float("-inf"))
    peak = tl.max(x, 0)
    sums += 2 * (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1))
    tl.store(sums, peak)
    tl.store(sums + 1, tl.sum(tl.exp(x - tl.where(peak == float("-inf"), 0.0, peak)), 0))


@triton.jit
def _softmax_kernel(
    logits: tl.tensor,
    sums: tl.tensor,
    out: tl.tensor,
    width: tl.constexpr,
    block: tl.constexpr,
    block_blocks: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    each = tl.arange(0, block_blocks)
    column = tl.program_id(1) * block + tl.arange(0, block)
    sums += 2 * (row * tl.num_programs(1) + each)
    live = each < tl.num_programs(1)
    peaks = tl.load(sums, mask=live, other=float("-inf"))
    peak = tl.max(peaks, 0)
    total = tl.sum(tl.load(sums + 1, mask=live, other=0.0) * tl.exp(peaks - peak), 0)
    shares = tl.exp(_load_row(logits, column, width, 0.0) - peak) / total
    tl.store(out + row.to(tl.int64) * width + column, shares, mask=column < width)


def softmax(logits: Tensor) -> Tensor:
    """Torch gives a row to one processor, which takes several times as long for one stream."""
    logits = _aligned(logits)
    num_rows, width = logits.shape
    grid = (num_rows, -(-width // _BLOCK))
    out = torch.empty_like(logits)
    sums = logits.new_empty(*grid, 2)
    _weigh_kernel[grid](logits, sums, width, _BLOCK)
    _softmax_kernel[grid](logits, sums, out, width, _BLOCK, triton.next_power_of_2(grid[1]))
    return out


@triton.jit(do_not_specialize=["random_bits", "bits_stride", "width"])
def _pick_kernel(
    weights: tl.tensor,
    random_bits: tl.tensor,
    out: tl.tensor,
    bits_stride: int,
    width: int,
    num_bits: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    column = tl.arange(0, block)
    shares = _load_row(weights, column, width, 0.0)
    whole = (shares / tl.sum(shares, 0) * 2.0 ** (62 - num_bits)).to(tl.int64)
    point = tl.sum(whole, 0) * tl.load(random_bits + row * bits_stride) >> num_bits
    tl.store(out + row, tl.sum(((tl.cumsum(whole, 0) <= point) & (column < width - 1)).to(tl.int32), 0))


def pick(weights: Tensor, random_bits: Tensor, num_bits: int) -> Tensor:
    out = weights.new_empty(len(weights), 1, dtype=torch.int64)
    block, warps = _short_block(weights)
    _pick_kernel[(len(weights),)](
        _aligned(weights),
        random_bits,
        out,
        random_bits.stride(0),
        weights.shape[1],
        num_bits,
        block,
        num_warps=warps,
    )
    return out


def _short_block(rows: Tensor) -> tuple[int, int]:
    """A block's size and warps. There are few, so that there is little to compile."""
    return next(choice for choice in ((128, 1), (2048, 4), (SHORT_ROW, 16)) if choice[0] >= rows.shape[1])


def _aligned(rows: Tensor) -> Tensor:
    """Triton would compile anew for an address off a 16-byte boundary, as some rows of an odd vocabulary have."""
    if rows.storage_offset() * rows.itemsize % 16:
        return rows.clone(memory_format=torch.contiguous_format)
    return rows.contiguous()
