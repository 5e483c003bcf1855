"""Sizes and launches paged attention for the layers of one kind."""

import math

import torch
import triton
from torch import Tensor

from preheat_model.backends.cuda import gpu
from preheat_model.backends.cuda.attention import attend_kernel, attend_one_kernel, merge_kernel
from preheat_model.backends.cuda.inputs import PIECE_FIELDS, Inputs, PlanInputs, PlanShape
from preheat_model.backends.cuda.planning import KEY_BLOCK, TileSize, max_parts
from preheat_model.backends.cuda.rotation import count_warps, head_operands
from preheat_model.backends.operands import Attention
from preheat_model.rope import Rotations
from preheat_model.spec import AttentionSpec

_MAX_HEAD_DIM = 512
_ONE_TOKEN_KEYS = 32
_MERGED_PARTS = 32
# Wider heads get fewer rows and keys at once, so that they fit the registers and the least shared memory of any card.
_MAX_TILE_ELEMENTS = 128 * 128
_MAX_KEY_ELEMENTS = KEY_BLOCK * 128


def kind_of(spec: AttentionSpec) -> AttentionSpec:
    """Only what matters once the heads are rotated. Layers of one kind share a step's plan."""
    return AttentionSpec(
        num_heads=spec.num_heads,
        num_kv_heads=spec.num_kv_heads,
        head_dim=spec.head_dim,
        rope=None,
        scale=spec.scale,
        window=spec.window,
    )


class PagedAttention:
    def __init__(self, spec: AttentionSpec, device: torch.device, dtype: torch.dtype) -> None:
        self.spec = spec
        self.dtype = dtype
        self._block_dim = max(16, triton.next_power_of_2(spec.head_dim))
        scale = math.log2(math.e) * spec.score_scale
        self._constants = (scale, spec.window, spec.num_kv_heads, spec.group_size, spec.head_dim, self._block_dim)
        self._row_bytes = self._block_dim * dtype.itemsize
        self._block_keys = min(KEY_BLOCK, _MAX_KEY_ELEMENTS // self._block_dim)
        self._num_warps = count_warps(spec.head_dim)

        least_rows = triton.next_power_of_2(spec.group_size)
        self._small_rows = max(16, least_rows)
        self._large_rows = max(min(128, _MAX_TILE_ELEMENTS // self._block_dim), least_rows)
        processors = gpu.current().num_processors
        small = TileSize(self._small_rows // spec.group_size, max(1, 2 * processors // spec.num_kv_heads))
        large = TileSize(self._large_rows // spec.group_size, max(1, processors // spec.num_kv_heads))
        self.tile_sizes = [small, large]
        self._parts = torch.zeros(max_parts(self.tile_sizes), spec.num_heads, spec.head_dim + 4, device=device)
        self._num_splits = min(small.wave, _MERGED_PARTS * max(1, 8 // spec.num_kv_heads))
        if spec.window:
            self._num_splits = min(self._num_splits, triton.cdiv(spec.window, _ONE_TOKEN_KEYS))
        self._every_split = torch.arange(self._num_splits, dtype=torch.int32, device=device)
        self._split_ends = self._every_split.new_tensor([0, self._num_splits])

    @staticmethod
    def obstacle(spec: AttentionSpec) -> str | None:
        if spec.head_dim > _MAX_HEAD_DIM:
            return f"the CUDA kernels take heads of up to {_MAX_HEAD_DIM} elements, not {spec.head_dim}"
        most_heads = _MAX_TILE_ELEMENTS // triton.next_power_of_2(spec.head_dim)
        if spec.group_size > most_heads:
            return f"the CUDA kernels take up to {most_heads} such query heads for a KV head, not {spec.group_size}"
        return None

    def room_for(self, num_tokens: int, num_streams: int) -> PlanShape:
        """What a graph of that size launches."""
        small, large = self.tile_sizes
        num_large = min(num_tokens // (small.num_tokens + 1), large.wave)
        if num_large:
            num_large += large.count_wanted(num_large)
        return PlanShape(num_tokens, num_streams + small.count_wanted(num_streams), num_large)

    def attend(self, queries: Tensor, kv: Tensor, inputs: Inputs, plan: PlanInputs, sinks: Tensor | None) -> Tensor:
        out = torch.empty_like(queries)
        for pieces, rows, num_warps, most_stages in (
            (plan.large_pieces, self._large_rows, 8, 5),
            (plan.small_pieces, self._small_rows, min(self._num_warps, 8), 3),
        ):
            if len(pieces):
                gpu.launch(
                    attend_kernel, (self.spec.num_kv_heads, len(pieces) // PIECE_FIELDS),
                    queries, kv, pieces, inputs.positions, inputs.lists, sinks, self._parts, out, kv.shape[2],
                    *self._constants, rows, self._block_keys,
                    num_warps=num_warps, num_stages=self._count_stages(rows, self._block_keys, most_stages),
                )  # fmt: skip
        return self._merge(plan.part_ends, inputs.lists, sinks, kv, out)

    def rotate_and_attend_one(
        self, qkv: Tensor, attention: Attention, rotations: Rotations, kv: Tensor, inputs: Inputs
    ) -> Tensor:
        block_keys = min(_ONE_TOKEN_KEYS, self._block_keys)
        gpu.launch(
            attend_one_kernel, (self.spec.num_kv_heads, self._num_splits),
            qkv, *head_operands(attention, rotations), inputs.positions, inputs.slots, inputs.lists, kv, self._parts,
            kv.shape[2], *self._constants, self._small_rows, block_keys,
            num_warps=min(self._num_warps, 8), num_stages=self._count_stages(self._small_rows, block_keys, 3),
        )  # fmt: skip
        out = qkv.new_empty(1, self.spec.query_width)
        return self._merge(self._split_ends, self._every_split, attention.sinks, kv, out)

    def _merge(self, part_ends: Tensor, lists: Tensor, sinks: Tensor | None, kv: Tensor, out: Tensor) -> Tensor:
        if num_merged := len(part_ends) - 1:
            gpu.launch(
                merge_kernel, (self.spec.num_heads, num_merged),
                self._parts, part_ends, lists, sinks, out, self.spec.num_heads, self.spec.head_dim, self._block_dim,
                _MERGED_PARTS, kv.dtype == torch.int8, num_warps=self._num_warps, num_stages=1,
            )  # fmt: skip
        return out

    def _count_stages(self, rows: int, keys: int, most: int) -> int:
        return gpu.count_stages(2 * keys * self._row_bytes, rows * self._row_bytes, most=most)
