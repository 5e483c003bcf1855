"""Rounds a matrix to the codings of llama.cpp's K-quants, searching for the scales that lose least.

Every step is one correctly rounded operation on each element, and sums are taken in a fixed order. So the bits depend
on neither the device nor its threads, and stored KV stays valid.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from preheat_model.quantized import Coding, Factors, Quantized

BLOCK = 256
"""The inputs that share a float, where scales have two levels."""

# In each trial, a group's lowest and highest weights lie this many steps beyond the first and the last code.
_OVERHANGS = ((0, 0), (0, 0.6), (0.6, 0), (0, -0.6), (-0.6, 0))
# The same without offsets, for the weight that is furthest from zero.
_CENTRED_OVERHANGS = (0, 0.35, -0.35, 0.7, -0.7)
_LARGEST_UNSIGNED = 63
_LARGEST_SIGNED = 127
_TINY = 1e-30
_HALF_OF_LEAST_FLOAT16 = 2**-25


class Scheme(NamedTuple):
    coding: Coding
    group_size: int
    has_blocks: bool

    @classmethod
    def of(cls, bits: int, inputs: int) -> "Scheme":
        """Q4_K, Q5_K or Q6_K where whole blocks fill a row. Otherwise, one float16 for each group, as in Q5_0."""
        centred = Coding(bits, zero=1 << (bits - 1))
        if inputs % BLOCK:
            return cls(centred, 32, has_blocks=False)
        if bits == 6:
            return cls(centred, 16, has_blocks=True)
        return cls(Coding(bits), 32, has_blocks=True)

    @property
    def bits_per_weight(self) -> float:
        """As a GGUF file packs it."""
        if not self.has_blocks:
            return self.coding.bits + 16 / self.group_size
        if self.has_offsets:
            return self.coding.bits + 2 * (6 / self.group_size + 16 / BLOCK)
        return self.coding.bits + 8 / self.group_size + 16 / BLOCK

    @property
    def has_offsets(self) -> bool:
        return self.coding.zero == 0

    @property
    def lowest(self) -> int:
        return -self.coding.zero

    @property
    def highest(self) -> int:
        return (1 << self.coding.bits) - 1 - self.coding.zero


class Grid(NamedTuple):
    """The values that the weights of each group may take."""

    scales: Factors
    offsets: Factors | None = None

    def of_rows(self, rows: slice) -> "Grid":
        return Grid(self.scales.of_rows(rows), self.offsets.of_rows(rows) if self.offsets else None)


def find_grid(weight: Tensor, scheme: Scheme, importance: Tensor) -> Grid:
    """`importance` says how much an error counts, for each input."""
    groups = _to_groups(weight, scheme.group_size)
    counts = _to_groups(importance[None], scheme.group_size).repeat(1, len(weight))
    if not scheme.has_offsets:
        scales = _fit_scales(groups, counts, scheme).view(len(weight), -1)
        if scheme.has_blocks:
            return Grid(_in_two_levels(scales, scheme, _LARGEST_SIGNED, torch.int8))
        return Grid(Factors(scales.half()))
    line = _fit_lines(groups, counts, scheme)
    factors = _in_two_levels(line.scales.view(len(weight), -1), scheme, _LARGEST_UNSIGNED, torch.uint8)
    # The offset makes up for what rounding did to the scale.
    offsets = line.mean_weights - factors.per_group().flatten() * line.mean_codes
    depths = _in_two_levels((-offsets).clamp_(min=0).view(len(weight), -1), scheme, _LARGEST_UNSIGNED, torch.uint8)
    return Grid(factors, depths._replace(coarse=-depths.coarse))


def round_to_grid(weight: Tensor, scheme: Scheme, grid: Grid) -> Quantized:
    """A weight that is not finite has left its group with such a scale, so it still spoils its output."""
    outputs, inputs = weight.shape
    groups = _padded(weight, scheme.group_size).to(torch.float32, copy=True).view(outputs, -1, scheme.group_size)
    if grid.offsets:
        groups -= grid.offsets.per_group()[..., None]
    groups *= grid.scales.per_group().reciprocal().nan_to_num_(0, 0, 0)[..., None]
    groups.nan_to_num_().round_().clamp_(scheme.lowest, scheme.highest)
    codes = groups.add_(scheme.coding.zero).to(torch.int16).to(torch.uint8).flatten(1)[:, :inputs]
    return Quantized(scheme.coding, codes.contiguous(), scheme.group_size, grid.scales, grid.offsets)


class _Line(NamedTuple):
    """For each group, the weights as a line through the codes: its slope, and a point on it."""

    scales: Tensor
    mean_codes: Tensor
    mean_weights: Tensor


def _fit_lines(groups: Tensor, counts: Tensor, scheme: Scheme) -> _Line:
    """Each trial rounds the weights, and fits a line to its codes by least squares."""
    shares = counts * total(counts.clone()).reciprocal()
    mean_weights = total(shares * groups)
    centred = (groups - mean_weights) * shares
    low = groups.amin(0).clamp_(max=0)
    span = (groups.amax(0) - low).clamp_(min=_TINY)
    places = (groups - low) / span
    codes = torch.empty_like(groups)
    terms = groups.new_empty(len(groups), 3, groups.shape[1])
    sums = groups.new_empty(len(_OVERHANGS), 3, groups.shape[1])
    for trial, (below, above) in enumerate(_OVERHANGS):
        torch.mul(places, below + scheme.highest + above, out=codes)
        codes.sub_(below).round_().clamp_(0, scheme.highest)
        torch.mul(codes, shares, out=terms[:, 0])
        torch.mul(codes, terms[:, 0], out=terms[:, 1])
        torch.mul(codes, centred, out=terms[:, 2])
        sums[trial] = total(terms)
    mean_codes, mean_squares, covariances = sums.unbind(1)
    variances = mean_squares - mean_codes * mean_codes
    # Where all codes of a group are equal, any slope fits them.
    scales = torch.where(variances > 1e-3, covariances / variances, span * (1 / scheme.highest))
    # An offset cannot be positive. A line that would need such a one goes through zero instead.
    is_free = mean_weights <= scales * mean_codes
    products = covariances + mean_codes * mean_weights
    scales = torch.where(is_free, scales, products / mean_squares.clamp(min=_TINY))
    explained = torch.where(is_free, scales * covariances, scales * products - mean_weights * mean_weights)
    best = explained.max(0, keepdim=True).indices
    return _Line(scales.gather(0, best)[0], mean_codes.gather(0, best)[0], mean_weights)


def _fit_scales(groups: Tensor, counts: Tensor, scheme: Scheme) -> Tensor:
    """The weight that is furthest from zero gets the lowest code, since that has no counterpart above zero."""
    low = groups.amin(0)
    high = groups.amax(0)
    extremes = torch.where(high > -low, high, low)
    places = groups * extremes.reciprocal().nan_to_num_(0, 0, 0)
    counted = groups * counts
    codes = torch.empty_like(groups)
    terms = groups.new_empty(len(groups), 2, groups.shape[1])
    sums = groups.new_empty(len(_CENTRED_OVERHANGS), 2, groups.shape[1])
    for trial, overhang in enumerate(_CENTRED_OVERHANGS):
        torch.mul(places, scheme.lowest - overhang, out=codes)
        codes.round_().clamp_(scheme.lowest, scheme.highest)
        torch.mul(codes, counted, out=terms[:, 0])
        torch.mul(codes.mul_(codes), counts, out=terms[:, 1])
        sums[trial] = total(terms)
    products, squares = sums.unbind(1)
    scales = products / squares.clamp(min=_TINY)
    best = (scales * products).max(0, keepdim=True).indices
    return scales.gather(0, best)[0]


def _in_two_levels(numbers: Tensor, scheme: Scheme, largest: int, dtype: torch.dtype) -> Factors:
    blocks = numbers.unflatten(1, (-1, BLOCK // scheme.group_size))
    # The smallest floats have so few digits that rounding one down would cut off the block's largest number.
    coarse = (blocks.abs().amax(-1) * (1 / largest) + _HALF_OF_LEAST_FLOAT16).half()
    fine = (blocks / coarse.float()[..., None]).nan_to_num_(0, 0, 0).round_().clamp_(-largest, largest)
    return Factors(coarse, fine.flatten(1).to(dtype))


def _padded(weight: Tensor, group_size: int) -> Tensor:
    if missing := -weight.shape[1] % group_size:
        return functional.pad(weight, (0, missing))
    return weight.contiguous()


def _to_groups(weight: Tensor, group_size: int) -> Tensor:
    """[group size, groups] in float32, so that every operation runs along long rows."""
    return _padded(weight, group_size).view(-1, group_size).t().contiguous().float()


def total(terms: Tensor) -> Tensor:
    """The sum over the first dimension, by halves. It overwrites `terms`."""
    while len(terms) > 1:
        terms, rest = terms.chunk(2)
        terms[: len(rest)].add_(rest)
    return terms[0]
