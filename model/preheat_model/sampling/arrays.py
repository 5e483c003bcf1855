"""The sampler is written in what NumPy and torch have in common. These are the few operations that differ.

On a CPU it runs on NumPy, because a step leaves the caches cold, and then each call into torch takes 20 microseconds.
"""

from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from preheat_model.backends.base import Upload

Array: TypeAlias = Any
"""A tensor, or an array of NumPy's. Operations work along the rows of [draws, candidates]."""

_COMB = 32


class DeviceArrays:
    xp: Any = torch

    def __init__(self, upload: Upload) -> None:
        self._upload = upload

    def view(self, tensor: Tensor) -> Array:
        return tensor

    def upload(self, array: NDArray[Any]) -> Array:
        return self._upload(array)

    def gather(self, values: Array, columns: Array) -> Array:
        return values.gather(1, columns)

    def look_up(self, table: Array, indices: Array) -> Array:
        return table[indices.long()]

    def whole_numbers(self, values: Array) -> Array:
        return values.long()

    def softmax(self, logits: Array) -> Array:
        return self.view(torch.as_tensor(logits).softmax(1))

    def log_softmax(self, logits: Array) -> Array:
        return self.view(torch.as_tensor(logits).log_softmax(1))

    def highest(self, values: Array) -> Array:
        return values.amax(1, keepdim=True)

    def best_values(self, values: Array, count: int) -> Array:
        """Sorted, the best first."""
        return values.topk(count).values

    def best_columns(self, values: Array, count: int) -> Array:
        """The best first. In a long row, they lie in the groups that have the best maxima."""
        num_rows, width = values.shape
        if width % _COMB or width < 4 * count * _COMB:
            return self._rank(values, min(count, width))
        groups = self._rank(self.highest(values.reshape(num_rows, _COMB, -1))[:, 0], count)
        columns = (groups[:, :, None] + self.upload(np.arange(0, width, width // _COMB))).reshape(num_rows, -1)
        return self.gather(columns, self._rank(self.gather(values, columns), count))

    def _rank(self, values: Array, count: int) -> Array:
        return values.topk(count).indices


class HostArrays(DeviceArrays):
    xp = np

    def __init__(self) -> None:
        pass

    def view(self, tensor: Tensor) -> Array:
        return tensor.numpy()

    def upload(self, array: NDArray[Any]) -> Array:
        return array

    def gather(self, values: Array, columns: Array) -> Array:
        return values[np.arange(len(values))[:, None], columns]

    def look_up(self, table: Array, indices: Array) -> Array:
        return table.take(indices, axis=0)

    def whole_numbers(self, values: Array) -> Array:
        return values.astype(np.int64)

    def highest(self, values: Array) -> Array:
        return np.maximum.reduce(values, 1, keepdims=True)

    def best_values(self, values: Array, count: int) -> Array:
        num_rows, width = values.shape
        if count == width:
            return np.sort(values)[:, ::-1]
        if width % _COMB or width < 2 * count * _COMB:
            return np.sort(np.partition(values, -count)[:, -count:])[:, ::-1]
        # So many groups have a value that reaches their bound. Few other values do, unless many are tied with it.
        bounds = np.partition(values.reshape(num_rows, _COMB, -1).max(1), -count)[:, -count, None]
        best = bounds.repeat(count, axis=1)
        for row, bound, target in zip(values, bounds, best, strict=True):
            above = np.sort(row.take((row > bound).nonzero()[0]))[: -count - 1 : -1]
            target[: len(above)] = above
        return best

    def _rank(self, values: Array, count: int) -> Array:
        columns = values.argpartition(-count)[:, -count:]
        return self.gather(columns, self.gather(values, columns).argsort()[:, ::-1])


def arrays_for(logits: Tensor, upload: Upload) -> DeviceArrays:
    return HostArrays() if logits.is_cpu else DeviceArrays(upload)
