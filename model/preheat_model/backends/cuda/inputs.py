"""A batch as the kernels read it, on the device."""

from typing import NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor

from preheat_model.backends.base import Upload
from preheat_model.backends.cuda.attention import Tiles
from preheat_model.batch import PAGE_SIZE, Batch
from preheat_model.config import ModelConfig

_PROGRAMS_TO_FILL_A_GPU = 256
_MAX_SPLITS = 32


class Inputs(NamedTuple):
    token_ids: Tensor
    positions: Tensor
    slots: Tensor
    page_table: Tensor
    tiles: list[Tiles]
    logit_rows: Tensor | None
    """None keeps every row."""


def _tile_rows(config: ModelConfig, least: int) -> int:
    return int(max(least, triton.next_power_of_2(config.group_size)))


def upload_batch(config: ModelConfig, batch: Batch, token_ids: Tensor, upload: Upload) -> Inputs:
    """Streams that ride along with a prompt get small tiles, in a launch of their own."""
    small, large = _tile_rows(config, 16), _tile_rows(config, 64)
    table = batch.query_tiles(large // config.group_size)
    is_small = table[:, 2] * config.group_size <= small
    tiles = [
        Tiles(upload(part), rows) for part, rows in ((table[~is_small], large), (table[is_small], small)) if len(part)
    ]
    positions, slots, page_table = upload(batch.positions), upload(batch.slots), upload(batch.page_table)
    return Inputs(token_ids, positions, slots, page_table, tiles, upload(batch.logit_rows))


class DecodeInputs:
    """Inputs at fixed addresses, for graphs of one token a sequence. Rows that pad a batch write to a spare page."""

    def __init__(self, config: ModelConfig, shape: tuple[int, int], spare_page: int, device: torch.device) -> None:
        """`shape` is that of the largest page table."""
        self._config, self._spare_slot = config, spare_page * PAGE_SIZE
        rows = torch.arange(shape[0], device=device)
        self._token_ids, self._positions = torch.zeros_like(rows), torch.zeros_like(rows)
        self._slots = torch.full_like(rows, self._spare_slot)
        self._page_table = torch.zeros(shape, dtype=torch.int32, device=device)
        self._tiles = torch.stack([rows, rows, torch.ones_like(rows)], dim=1)

    def first(self, size: int) -> Inputs:
        wanted_splits = triton.cdiv(_PROGRAMS_TO_FILL_A_GPU, size * self._config.num_kv_heads)
        num_splits = min(triton.next_power_of_2(wanted_splits), _MAX_SPLITS)
        tiles = [Tiles(self._tiles[:size], _tile_rows(self._config, 16), num_splits)]
        return Inputs(self._token_ids[:size], self._positions[:size], self._slots[:size], self._page_table, tiles, None)

    def fill(self, batch: Batch, token_ids: Tensor, upload: Upload) -> None:
        """A drafted token runs as a sequence of its own. A layer stores all its KV before it attends, so that works."""
        page_table = batch.page_table.repeat(np.diff(batch.chunk_starts), axis=0)
        count, num_pages = page_table.shape
        self._token_ids[:count] = token_ids
        self._page_table[:count, :num_pages] = upload(page_table)
        for target, values, filler in (
            (self._positions, batch.positions, 0),
            (self._slots, batch.slots, self._spare_slot),
        ):
            target.copy_(upload(np.pad(values, (0, len(target) - count), constant_values=filler)))
