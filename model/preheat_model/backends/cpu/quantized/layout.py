"""How a quantized matrix lies in memory, and all that its kernels must know when they are compiled.

A unit is 32 inputs, and a line is four of them. One 32-bit word holds a byte for each input of one output's line. A
code is cut into fields of 8, 4, 2 or 1 bits, and narrow fields of several lines share a word. So an output has as many
words in a unit as a code has bits. Each of them lies in a plane of its own, [strips, units, 32 outputs], because memory
delivers several streams faster than one.

Scales and offsets keep their types and their two levels. Each level is [strips, groups or blocks, 32 outputs].
"""

import math
from typing import NamedTuple, Self

from torch import Tensor

from preheat_model.quantized import Coding, Factors, Quantized

UNIT = 32
LINE_INPUTS = 4
LINES = UNIT // LINE_INPUTS
CHUNK = 256  # The kernels take this many inputs through all rows before they go on to the next.
SMALLEST_GROUP = 16
LARGEST_INPUT = 127
LARGEST_SHORT = 32767
_WHOLE_ROW = 1 << 30


class Field(NamedTuple):
    """Some of a code's bits."""

    width: int
    shift: int
    """Its place in the code, and also the number of its first plane."""


class Level(NamedTuple):
    """One level of the scales or of the offsets."""

    dtype: str
    num_inputs: int
    """How many inputs share a number."""


class Format(NamedTuple):
    coding: Coding
    levels: tuple[Level | None, ...]
    """The coarse and the fine scales, then the coarse and the fine offsets."""

    @classmethod
    def of(cls, weight: Quantized) -> Self:
        levels = (*_levels_of(weight.scales, weight.group_size), *_levels_of(weight.offsets, weight.group_size))
        return cls(weight.coding, levels)

    @property
    def fields(self) -> list[Field]:
        widths = [width for width in (8, 4, 2, 1) if self.coding.bits & width]
        return [Field(width, sum(widths[:index])) for index, width in enumerate(widths)]

    @property
    def group_size(self) -> int:
        """The most inputs of a unit that always share a scale and an offset."""
        return math.gcd(UNIT, *(level.num_inputs for level in self.levels if level))

    @property
    def has_integer_scales(self) -> bool:
        """Then sums stay integers across a block of groups."""
        coarse, fine = self.levels[:2]
        if self.coding.is_float8 or not (coarse and fine):
            return False
        return fine.dtype in ("int8", "uint8") and coarse.num_inputs % UNIT == 0

    @property
    def span(self) -> int:
        """How many inputs are rounded with one scale."""
        coarse = self.levels[0]
        if coarse and self.has_integer_scales:
            return math.gcd(CHUNK, coarse.num_inputs)
        return UNIT

    @property
    def value_range(self) -> int:
        if self.coding.table:
            return max(self.coding.table) - min(self.coding.table)
        return (1 << self.coding.bits) - 1

    @property
    def is_signed(self) -> bool:
        """Whether the bytes that are multiplied may be negative. x86 is faster where they are not."""
        return self.value_range > 127

    @property
    def zero(self) -> int:
        """The byte that stands for a value of zero."""
        if self.coding.is_float8:
            return 0
        if self.coding.table:
            return 0 if self.is_signed else -min(self.coding.table)
        return self.coding.zero - 128 * self.is_signed

    @property
    def subtracts_zero(self) -> bool:
        """Whether sums start at minus the zero point times the inputs. Half a group's sum must then fit 16 bits."""
        largest = max(self.zero, self.value_range - self.zero)
        return (
            bool(self.zero) and not self.is_signed and largest * LARGEST_INPUT * self.group_size // 2 <= LARGEST_SHORT
        )

    @property
    def zero_in_offsets(self) -> int:
        """Any other zero point is treated as one more offset."""
        return 0 if self.subtracts_zero else self.zero

    @property
    def has_offsets(self) -> bool:
        return bool(self.zero_in_offsets or self.levels[2])

    def padded_depth(self, depth: int) -> int:
        return depth + -depth % self.span


def has_kernels(weight: Quantized) -> bool:
    return Format.of(weight).group_size >= SMALLEST_GROUP


def level_tensors(weight: Quantized) -> tuple[Tensor | None, ...]:
    """In the order of `Format.levels`."""
    return (*weight.scales, *(weight.offsets or (None, None)))


def _levels_of(factors: Factors | None, group_size: int) -> list[Level | None]:
    def level(numbers: Tensor | None) -> Level | None:
        if factors is None or numbers is None:
            return None
        finest = factors.coarse if factors.fine is None else factors.fine
        num_inputs = group_size * (finest.shape[1] // numbers.shape[1])
        return Level(str(numbers.dtype).removeprefix("torch."), num_inputs if numbers.shape[1] > 1 else _WHOLE_ROW)

    return [level(numbers) for numbers in factors or (None, None)]
