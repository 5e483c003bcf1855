"""The back end in plain torch: the yardstick for the others, and the one for devices that have no other."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from preheat_model.backends.base import Backend, HeadNorms, Matrix
from preheat_model.batch import Batch, Indices, pages_for

# These bound the working memory, whatever the context and whichever kernel torch picks.
_SCORES_AT_ONCE = 1 << 26
_WEIGHTS_AT_ONCE = 1 << 25
# Not cuDNN, which plans anew for each length, and has been wrong on some cards.
_ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class TorchBackend(Backend):
    name = "torch"

    def run(self, compute: Callable[[], Tensor], batch: Batch, token_ids: Indices) -> Tensor:
        self._batch, self._token_ids = batch, self.upload(token_ids)
        self._slots, self._page_table = self.upload(batch.slots), self.upload(batch.page_table)
        self._positions = self.upload(batch.positions)
        return compute().float()

    def embed(self, table: Matrix) -> Tensor:
        token_ids = self._token_ids.to(table.weight.device)
        return table.read(token_ids, self.config.hidden_size, self.dtype).to(self.device, self.dtype)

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
            stored = self.kv[layer][:, :, pages[: pages_for(length)]].flatten(2, 3)  # [2, kv heads, slots, dim]
            block_tokens = max(_SCORES_AT_ONCE // (self.config.num_heads * length), 1)
            for start in range(first, stop, block_tokens):
                outputs.append(self._attend_block(queries, stored, slice(start, min(start + block_tokens, stop))))
        return torch.cat(outputs)

    def _attend_block(self, queries: Tensor, stored: Tensor, tokens: slice) -> Tensor:
        """Heads that share keys count as more rows of one head. Under a mask, torch would copy the keys for each."""
        group_size = self.config.group_size
        length = int(self._batch.positions[tokens.stop - 1]) + 1
        keys, values = stored[:, None, :, :length]
        rows = queries[tokens].unflatten(1, (-1, group_size)).transpose(0, 1).flatten(1, 2)  # [kv heads, rows, dim]
        positions = self._positions[tokens].repeat_interleave(group_size)
        visible = torch.arange(length, device=self.device) <= positions[:, None]
        with sdpa_kernel(_ATTENTION_KERNELS):
            attended = functional.scaled_dot_product_attention(rows[None], keys, values, visible)[0]
        return torch.unflatten(attended, 1, (-1, group_size)).transpose(0, 1).flatten(1)

    def project_add(self, inputs: Tensor, matrix: Matrix, residual: Tensor) -> Tensor:
        return residual + self._project(inputs, matrix)

    def norm_gate(self, hidden: Tensor, norm: Tensor, gate_up: Matrix) -> Tensor:
        gate, up = self.norm_project(hidden, norm, gate_up).chunk(2, dim=1)
        return functional.silu(gate) * up

    def keep_logit_rows(self, rows: Tensor) -> Tensor:
        return rows[self.upload(self._batch.logit_rows)]

    def _project(self, inputs: Tensor, matrix: Matrix) -> Tensor:
        """Weights that have to be converted or moved are taken a block at a time."""
        if matrix.weight.dtype == inputs.dtype and matrix.weight.device == inputs.device:
            return functional.linear(inputs, matrix.weight, matrix.bias)
        depth = inputs.shape[1]
        block_rows = max(_WEIGHTS_AT_ONCE // depth, 1)
        products = []
        for start in range(0, len(matrix.weight), block_rows):
            weight = matrix.read(slice(start, start + block_rows), depth, inputs.dtype)
            products.append(functional.linear(inputs, weight.to(inputs)))
        product = torch.cat(products, dim=1)
        return product if matrix.bias is None else product + matrix.bias

    def _norm(self, rows: Tensor, weight: Tensor) -> Tensor:
        return functional.rms_norm(rows.float(), weight.shape, eps=self.config.norm_eps).to(self.dtype) * weight

    def _rotate(self, heads: Tensor) -> Tensor:
        cos, sin = self.rotations[self._positions, None].chunk(2, dim=-1)
        low, high = heads.float().chunk(2, dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(self.dtype)
