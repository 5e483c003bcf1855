"""The transformer, written once for every family and every back end."""

import math
from collections.abc import Iterable

from torch import Tensor
from tqdm import trange

from preheat_model.backends.base import Backend
from preheat_model.backends.operands import Matrix, Norm, Rows
from preheat_model.batch import Batch, Indices
from preheat_model.layers import Layer, LayerInput, Loader, Mixture, Mlp
from preheat_model.spec import SIGMOID, ModelSpec
from preheat_model.weights.base import Weights


class Decoder:
    def __init__(self, spec: ModelSpec, weights: Weights, backend: Backend) -> None:
        self.spec = spec
        self.backend = backend
        self._loader = Loader(spec, weights, backend)
        self.embedding, self.head = self._loader.embedding_and_head()
        self.embedding_norm = self._loader.plain_norm(spec.hidden_size) if spec.embedding_norm else None
        self.final_norm = self._loader.final_norm()
        self.layers = self._load_layers()

    def forward(self, batch: Batch, token_ids: Indices) -> Tensor:
        """Store the batch's KV and return float32 logits, [logit rows, vocabulary], valid until the next call."""
        return self.backend.run(self._compute, batch, token_ids)

    def warm_up(self) -> None:
        self.backend.warm_up(self._compute)

    def run_costliest(self) -> Tensor:
        return self.backend.run_costliest(self._compute)

    def _compute(self) -> Rows:
        ops = self.backend
        hidden = embedded = self._embed()  # [tokens, hidden]
        for index, layer in enumerate(self.layers):
            attended = self._attend(hidden, layer)  # [tokens, heads * dim]
            own_input = self._embed_for_layer(embedded, layer.own_input) if layer.own_input else None
            if index == len(self.spec.layers) - 1:  # all KV is stored, so only the rows that need logits go on
                hidden = ops.keep_logit_rows(hidden)
                attended = ops.keep_logit_rows(attended)
                own_input = ops.keep_logit_rows(own_input) if layer.own_input else None
            hidden = self._project_add(attended, layer.output, layer.attention_post_norm, hidden)
            hidden = self._feed_forward(hidden, layer)
            if own := layer.own_input:
                gated = ops.gate(ops.project(hidden, own.gate), own_input, own.activation)
                hidden = self._project_add(gated, own.output, own.post_norm, hidden)
            if layer.scale != 1:
                hidden = ops.scale(hidden, layer.scale)
        logits = ops.norm_project(hidden, self.final_norm, self.head)
        if self.spec.logit_cap:
            return ops.cap(logits, self.spec.logit_cap)
        return logits

    def _embed(self) -> Rows:
        ops = self.backend
        hidden = ops.embed(self.embedding)
        if self.embedding_norm:
            hidden = ops.norm(hidden, self.embedding_norm)
        if self.spec.embedding_scale != 1:
            hidden = ops.scale(hidden, self.spec.embedding_scale)
        return hidden

    def _embed_for_layer(self, embedded: Rows, own: LayerInput) -> Rows:
        """[tokens, layer input size]"""
        ops = self.backend
        projected = ops.norm(ops.project(embedded, own.projection), own.norm)
        both = ops.add(projected, ops.embed(own.embedding), math.sqrt(self.spec.layer_input_size))
        return ops.scale(both, math.sqrt(0.5))

    def _attend(self, hidden: Rows, layer: Layer) -> Rows:
        ops = self.backend
        qkv = ops.norm_project(hidden, layer.attention_norm, layer.qkv)  # [tokens, (heads + 2 kv heads) * dim]
        attended = ops.attend(qkv, layer.attention)
        if layer.attention_gate:
            attended = ops.gate(ops.norm_project(hidden, layer.attention_norm, layer.attention_gate), attended, SIGMOID)
        return attended

    def _feed_forward(self, hidden: Rows, layer: Layer) -> Rows:
        ops = self.backend
        if layer.mixture is None:
            assert layer.mlp
            return self._project_add(self._gated(hidden, layer.mlp), layer.mlp.down, layer.mlp_post_norm, hidden)
        output = self._mix(hidden, layer.mixture)
        if layer.mlp:
            dense = ops.project(self._gated(hidden, layer.mlp), layer.mlp.down)
            output = ops.add(self._normed(dense, layer.mlp.post_norm), output, 1)
        return self._add(hidden, output, layer.mlp_post_norm)

    def _gated(self, hidden: Rows, mlp: Mlp) -> Rows:
        return self.backend.norm_gate(hidden, mlp.norm, mlp.gate_up, mlp.activation)  # [tokens, width]

    def _mix(self, hidden: Rows, mixture: Mixture) -> Rows:
        ops = self.backend
        inputs = ops.norm(hidden, mixture.norm)
        routed = ops.norm(hidden, mixture.router_norm) if mixture.router_norm else inputs
        scores = ops.project(routed, mixture.router)  # [tokens, experts]
        return self._normed(ops.mix_experts(inputs, scores, mixture.experts), mixture.post_norm)

    def _project_add(self, inputs: Rows, matrix: Matrix, post_norm: Norm | None, hidden: Rows) -> Rows:
        """The end of a block. In most families nothing stands between its projection and the sum."""
        if post_norm is None and self.spec.residual_scale == 1:
            return self.backend.project_add(inputs, matrix, hidden)
        return self._add(hidden, self.backend.project(inputs, matrix), post_norm)

    def _add(self, hidden: Rows, output: Rows, post_norm: Norm | None) -> Rows:
        return self.backend.add(hidden, self._normed(output, post_norm), self.spec.residual_scale)

    def _normed(self, rows: Rows, norm: Norm | None) -> Rows:
        return self.backend.norm(rows, norm) if norm else rows

    def _load_layers(self) -> Iterable[Layer]:
        progress = trange(len(self.spec.layers), desc="Loading weights", unit="layer", leave=False, delay=1)
        layers = [self._loader.layer(index) for index in progress]
        self._loader.weights.require_all_read()
        return layers
