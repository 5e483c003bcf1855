"""Reads a matrix's weights, as floats or in the packed layout."""

import triton
import triton.language as tl

from preheat_model.backends.cuda.codes import lifts, small_float, tiny_codes
from preheat_model.backends.packed import ROW_ALIGNMENT

_ROW_ALIGNMENT = tl.constexpr(ROW_ALIGNMENT)
_LEAST_DEPTH = 64
_FLOAT_RUN = tl.constexpr(8)


@triton.jit
def _load_tile(
    plane: tl.tensor, row: tl.tensor, live: tl.tensor, column: tl.tensor, length: tl.constexpr, per_thread: tl.constexpr
) -> tl.tensor:
    """[rows, columns], and zero past the plane's edges."""
    at = plane + row[:, None].to(tl.int64) * length + column[None, :]
    if per_thread is not None:
        at = tl.max_contiguous(at, [1, per_thread])
    return tl.load(at, mask=live[:, None] & (column < length)[None, :], other=0)


@triton.jit
def _load_listed(
    plane: tl.tensor, row: tl.tensor, live: tl.tensor, k: tl.tensor, span: tl.constexpr, depth: tl.constexpr
) -> tl.tensor:
    """Loaded as one list, a factor goes straight to the thread that has its weights."""
    at = plane + row[:, None] * ((depth + span - 1) // span) + (k // span)[None, :]
    exists = live[:, None] & (k < depth)[None, :]
    return tl.reshape(tl.load(tl.ravel(at), mask=tl.ravel(exists), other=0), at.shape)


@triton.jit
def _load_factors(
    plane: tl.tensor,
    form: tl.constexpr,
    row: tl.tensor,
    live: tl.tensor,
    start: tl.tensor,
    span: tl.constexpr,
    depth: tl.constexpr,
    block_depth: tl.constexpr,
) -> tl.tensor:
    """[rows, runs]"""
    if 2 * form.run == 4 * form.per_word:  # a thread has two runs
        k = start + tl.arange(0, block_depth // (2 * form.run)) * (2 * form.run)
        first = _load_listed(plane, row, live, k, span, depth)
        second = first if span % (2 * form.run) == 0 else _load_listed(plane, row, live, k + form.run, span, depth)
        factors = tl.reshape(tl.join(first, second), row.shape[0], block_depth // form.run)
    else:
        factors = _load_listed(plane, row, live, start + tl.arange(0, block_depth // form.run) * form.run, span, depth)
    return factors


@triton.jit
def load_stored(
    planes: tl.tuple,
    form: tl.constexpr,
    row: tl.tensor,
    live: tl.tensor,
    start: tl.tensor,
    depth: tl.constexpr,
    block_depth: tl.constexpr,
) -> tl.tuple:
    """The weights from column `start` on, still packed: words, high bits, and each run's scale and offset."""
    if form is None:
        stored: tl.tuple = (_load_tile(planes.words, row, live, start + tl.arange(0, block_depth), depth, None),)
    else:
        num_words: tl.constexpr = (depth + _ROW_ALIGNMENT - 1) // _ROW_ALIGNMENT * _ROW_ALIGNMENT // form.per_word
        word = start // form.per_word + tl.arange(0, block_depth // form.per_word)
        words = _load_tile(planes.words, row, live, word, num_words, 4)
        highs = words
        if planes.high_bits is not None:
            highs = _load_tile(planes.high_bits, row, live, word, num_words, 4).to(tl.int32)
        scales = _load_factors(planes.scales, form, row, live, start, form.scale_span, depth, block_depth)
        scales = scales.to(tl.float32)
        if planes.fine_scales is not None:
            fine = _load_factors(planes.fine_scales, form, row, live, start, form.group_size, depth, block_depth)
            if form.has_float8_scales:
                fine = small_float(fine.to(tl.int32) << 24, 8, 4) * 2.0**120
            scales *= fine.to(tl.float32)
        offsets = scales * -form.zero
        if planes.offsets is not None:
            own = _load_factors(planes.offsets, form, row, live, start, form.offset_span, depth, block_depth)
            own = own.to(tl.float32)
            if planes.fine_offsets is not None:
                own *= _load_factors(planes.fine_offsets, form, row, live, start, form.group_size, depth, block_depth)
            offsets = own if form.zero == 0 else offsets + own
        stored = (words, highs, scales * form.unit, offsets)
    return stored


@triton.jit
def _in_runs(values: tl.tensor, run: tl.constexpr) -> tl.tensor:
    return tl.reshape(values, values.shape[0], values.shape[1] // run, run)


@triton.jit
def sum_runs(stored: tl.tuple, form: tl.constexpr, inputs: tl.tensor) -> tl.tensor:
    """[rows, runs] of products with float32 inputs. Summing further would make threads wait for each other."""
    if form is None:
        sums = tl.sum(_in_runs(stored[0].to(tl.float32) * inputs, _FLOAT_RUN), 2)
    else:
        words, highs, scales, offsets = stored
        terms = tiny_codes(words, highs, form) * (inputs * lifts(form, inputs.shape[1]))
        sums = tl.sum(_in_runs(terms, form.run), 2) * scales
        sums += tl.sum(_in_runs(inputs, form.run), 2) * offsets
    return sums


@triton.jit
def widen(stored: tl.tuple, form: tl.constexpr) -> tl.tensor:
    """[rows, columns] of floats. Those past the matrix's last column are finite."""
    if form is None:
        weights = stored[0]
    else:
        words, highs, scales, offsets = stored
        codes = tiny_codes(words, highs, form)
        lifted = _in_runs(codes * lifts(form, codes.shape[1]), form.run)
        weights = tl.reshape(lifted * scales[:, :, None] + offsets[:, :, None], codes.shape)
    return weights


@triton.jit
def input_of(planes: tl.tuple, expert: tl.tensor, column: tl.tensor, depth: tl.constexpr) -> tl.tensor:
    """Which input each column of the weights belongs to."""
    if planes.input_order is not None:
        column = tl.load(planes.input_order + expert * depth + column, mask=column < depth, other=0)
    return column


@triton.jit
def _load_piece(
    vector: tl.tensor, planes: tl.tuple, expert: tl.tensor, column: tl.tensor, depth: tl.constexpr
) -> tl.tensor:
    return tl.load(vector + input_of(planes, expert, column, depth), mask=column < depth, other=0.0).to(tl.float32)


@triton.jit
def load_inputs(
    vector: tl.tensor,
    planes: tl.tuple,
    form: tl.constexpr,
    expert: tl.tensor,
    start: tl.constexpr,
    depth: tl.constexpr,
    block_rows: tl.constexpr,
    block_depth: tl.constexpr,
) -> tl.tensor:
    """In float32, for `sum_runs`. Each value goes to the thread that has its weights, so none waits for another."""
    if form is None:
        column = tl.broadcast_to(start + tl.arange(0, block_depth)[None, :], block_rows, block_depth)
        values = _load_piece(vector, planes, expert, column, depth)
    else:
        per_thread: tl.constexpr = 4 * form.per_word
        column = start + tl.arange(0, block_depth // per_thread)[:, None] * per_thread + tl.arange(0, 8)[None, :]
        values = _load_piece(vector, planes, expert, column, depth)
        second = _load_piece(vector, planes, expert, column + 8, depth)
        if per_thread == 32:
            values = tl.join(values, _load_piece(vector, planes, expert, column + 16, depth))
            second = tl.join(second, _load_piece(vector, planes, expert, column + 24, depth))
        pieces = tl.reshape(tl.join(values, second), column.shape[0], 8, per_thread // 8)
        values = tl.reshape(tl.permute(pieces, 0, 2, 1), 1, block_depth)
    return values


def padded_depth(depth: int) -> int:
    return max(_LEAST_DEPTH, 1 << (depth - 1).bit_length())
