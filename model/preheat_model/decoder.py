"""The transformer of Qwen3, Qwen2 and Llama, written once for every back end."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from tqdm import trange

from preheat_model.backends.base import Backend, HeadNorms, Matrix
from preheat_model.batch import Batch, Indices
from preheat_model.config import ModelConfig
from preheat_model.weights import Weights


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Matrix
    head_norms: HeadNorms | None
    output: Matrix
    mlp_norm: Tensor
    gate_up: Matrix
    down: Matrix


class Decoder:
    def __init__(self, config: ModelConfig, weights: Weights, backend: Backend) -> None:
        self.config, self.backend, self._weights = config, backend, weights
        table = (config.vocab_size, config.hidden_size)
        embedding_name = "model.embed_tokens.weight"
        if config.tied_embeddings and embedding_name not in weights and "lm_head.weight" in weights:
            embedding_name = "lm_head.weight"
        embedding = weights.read(embedding_name, *table)
        self.embedding = self.head = backend.load_matrix(embedding)
        # A tied checkpoint may store its head as well. As in transformers, a head that differs is used.
        if not config.tied_embeddings or "lm_head.weight" in weights:
            head = weights.read("lm_head.weight", *table)
            if not torch.equal(head, embedding):
                self.head = backend.load_matrix(head)
        self.final_norm = self._norm("model.norm", config.hidden_size)
        self.layers = self._load_layers()

    def forward(self, batch: Batch, token_ids: Indices) -> Tensor:
        """Store the batch's KV and return float32 logits, [logit rows, vocabulary], valid until the next call."""
        return self.backend.run(self._compute, batch, token_ids)

    def warm_up(self) -> None:
        self.backend.warm_up(self._compute)

    def run_costliest(self) -> Tensor:
        return self.backend.run_costliest(self._compute)

    def _compute(self) -> Tensor:
        ops = self.backend
        hidden = ops.embed(self.embedding)  # [tokens, hidden]
        for index, layer in enumerate(self.layers):
            qkv = ops.norm_project(hidden, layer.attention_norm, layer.qkv)  # [tokens, (heads + 2 kv heads) * dim]
            queries = ops.rotate_and_store(qkv, layer.head_norms, index)
            attended = ops.attend(queries, index)  # [tokens, heads * dim]
            if index == self.config.num_layers - 1:  # all KV is stored, so only the rows that need logits go on
                hidden, attended = ops.keep_logit_rows(hidden), ops.keep_logit_rows(attended)
            hidden = ops.project_add(attended, layer.output, hidden)
            gated = ops.norm_gate(hidden, layer.mlp_norm, layer.gate_up)  # [tokens, intermediate]
            hidden = ops.project_add(gated, layer.down, hidden)
        return ops.norm_project(hidden, self.final_norm, self.head)

    def _load_layers(self) -> Iterable[Layer]:
        progress = trange(self.config.num_layers, desc="Loading weights", unit="layer", leave=False, delay=1)
        return [self._layer(index) for index in progress]

    def _layer(self, index: int) -> Layer:
        prefix = f"model.layers.{index}"
        config, backend = self.config, self.backend
        hidden, inner, dim = config.hidden_size, config.intermediate_size, config.head_dim
        attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
        q, kv = config.num_heads * dim, config.num_kv_heads * dim
        qkv = {f"{attention}.q_proj": q, f"{attention}.k_proj": kv, f"{attention}.v_proj": kv}
        gate_up = {f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}
        head_norms = None
        if config.qk_norm:
            head_norms = HeadNorms(self._norm(f"{attention}.q_norm", dim), self._norm(f"{attention}.k_norm", dim))
        return Layer(
            attention_norm=self._norm(f"{prefix}.input_layernorm", hidden),
            qkv=backend.load_matrix(*self._stacked(qkv, hidden, config.qkv_bias)),
            head_norms=head_norms,
            output=backend.load_matrix(*self._stacked({f"{attention}.o_proj": hidden}, q, config.output_bias)),
            mlp_norm=self._norm(f"{prefix}.post_attention_layernorm", hidden),
            gate_up=backend.load_gate_up(*self._stacked(gate_up, hidden, config.mlp_bias)),
            down=backend.load_matrix(*self._stacked({f"{mlp}.down_proj": hidden}, inner, config.mlp_bias)),
        )

    def _norm(self, name: str, size: int) -> Tensor:
        return self.backend.load_vector(self._weights.read(f"{name}.weight", size))

    def _stacked(self, outputs: dict[str, int], inputs: int, has_bias: bool) -> tuple[Tensor, Tensor | None]:
        """Projections of one input, joined so that they run as one product."""
        read = self._weights.read
        weight = torch.cat([read(f"{name}.weight", size, inputs) for name, size in outputs.items()])
        return weight, torch.cat([read(f"{name}.bias", size) for name, size in outputs.items()]) if has_bias else None
