"""The back end in plain torch: the yardstick for the others, and the one for devices that have no other."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from preheat_model.backends.base import Backend, HeadNorms, Matrix
from preheat_model.batch import PAGE_SIZE, Batch, Indices, pages_for


class TorchBackend(Backend):
    name = "torch"

    def run(self, compute: Callable[[], Tensor], batch: Batch, token_ids: Indices) -> Tensor:
        self._batch, self._token_ids = batch, self.upload(token_ids)
        self._slots, self._page_table = self.upload(batch.slots), self.upload(batch.page_table)
        self._positions = self.upload(batch.positions)
        return compute().float()

    def embed(self, table: Matrix) -> Tensor:
        return table.read(self._token_ids, self.config.hidden_size, self.dtype)

    def norm_project(self, hidden: Tensor, norm: Tensor, matrix: Matrix) -> Tensor:
        return self._project(self._norm(hidden, norm), matrix)

    def rotate_and_store(self, qkv: Tensor, norms: HeadNorms | None, layer: int) -> Tensor:
        config = self.config
        heads = qkv.unflatten(1, (-1, config.head_dim))  # [tokens, heads + 2 kv heads, dim]
        queries, keys, values = heads.split([config.num_heads, config.num_kv_heads, config.num_kv_heads], dim=1)
        if norms:
            queries, keys = self._norm(queries, norms.query), self._norm(keys, norms.key)
        slots = self.kv[layer].flatten(2, 3)  # [2, kv heads, slots, dim]
        slots[:, :, self._slots] = torch.stack([self._rotate(keys), values]).transpose(1, 2)
        return self._rotate(queries)

    def attend(self, queries: Tensor, layer: int) -> Tensor:
        outputs = []
        for pages, (first, stop) in zip(self._page_table, pairwise(self._batch.chunk_starts), strict=True):
            length = int(self._batch.positions[stop - 1]) + 1
            stored = self.kv[layer][:, :, pages[: pages_for(length)]]
            keys, values = stored.view(2, 1, -1, pages_for(length) * PAGE_SIZE, queries.shape[-1])[..., :length, :]
            visible = torch.arange(length, device=self.device) <= self._positions[first:stop, None]
            chunk = queries[None, first:stop].transpose(1, 2)  # [1, heads, tokens, dim]
            attended = functional.scaled_dot_product_attention(chunk, keys, values, visible, enable_gqa=True)
            outputs.append(attended[0].transpose(0, 1).flatten(1))
        return torch.cat(outputs)

    def project_add(self, inputs: Tensor, matrix: Matrix, residual: Tensor) -> Tensor:
        return residual + self._project(inputs, matrix)

    def norm_gate(self, hidden: Tensor, norm: Tensor, gate_up: Matrix) -> Tensor:
        gate, up = self.norm_project(hidden, norm, gate_up).chunk(2, dim=1)
        return functional.silu(gate) * up

    def keep_logit_rows(self, rows: Tensor) -> Tensor:
        return rows[self.upload(self._batch.logit_rows)]

    def _project(self, inputs: Tensor, matrix: Matrix) -> Tensor:
        return functional.linear(inputs, matrix.read(slice(None), inputs.shape[1], self.dtype), matrix.bias)

    def _norm(self, rows: Tensor, weight: Tensor) -> Tensor:
        return functional.rms_norm(rows.float(), weight.shape, eps=self.config.norm_eps).to(self.dtype) * weight

    def _rotate(self, heads: Tensor) -> Tensor:
        cos, sin = self.rotations[self._positions, None].chunk(2, dim=-1)
        low, high = heads.float().chunk(2, dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(self.dtype)
