"""Quantized weights, in the one form that every reader gives and every back end takes.

    weight[output, input] = scale * value of the code + offset

The scale and the offset belong to a group of neighbouring inputs. Every stored number keeps its own type, so nothing
is rounded. A code takes a whole byte here, so this form only carries one matrix from a file to a back end.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple, Self, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional


class Coding(NamedTuple):
    """What a code stands for."""

    bits: int
    zero: int = 0
    """Without a table, a code stands for itself minus this."""
    table: tuple[int, ...] | None = None
    """A signed byte for each code of 4 bits."""
    is_float8: bool = False
    """Whether a code is the bits of an E4M3 float."""

    def values(self, codes: Tensor) -> Tensor:
        if self.is_float8:
            return codes.view(torch.float8_e4m3fn).float()
        if self.table:
            return torch.tensor(self.table, dtype=torch.float32, device=codes.device)[codes.int()]
        return codes.float().sub_(self.zero) if self.zero else codes.float()


FP4 = Coding(4, table=(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12))
"""E2M1 floats. The table holds twice each value, so that all are whole. The scales are halved to match."""


class Factors(NamedTuple):
    """A number for each group: a float for each block of groups, times a byte for each group if there is one."""

    coarse: Tensor  # [outputs, blocks] of float16, bfloat16 or float32
    fine: Tensor | None = None  # [outputs, groups] of int8, uint8 or float8_e4m3fn

    def per_group(self) -> Tensor:
        """[outputs, groups] in float32."""
        if self.fine is None:
            return self.coarse.float()
        groups_per_block = self.fine.shape[1] // self.coarse.shape[1]
        return self.coarse.float().repeat_interleave(groups_per_block, dim=1) * self.fine.float()

    def of_rows(self, rows: Tensor | slice) -> "Factors":
        return Factors(self.coarse[rows], None if self.fine is None else self.fine[rows])

    def to(self, device: torch.device) -> "Factors":
        return Factors(self.coarse.to(device), None if self.fine is None else self.fine.to(device))


@dataclass(frozen=True)
class Quantized:
    coding: Coding
    codes: Tensor  # [outputs, inputs] of uint8
    group_size: int
    """The last group of a row may be short."""
    scales: Factors
    offsets: Factors | None = None
    input_order: Tensor | None = None
    """Which of the model's inputs each column of the codes belongs to, where they are not in order."""

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: Tensor | slice) -> Self:
        offsets = self.offsets.of_rows(rows) if self.offsets else None
        return replace(self, codes=self.codes[rows], scales=self.scales.of_rows(rows), offsets=offsets)

    def to(self, device: torch.device) -> Self:
        return replace(
            self,
            codes=self.codes.to(device),
            scales=self.scales.to(device),
            offsets=self.offsets.to(device) if self.offsets else None,
            input_order=None if self.input_order is None else self.input_order.to(device),
        )

    def expand(self) -> Tensor:
        """[outputs, inputs] in float32. This defines the format, and every kernel is tested against it."""
        outputs, inputs = self.shape
        codes = self.codes
        if missing := -inputs % self.group_size:
            codes = functional.pad(codes, (0, missing))
        groups = self.coding.values(codes).reshape(outputs, -1, self.group_size)
        groups *= self.scales.per_group()[..., None]
        if self.offsets:
            groups += self.offsets.per_group()[..., None]
        weight = groups.flatten(1)[:, :inputs]
        if self.input_order is None:
            return weight
        return weight[:, self.input_order.argsort()]


@dataclass(frozen=True)
class Joined:
    """Matrices with the same inputs, one below the other. Each may have a format of its own."""

    parts: tuple[Tensor | Quantized, ...]

    @property
    def shape(self) -> torch.Size:
        return torch.Size((len(self), self.parts[0].shape[1]))

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def __getitem__(self, rows: Tensor | slice) -> "Weight":
        if isinstance(rows, slice):
            rows = torch.arange(len(self))[rows]
        starts = list(accumulate(map(len, self.parts), initial=0))
        owners = torch.bucketize(rows, rows.new_tensor(starts), right=True) - 1
        indices, lengths = owners.unique_consecutive(return_counts=True)
        runs = zip(indices.tolist(), rows.split(lengths.tolist()), strict=True)
        return join([self.parts[index][run - starts[index]] for index, run in runs])

    def expand(self) -> Tensor:
        return torch.cat([expand(part).float() for part in self.parts])


Weight: TypeAlias = Tensor | Quantized | Joined
"""A matrix, [outputs, inputs], as a checkpoint holds it."""


def parts_of(weight: Weight) -> tuple[Tensor | Quantized, ...]:
    return weight.parts if isinstance(weight, Joined) else (weight,)


def expand(weight: Weight) -> Tensor:
    return weight if isinstance(weight, Tensor) else weight.expand()


def join(weights: Sequence[Weight]) -> Weight:
    """One below the other. Neighbours of one format become one part."""
    runs: list[list[Tensor | Quantized]] = []
    for part in (part for weight in weights for part in parts_of(weight)):
        if runs and _format_of(runs[-1][0]) == _format_of(part):
            runs[-1].append(part)
        else:
            runs.append([part])
    parts = tuple(map(_concatenate, runs))
    return parts[0] if len(parts) == 1 else Joined(parts)


def _format_of(part: Tensor | Quantized) -> object:
    if isinstance(part, Tensor):
        return None
    factors = [*part.scales, *(part.offsets or ())]
    types = [None if each is None else (each.dtype, each.shape[1]) for each in factors]
    order = None if part.input_order is None else part.input_order.tolist()
    return part.coding, part.group_size, types, order


def _concatenate(parts: Sequence[Tensor | Quantized]) -> Tensor | Quantized:
    first = parts[0]
    if len(parts) == 1:
        return first
    if isinstance(first, Tensor):
        return torch.cat([expand(part) for part in parts])
    alike = [part for part in parts if isinstance(part, Quantized)]
    offsets = [part.offsets for part in alike if part.offsets]
    return replace(
        first,
        codes=torch.cat([part.codes for part in alike]),
        scales=_concatenate_factors([part.scales for part in alike]),
        offsets=_concatenate_factors(offsets) if offsets else None,
    )


def _concatenate_factors(parts: Sequence[Factors]) -> Factors:
    fine = [part.fine for part in parts if part.fine is not None]
    return Factors(torch.cat([part.coarse for part in parts]), torch.cat(fine) if fine else None)
