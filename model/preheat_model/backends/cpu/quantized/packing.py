"""Copies a quantized matrix into the planes that `layout` describes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from preheat_model.backends.cpu.arena import Arena
from preheat_model.backends.cpu.compiling import entry_point, inline
from preheat_model.backends.cpu.packing import STRIP
from preheat_model.backends.cpu.quantized.layout import LINES, UNIT, Format, level_tensors
from preheat_model.backends.cpu.vectors import LANES
from preheat_model.quantized import Quantized

# A matrix is known to its kernels by a header of 64-bit integers. After these come each level's address and length.
PLANES, PLANE_BYTES, NUM_UNITS, LEVELS = range(4)

_BITS_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_FLOAT8_NAN = 0x7F
# Planes whose distance is a multiple of 4 KiB would compete for the same sets of the cache. These count units.
_STAGGER = 5
_STAGGER_PERIOD = 32


class PackedMatrix:
    """Given a gate and an up projection, each strip gets a panel of both."""

    def __init__(self, weights: Sequence[Quantized], arena: Arena) -> None:
        """This only takes the memory."""
        self.format = Format.of(weights[0])
        self._depth = self.format.padded_depth(weights[0].shape[1])
        num_units = self._depth // UNIT
        num_strips = -(-len(weights[0]) * len(weights) // STRIP)
        length = num_strips * num_units
        self._planes = arena.take(
            [self.format.coding.bits, length + (_STAGGER - length) % _STAGGER_PERIOD, STRIP], torch.int32
        )
        self._levels = {
            number: arena.take([num_strips, -(-self._depth // level.num_inputs), STRIP], getattr(torch, level.dtype))
            for number, level in enumerate(self.format.levels)
            if level
        }
        header = [self._planes.data_ptr(), self._planes[0].nbytes, num_units]
        for level in map(self._levels.get, range(len(self.format.levels))):
            header += (0, 0) if level is None else (level.data_ptr(), level.shape[1])
        self.header = torch.tensor(header)
        self.tensors = [self.header, self._planes, *self._levels.values()]

    def fill(self, weights: Sequence[Quantized]) -> None:
        for side, weight in enumerate(weights):
            codes = weight.codes
            if excess := self._depth - codes.shape[1]:
                codes = functional.pad(codes, (0, excess))
            words = codes.contiguous().numpy().view(np.int32)
            for field in self.format.fields:
                _pack_field(words, *field, self._planes.numpy(), side, len(weights))
            sources = list(level_tensors(weight))
            if self.format.coding.is_float8:
                sources[0] = _spoiled_where_nan(weight.scales.coarse, codes)
            for number, source in enumerate(sources):
                if source is not None:
                    _pack_level(_bits(source.contiguous()), _bits(self._levels[number]), side, len(weights))


def _bits(numbers: Tensor) -> NDArray[Any]:
    return numbers.view(_BITS_OF_SIZE[numbers.element_size()]).numpy()


def _spoiled_where_nan(scales: Tensor, codes: Tensor) -> Tensor:
    """The kernels would read a NaN as a number, so the scales of its output carry it."""
    return scales.masked_fill((codes & _FLOAT8_NAN).amax(1, keepdim=True) == _FLOAT8_NAN, torch.nan)


@inline
def _place_of(output: int, side: int, num_sides: int) -> tuple[int, int]:
    """Its strip and its lane."""
    return divmod((output // LANES * num_sides + side) * LANES + output % LANES, STRIP)


@entry_point
def _pack_level(numbers: NDArray[Any], level: NDArray[Any], side: int, num_sides: int) -> None:
    for output in range(len(numbers)):
        strip, lane = _place_of(output, side, num_sides)
        for index in range(min(numbers.shape[1], level.shape[1])):
            level[strip, index, lane] = numbers[output, index]


@entry_point
def _pack_field(
    words: NDArray[np.int32], width: int, shift: int, planes: NDArray[np.int32], side: int, num_sides: int
) -> None:
    for output in range(len(words)):
        strip, lane = _place_of(output, side, num_sides)
        # A constant width lets the compiler unroll the inner loops.
        if width == 8:
            _pack_row(words[output], 8, shift, planes, strip, lane)
        elif width == 4:
            _pack_row(words[output], 4, shift, planes, strip, lane)
        elif width == 2:
            _pack_row(words[output], 2, shift, planes, strip, lane)
        else:
            _pack_row(words[output], 1, shift, planes, strip, lane)


@inline
def _pack_row(
    words: NDArray[np.int32], width: int, shift: int, planes: NDArray[np.int32], strip: int, lane: int
) -> None:
    num_units = len(words) // LINES
    lines_per_word = LINES // width
    mask = ((1 << width) - 1) * 0x01010101
    for plane in range(width):
        target = planes[shift + plane, strip * num_units :]
        for unit in range(num_units):
            packed = 0
            for slot in range(lines_per_word):
                word = words[np.uint64(unit * LINES + plane * lines_per_word + slot)]
                packed |= (word >> shift & mask) << slot * width
            target[unit, lane] = packed
