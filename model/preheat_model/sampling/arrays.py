"""The sampler is written in what NumPy and torch have in common. These are the few operations that differ.

On a CPU it runs on NumPy, because a step leaves the caches cold, and then each call into torch takes 20 microseconds.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from preheat_model.backends.base import Upload
from preheat_model.sampling.params import DRAW_BITS, Draw

Array: TypeAlias = Any
"""A tensor, or an array of NumPy's. Operations work along the rows of [draws, candidates]."""

ValueOf = Callable[[Draw], float | tuple[float, ...]]

_COMB = 32
_FIRST_RANKS = 512  # Selecting this many costs about the same as selecting a few.
_SUM_BITS = 50


def total(values: Array) -> Array:
    return values.sum(axis=1, keepdims=True)


def tabulate(draws: Sequence[Draw], value_of: ValueOf, dtype: type) -> NDArray[Any]:
    return np.array(list(map(value_of, draws)), dtype).reshape(len(draws), -1)


class DeviceArrays:
    xp: Any = torch

    def __init__(self, upload: Upload) -> None:
        self._upload = upload

    def view(self, tensor: Tensor) -> Array:
        return tensor

    def upload(self, array: NDArray[Any]) -> Array:
        return self._upload(array)

    def per_draw(self, draws: Sequence[Draw], value_of: ValueOf, dtype: type) -> Array:
        """An array [draws, values] of the draws' settings. A stage that reads them only this way can be replayed."""
        return self.upload(tabulate(draws, value_of, dtype))

    def download(self, arrays: Sequence[Array]) -> Callable[[], list[NDArray[Any]]]:
        """Start copying the arrays to the host, and return a function that waits for the copies."""
        copies = [array.to("cpu", non_blocking=array.is_cuda, copy=True) for array in arrays]
        arrived = torch.cuda.current_stream().record_event() if arrays[0].is_cuda else None

        def wait() -> list[NDArray[Any]]:
            if arrived:
                arrived.synchronize()
            return [copy.numpy() for copy in copies]

        return wait

    def spaced_columns(self, width: int, count: int, like: Array) -> Array:
        """The indices of `count` evenly spaced columns."""
        return self.xp.arange(0, width, width // count, device=like.device)

    def zeros(self, shape: tuple[int, ...], like: Array) -> Array:
        """An array of zeros, as 32-bit integers."""
        return self.xp.zeros(shape, dtype=self.xp.int32, device=like.device)

    def add_at(self, values: Array, places: Array, amounts: Array) -> None:
        """Add amounts at flat indices into `values`. An index that occurs twice gets both amounts."""
        values.view(-1).index_add_(0, places, amounts.to(values.dtype))

    def fill_at(self, row: Array, columns: Array, value: int) -> None:
        row.index_fill_(0, columns, value)

    def change_where(self, is_changed: Array, change: Callable[..., Array], values: Array, *operands: Array) -> Array:
        """`change(values, *operands)` where the mask is set, and `values` elsewhere. It may overwrite `values`."""
        return torch.where(is_changed, change(values, *operands), values)

    def gather(self, values: Array, columns: Array) -> Array:
        return values.gather(1, columns)

    def look_up(self, table: Array, indices: Array) -> Array:
        return table[indices.long()]

    def whole_numbers(self, values: Array) -> Array:
        return values.long()

    def floats(self, values: Array) -> Array:
        return values.float()

    def softmax(self, logits: Array) -> Array:
        return self.view(torch.as_tensor(logits).softmax(1))

    def log_softmax(self, logits: Array) -> Array:
        return self.view(torch.as_tensor(logits).log_softmax(1))

    def highest(self, values: Array) -> Array:
        return values.amax(1, keepdim=True)

    def best_values(self, values: Array, count: int) -> Array:
        """The `count` highest values of each row, in descending order."""
        return values.topk(count).values

    def best_columns(self, values: Array, count: int) -> Array:
        """The columns of the highest values, best first.

        In a long row, they lie in the groups with the highest maxima.
        """
        num_rows, width = values.shape
        if width % _COMB or width < 4 * count * _COMB:
            return self._rank(values, min(count, width))
        groups = self._rank(self.highest(values.reshape(num_rows, _COMB, -1))[:, 0], count)
        columns = (groups[:, :, None] + self.spaced_columns(width, _COMB, values)).reshape(num_rows, -1)
        return self.gather(columns, self._rank(self.gather(values, columns), count))

    def floor_at_mass(self, keys: Array, masses: Array, wanted: Array, count: int = _FIRST_RANKS) -> Array:
        """The key at which the best-keyed tokens reach the wanted mass. With None, the keys are the masses.

        Only as many are ranked as it takes: a whole vocabulary costs more than the rest of sampling.
        """
        count = min(count, keys.shape[1])
        if masses is None:
            ranked = ranked_masses = self.best_values(keys, count)
        else:
            columns = self.best_columns(keys, count)
            ranked = self.gather(keys, columns)
            ranked_masses = self.gather(masses, columns)
        last = total(self.running_sum(ranked_masses) < self.whole_numbers(wanted * 2.0**_SUM_BITS))
        floor = self.gather(ranked, last - (last == count) * 1)
        is_short = last[:, 0] == count
        if count < keys.shape[1] and is_short.any():
            fewer_masses = None if masses is None else masses[is_short]
            floor[is_short] = self.floor_at_mass(keys[is_short], fewer_masses, wanted[is_short], count * 16)
        return floor

    def running_sum(self, shares: Array) -> Array:
        """A cumulative sum in fixed point, because a float32 would stop growing in the long tail."""
        return self.whole_numbers(shares * 2.0**_SUM_BITS).cumsum(1)

    def pick(self, weights: Array, random_bits: Array) -> Array:
        """Inverts the cumulative weights. Integers sum exactly on any device, so a weight of zero is never drawn."""
        cumulative = self.whole_numbers(weights / total(weights) * 2.0 ** (62 - DRAW_BITS)).cumsum(1)
        return total(cumulative[:, :-1] <= cumulative[:, -1:] * random_bits >> DRAW_BITS)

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

    def download(self, arrays: Sequence[Array]) -> Callable[[], list[NDArray[Any]]]:
        copies = [array.copy() for array in arrays]
        return lambda: copies

    def add_at(self, values: Array, places: Array, amounts: Array) -> None:
        np.add.at(values.reshape(-1), places, amounts.astype(values.dtype))

    def fill_at(self, row: Array, columns: Array, value: int) -> None:
        row[columns] = value

    def change_where(self, is_changed: Array, change: Callable[..., Array], values: Array, *operands: Array) -> Array:
        places = np.divmod(np.flatnonzero(is_changed), values.shape[1])
        values[places] = change(values[places], *(np.broadcast_to(each, values.shape)[places] for each in operands))
        return values

    def gather(self, values: Array, columns: Array) -> Array:
        return values[np.arange(len(values))[:, None], columns]

    def look_up(self, table: Array, indices: Array) -> Array:
        return table.take(indices, axis=0)

    def whole_numbers(self, values: Array) -> Array:
        return values.astype(np.int64)

    def floats(self, values: Array) -> Array:
        return values.astype(np.float32)

    def highest(self, values: Array) -> Array:
        return np.maximum.reduce(values, 1, keepdims=True)

    def best_values(self, values: Array, count: int) -> Array:
        num_rows, width = values.shape
        if count == width:
            return np.sort(values)[:, ::-1]
        if width % _COMB or width < 2 * count * _COMB:
            return np.sort(np.partition(values, -count)[:, -count:])[:, ::-1]
        # Enough groups have a value that reaches this bound. Few other values do, unless many are tied with it.
        bounds = np.partition(values.reshape(num_rows, _COMB, -1).max(1), -count)[:, -count, None]
        best = bounds.repeat(count, axis=1)
        for row, bound, target in zip(values, bounds, best, strict=True):
            above = np.sort(row.take((row > bound).nonzero()[0]))[: -count - 1 : -1]
            target[: len(above)] = above
        return best

    def _rank(self, values: Array, count: int) -> Array:
        columns = values.argpartition(-count)[:, -count:]
        return self.gather(columns, self.gather(values, columns).argsort()[:, ::-1])
