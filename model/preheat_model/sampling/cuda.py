"""The sampler on the CUDA back end: kernels for its slow operations, and CUDA graphs of its usual plans."""

from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from tqdm import tqdm

from preheat_model.backends.cuda import selection
from preheat_model.backends.cuda.backend import CudaBackend
from preheat_model.sampling.arrays import Array, DeviceArrays, ValueOf, tabulate
from preheat_model.sampling.params import DRAW_BITS, Draw, Plan, SamplingParams
from preheat_model.sampling.sampler import Group, Sampler, made_up_draw

_MAX_FEEDS = 10
_FEED_BYTES = 16  # for each row

_USUAL = [
    SamplingParams(temperature=0),
    *(
        SamplingParams(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
        for temperature, top_k, top_p, min_p in product((1, 0.6), (0, 20, 50), (1, 0.9), (0, 0.05))
    ),
    # Checkpoints such as Qwen2.5 set a repetition penalty by default.
    *(
        SamplingParams(repetition_penalty=1.1, temperature=temperature, top_k=top_k, top_p=top_p)
        for temperature, top_k, top_p in (
            (0, 0, 1),
            (1, 0, 1),
            (0.6, 0, 1),
            (0.6, 0, 0.9),
            (1, 20, 0.9),
            (0.6, 20, 0.9),
        )
    ),
]


class CudaArrays(DeviceArrays):
    def softmax(self, logits: Array) -> Array:
        if logits.shape[1] > selection.SHORT_ROW:
            return selection.softmax(logits)
        return super().softmax(logits)

    def floor_at_mass(self, keys: Array, masses: Array, wanted: Array, count: int = 0) -> Array:
        return selection.floor_at_mass(keys, keys if masses is None else masses, wanted)

    def pick(self, weights: Array, random_bits: Array) -> Array:
        if weights.shape[1] > selection.SHORT_ROW:
            return super().pick(weights, random_bits)
        return selection.pick(weights, random_bits, DRAW_BITS)

    def _rank(self, values: Array, count: int) -> Array:
        if count > selection.MAX_RANKS or values.shape[1] > selection.SHORT_ROW:
            return super()._rank(values, count)
        return selection.rank(values, count)


class _Feeds(CudaArrays):
    """What one graph needs to know of its draws, at fixed addresses. It learns what that is while it is recorded."""

    def __init__(self, backend: CudaBackend, size: int) -> None:
        super().__init__(backend.upload)
        self._size = size
        self._last = b""
        self._buffer = torch.zeros(_MAX_FEEDS, size * _FEED_BYTES, dtype=torch.uint8, device=backend.device)
        self.rows = self._buffer[0].view(torch.int64)[:size]
        self.wanted: list[tuple[ValueOf, type]] = []

    def per_draw(self, draws: Sequence[Draw], value_of: ValueOf, dtype: type) -> Array:
        self.wanted.append((value_of, dtype))
        example = torch.from_numpy(tabulate(draws, value_of, dtype))
        return self._buffer[len(self.wanted)].view(example.dtype)[: example.numel()].view(example.shape)

    def fill(self, group: Group) -> None:
        """The last draw is repeated to pad the group. It writes its result again."""
        tables: list[NDArray[Any]] = [np.array(group.rows), *(tabulate(group.draws, *each) for each in self.wanted)]
        packed = np.zeros(self._buffer.shape, np.uint8)
        for target, table in zip(packed, tables, strict=False):
            padded = target.view(table.dtype)[: self._size * table[0].size].reshape(self._size, -1)
            padded[:] = table[-1]
            padded[: len(table)] = table.reshape(len(table), -1)
        if (content := packed.tobytes()) != self._last:  # greedy streams need no copy
            self._upload(packed, self._buffer)
            self._last = content


class CudaSampler(Sampler):
    """Its graphs read the back end's own logits. All else, such as a bias or a grammar, is launched op by op."""

    graph_sizes: tuple[int, ...] = (1, 4, 16, 64, 128, 256)

    def __init__(self, backend: CudaBackend) -> None:
        super().__init__(CudaArrays(backend.upload), backend.max_logit_rows)
        self._backend = backend
        self._graphs: dict[tuple[Plan, int], tuple[_Feeds, Callable[[], None]]] = {}

    def run_costliest(self, logits: Tensor) -> None:
        super().run_costliest(logits)
        self.record()

    def adopt(self, logits: Tensor, vocab_size: int) -> Tensor:
        if logits.shape[1] != vocab_size:
            logits = super().adopt(logits, vocab_size)
        return self._backend.logits[: len(logits)].copy_(logits)

    def record(self, examples: Sequence[SamplingParams] = _USUAL) -> None:
        self.recorded_params = list({params.plan: params for params in examples}.values())
        cases = list(product(self.graph_sizes[::-1], self.recorded_params))
        for size, params in tqdm(cases, desc="Recording the sampler", leave=False, delay=1):
            self._graphs[params.plan, size] = self._record(params, size)

    def _record(self, params: SamplingParams, size: int) -> tuple[_Feeds, Callable[[], None]]:
        feeds = _Feeds(self._backend, size)
        draws = self._count_tokens([made_up_draw(params)] * size, self._backend.logits.shape[1])
        group = Group(params.plan, [0] * size, list(draws), {})

        def work() -> None:
            feeds.wanted.clear()
            self.draw_rows(self._backend.logits.index_select(0, feeds.rows), feeds.rows, group, feeds)

        return feeds, self._backend.recorder.record(work)

    def replay(self, group: Group) -> bool:
        size = next(size for size in self.graph_sizes if size >= len(group.rows))
        if (group.plan, size) not in self._graphs or not _is_plain(group):
            return False
        assert group.plan
        feeds, replay = self._graphs[group.plan, size]
        feeds.fill(group)
        replay()
        return True


def _is_plain(group: Group) -> bool:
    """Whether the plan alone says what is to be launched."""
    return group.masks.keys().isdisjoint(group.rows) and not any(map(_needs_more_than_its_plan, group.draws))


def _needs_more_than_its_plan(draw: Draw) -> bool:
    params = draw.params
    if "penalties" in params.plan.stages and (draw.num_drafted or params.repetition_window):
        return True
    return bool(draw.banned or params.logit_bias or params.dynatemp_range or params.reports_chances)
