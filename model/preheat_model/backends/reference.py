"""The back end in plain torch: the yardstick for the others, and the one for devices that have no other."""

import math
from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from preheat_model.backends import kv_int8
from preheat_model.backends.base import Backend
from preheat_model.backends.operands import Attention, Experts, Matrix, Norm
from preheat_model.backends.packed import Packed
from preheat_model.batch import PAGE_SIZE, Batch, Indices, pages_for
from preheat_model.spec import SILU, Activation, AttentionSpec

# These bound the working memory, whatever the context and whichever kernel torch picks.
_SCORES_AT_ONCE = 1 << 26
_WEIGHTS_AT_ONCE = 1 << 25
_WEIGHTS_AT_ONCE_ON_A_CPU = 1 << 22  # A larger block would take fresh pages from the system each time.
# Not cuDNN, which plans anew for each length, and has been wrong on some cards.
_ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class TorchBackend(Backend):
    name = "torch"

    def run(self, compute: Callable[[], Tensor], batch: Batch, token_ids: Indices) -> Tensor:
        self._batch = batch
        self._token_ids = self.upload(token_ids)
        self._slots = self.upload(batch.slots)
        self._page_table = self.upload(batch.page_table)
        self._positions = self.upload(batch.positions)
        return compute().float()

    def embed(self, table: Matrix) -> Tensor:
        return self._read_rows(table, self._token_ids).to(self.dtype)

    def norm(self, rows: Tensor, norm: Norm) -> Tensor:
        return functional.rms_norm(rows.float(), norm.weight.shape, eps=norm.eps).to(self.dtype) * norm.weight

    def project(self, inputs: Tensor, matrix: Matrix) -> Tensor:
        """Weights that have to be converted or moved are taken a block at a time."""
        weight = matrix.weight
        if isinstance(weight, Tensor) and weight.dtype == inputs.dtype and weight.device == inputs.device:
            return functional.linear(inputs, weight, matrix.bias)
        block_size = _WEIGHTS_AT_ONCE_ON_A_CPU if inputs.is_cpu else _WEIGHTS_AT_ONCE
        block_rows = max(block_size // matrix.num_inputs, 1)
        products = []
        for start in range(0, matrix.num_outputs, block_rows):
            block = self._read_rows(matrix, slice(start, start + block_rows))
            products.append(functional.linear(inputs, block.to(inputs.dtype)))
        product = torch.cat(products, dim=1)
        return product if matrix.bias is None else product + matrix.bias

    def _read_rows(self, matrix: Matrix, rows: Tensor | slice) -> Tensor:
        """Those outputs' weights, as floats."""
        weight: Packed | Tensor = matrix.weight
        return weight.unpack(rows).expand() if isinstance(weight, Packed) else weight[rows]

    def norm_project(self, hidden: Tensor, norm: Norm, matrix: Matrix) -> Tensor:
        return self.project(self.norm(hidden, norm), matrix)

    def project_add(self, inputs: Tensor, matrix: Matrix, residual: Tensor) -> Tensor:
        return residual + self.project(inputs, matrix)

    def norm_gate(self, hidden: Tensor, norm: Norm, gate_up: Matrix, activation: Activation) -> Tensor:
        gates, ups = self.norm_project(hidden, norm, gate_up).chunk(2, dim=1)
        return self.gate(gates, ups, activation)

    def gate(self, gates: Tensor, ups: Tensor, activation: Activation) -> Tensor:
        if activation == SILU:
            return functional.silu(gates) * ups
        gates = gates.float().clamp(max=activation.limit)
        shares = torch.sigmoid(gates * (activation.slope + activation.cubic * gates * gates))
        if not activation.is_sigmoid_alone:
            shares *= gates
        return shares.to(self.dtype) * (ups.clamp(-activation.limit, activation.limit) + activation.up_offset)

    def mix_experts(self, inputs: Tensor, scores: Tensor, experts: Experts) -> Tensor:
        spec = experts.spec
        chosen = scores.argsort(dim=1, descending=True, stable=True)[:, : spec.num_chosen]  # [tokens, chosen]
        if spec.renormalises:
            weights = scores.float().gather(1, chosen).softmax(1)
        else:
            weights = scores.float().softmax(1).gather(1, chosen)
        if experts.scales is not None:
            weights *= experts.scales[chosen]
        outputs = inputs.new_empty(*chosen.shape, inputs.shape[1])
        for expert in chosen.unique().tolist():
            tokens, ranks = (chosen == expert).nonzero(as_tuple=True)
            gates, ups = self.project(inputs[tokens], experts.gate_up[expert]).chunk(2, dim=1)
            outputs[tokens, ranks] = self.project(self.gate(gates, ups, spec.mlp.activation), experts.down[expert])
        return (outputs * weights[..., None]).sum(1).to(self.dtype)

    def add(self, rows: Tensor, others: Tensor, factor: float) -> Tensor:
        return rows.add(others, alpha=factor)

    def scale(self, rows: Tensor, factor: float) -> Tensor:
        return rows * factor

    def cap(self, logits: Tensor, limit: float) -> Tensor:
        return (logits.float() / limit).tanh_().mul_(limit)

    def keep_logit_rows(self, rows: Tensor) -> Tensor:
        return rows[self.upload(self._batch.logit_rows)]

    # Attention

    def attend(self, qkv: Tensor, attention: Attention) -> Tensor:
        spec = attention.spec
        queries = self._change_basis(self._rotate_and_store(qkv, attention))
        outputs = []
        for pages, (first, stop) in zip(self._page_table, pairwise(self._batch.chunk_starts), strict=True):
            visible = self._visible_range(slice(first, stop), spec)
            first_page = visible.start // PAGE_SIZE
            stored = self.pool.layers[attention.kv_layer][:, :, pages[first_page : pages_for(visible.stop)]]
            if self.has_int8_kv:
                stored = kv_int8.expand(stored, self.dtype)
            stored = stored.flatten(2, 3)[:, :, visible.start - first_page * PAGE_SIZE :]  # [2, kv heads, slots, dim]
            block_tokens = max(_SCORES_AT_ONCE // (spec.num_heads * len(visible)), 1)
            for start in range(first, stop, block_tokens):
                tokens = slice(start, min(start + block_tokens, stop))
                seen = self._visible_range(tokens, spec)
                kv = stored[:, :, seen.start - visible.start : seen.stop - visible.start]
                outputs.append(self._attend_block(queries, tokens, kv, attention))
        return self._change_basis(torch.cat(outputs).unflatten(1, (-1, spec.head_dim))).flatten(1)

    def _change_basis(self, heads: Tensor) -> Tensor:
        """To the basis in which the KV is stored, or back from it."""
        if self.has_int8_kv:
            return kv_int8.hadamard(heads).to(self.dtype)
        return heads

    def _rotate_and_store(self, qkv: Tensor, attention: Attention) -> Tensor:
        """Returns the queries, [tokens, heads, dim]."""

        def normed(heads: Tensor, weight: Tensor | None) -> Tensor:
            if weight is None:
                return heads
            return self.norm(heads, Norm(weight, attention.norm_eps))

        spec = attention.spec
        rotations = self.rotations_of(spec)
        heads = qkv.unflatten(1, (-1, spec.head_dim))  # [tokens, heads + 2 kv heads, dim]
        if spec.kv_from is None:
            keys, values = heads[:, spec.num_heads :].chunk(2, dim=1)
            keys = self._rotate(normed(keys, attention.key_norm), rotations.keys)
            kv = torch.stack([keys, normed(values, attention.value_norm)]).transpose(1, 2)  # [2, kv heads, tokens, dim]
            pages = self.pool.layers[attention.kv_layer]
            if self.has_int8_kv:
                kv_int8.store(pages, self._slots, kv)
            else:
                pages.flatten(2, 3)[:, :, self._slots] = kv
        return self._rotate(normed(heads[:, : spec.num_heads], attention.query_norm), rotations.queries)

    def _rotate(self, heads: Tensor, table: Tensor) -> Tensor:
        cos, sin = table[self._positions, None].chunk(2, dim=-1)
        low, high = heads.float().chunk(2, dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(self.dtype)

    def _visible_range(self, tokens: slice, spec: AttentionSpec) -> range:
        """The positions that any of these tokens of one chunk sees."""
        positions = self._batch.positions[tokens]
        start = max(positions[0] + 1 - spec.window, 0) if spec.window else 0
        return range(start, positions[-1] + 1)

    def _attend_block(self, queries: Tensor, tokens: slice, kv: Tensor, attention: Attention) -> Tensor:
        """Heads that share keys count as more rows of one head. Under a mask, torch would copy the keys for each."""
        spec = attention.spec
        keys, values = kv
        rows = (
            queries[tokens].unflatten(1, (-1, spec.group_size)).transpose(0, 1).flatten(1, 2)
        )  # [kv heads, rows, dim]
        seen = self._visible_range(tokens, spec)
        positions = self._positions[tokens].repeat_interleave(spec.group_size)
        distances = positions[:, None] - torch.arange(seen.start, seen.stop, device=self.device)
        visible = (distances >= 0) & (distances < (spec.window or seen.stop))
        if attention.sinks is None:
            with sdpa_kernel(_ATTENTION_KERNELS):
                attended = functional.scaled_dot_product_attention(
                    rows[None], keys[None], values[None], visible, scale=spec.score_scale
                )[0]
        else:
            scores = (rows @ keys.mT).float().mul_(spec.score_scale).masked_fill_(~visible, -math.inf)
            sinks = attention.sinks.view(-1, spec.group_size).repeat(1, tokens.stop - tokens.start)
            weights = torch.cat([scores, sinks[..., None]], dim=2).softmax(2)
            attended = weights[..., :-1].to(self.dtype) @ values
        return torch.unflatten(attended, 1, (-1, spec.group_size)).transpose(0, 1).flatten(1)
