"""The weights of a layer, and how they get from a checkpoint to a back end."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from preheat_model.backends.base import Backend
from preheat_model.backends.operands import Attention, Experts, Matrix, Norm, Stored
from preheat_model.rope import head_order
from preheat_model.spec import Activation, AttentionSpec, ExpertsSpec, LayerSpec, MlpSpec, ModelSpec
from preheat_model.weights.base import Role, Weights


class Mlp(NamedTuple):
    norm: Norm
    gate_up: Matrix
    activation: Activation
    down: Matrix
    post_norm: Norm | None
    """Only beside experts."""


class Mixture(NamedTuple):
    norm: Norm
    router: Matrix
    experts: Experts
    router_norm: Norm | None = None
    post_norm: Norm | None = None
    """These two only beside an MLP."""


class LayerInput(NamedTuple):
    """A layer's own embedding of the token, and the block that mixes it in."""

    embedding: Matrix
    projection: Matrix
    norm: Norm
    gate: Matrix
    activation: Activation
    output: Matrix
    post_norm: Norm


@dataclass(frozen=True, kw_only=True)
class Layer:
    attention_norm: Norm
    qkv: Matrix
    attention: Attention
    attention_gate: Matrix | None
    output: Matrix
    attention_post_norm: Norm | None
    mlp: Mlp | None
    mixture: Mixture | None
    mlp_post_norm: Norm | None
    own_input: LayerInput | None
    scale: float


class Loader:
    def __init__(self, spec: ModelSpec, weights: Weights, backend: Backend) -> None:
        self.weights = weights
        self._spec = spec
        self._backend = backend
        self._hidden = spec.hidden_size

    def embedding_and_head(self) -> tuple[Matrix, Matrix]:
        shape = (self._spec.vocab_size, self._hidden)
        stored = self.weights.read_matrix(Role("embedding"), *shape)
        embedding = self._backend.load_matrix(stored)
        # A tied checkpoint may store its head as well. As in transformers, a head that differs is used.
        if self.weights.has_head or not self._spec.tied_embeddings:
            head = self.weights.read_matrix(Role("head"), *shape)
            if not (isinstance(head, Tensor) and isinstance(stored, Tensor) and torch.equal(head, stored)):
                return embedding, self._backend.load_matrix(head)
        return embedding, embedding

    def final_norm(self) -> Norm:
        """It takes the logits' scale, which spares a pass over the vocabulary."""
        weight = self.weights.read(Role("final_norm"), self._hidden).float() * self._spec.logit_scale
        return Norm(self._backend.load_vector(weight), self._spec.norm_eps)

    def plain_norm(self, size: int) -> Norm:
        return Norm(self._backend.load_vector(torch.ones(size)), self._spec.norm_eps)

    def layer(self, index: int) -> Layer:
        spec = self._spec
        layer = spec.layers[index]
        attention = layer.attention
        role = partial(Role, layer=index)
        gate = None
        if attention.has_gate:
            gate = self._matrix(role("attention_gate"), attention.query_width, self._hidden)
        scale = 1.0
        if spec.has_layer_scales:
            scale = float(self.weights.read(role("layer_scale"), 1))
        return Layer(
            attention_norm=self._norm(role("attention_norm")),
            qkv=self._qkv(index, attention),
            attention=self._attention(index, attention),
            attention_gate=gate,
            output=self._matrix(role("output"), self._hidden, attention.query_width, attention.output_bias),
            attention_post_norm=self._post_norm(role("attention_post_norm")),
            mlp=self._mlp(index, layer.mlp, layer) if layer.mlp else None,
            mixture=self._mixture(index, layer.experts, layer) if layer.experts else None,
            mlp_post_norm=self._post_norm(role("mlp_post_norm")),
            own_input=self._layer_input(index, layer) if spec.layer_input_size else None,
            scale=scale,
        )

    def _qkv(self, index: int, spec: AttentionSpec) -> Matrix:
        """The three projections are joined, so that they run as one product."""
        role = Role("qkv" if spec.kv_from is None else "query", index)
        weight, bias = self._stored(role, spec.query_width + spec.kv_width, self._hidden, spec.qkv_bias)
        if order := head_order(spec.rope, spec.head_dim):
            rows = torch.arange(len(weight)).view(-1, spec.head_dim)
            num_rotated = (spec.query_width + spec.kv_width // 2) // spec.head_dim
            rows[:num_rotated] = rows[:num_rotated, order]
            weight = weight[rows.flatten()]
            bias = None if bias is None else bias[rows.flatten()]
        return self._backend.load_matrix(weight, bias)

    def _attention(self, index: int, spec: AttentionSpec) -> Attention:
        order = head_order(spec.rope, spec.head_dim) or slice(None)

        def head_norm(name: str) -> Tensor:
            return self._backend.load_vector(self.weights.read(Role(name, index), spec.head_dim)[order])

        stores_kv = spec.kv_from is None
        sinks = None
        if spec.has_sinks:
            sinks = self._backend.load_vector(self.weights.read(Role("sinks", index), spec.num_heads))
        return Attention(
            spec=spec,
            kv_layer=index if spec.kv_from is None else spec.kv_from,
            norm_eps=self._spec.norm_eps,
            query_norm=head_norm("query_norm") if spec.qk_norm else None,
            key_norm=head_norm("key_norm") if spec.qk_norm and stores_kv else None,
            value_norm=self.plain_norm(spec.head_dim).weight if spec.value_norm and stores_kv else None,
            sinks=sinks,
        )

    def _mlp(self, index: int, spec: MlpSpec, layer: LayerSpec) -> Mlp:
        gate_up = self._stored(Role("gate_up", index), 2 * spec.width, self._hidden, spec.bias)
        return Mlp(
            norm=self._norm(Role("mlp_norm", index)),
            gate_up=self._backend.load_gate_up(*gate_up),
            activation=spec.activation,
            down=self._matrix(Role("down", index), self._hidden, spec.width, spec.bias),
            post_norm=self._post_norm(Role("dense_post_norm", index)) if layer.experts else None,
        )

    def _mixture(self, index: int, spec: ExpertsSpec, layer: LayerSpec) -> Mixture:
        width = spec.mlp.width
        has_bias = spec.mlp.bias

        def gate_up(expert: int) -> Stored:
            return self._stored(Role("expert_gate_up", index, expert), 2 * width, self._hidden, has_bias)

        def down(expert: int) -> Stored:
            return self._stored(Role("expert_down", index, expert), self._hidden, width, has_bias)

        scales = None
        if spec.has_scales:
            scales = self._backend.load_vector(self.weights.read(Role("expert_scales", index), spec.num_experts))
        experts = Experts(
            spec=spec,
            gate_up=self._backend.load_experts(gate_up, spec.num_experts, is_gated=True),
            down=self._backend.load_experts(down, spec.num_experts, is_gated=False),
            scales=scales,
        )
        # The router is never quantized: it is small, and its rounding would choose other experts.
        stored_router = self._stored(Role("router", index), spec.num_experts, self._hidden, has_bias)
        router = self._backend.load_matrix(*stored_router, may_quantize=False)
        if layer.mlp is None:
            return Mixture(self._norm(Role("mlp_norm", index)), router, experts)
        return Mixture(
            norm=self._norm(Role("experts_norm", index)),
            router=router,
            experts=experts,
            router_norm=self._norm(Role("router_norm", index)),
            post_norm=self._post_norm(Role("experts_post_norm", index)),
        )

    def _layer_input(self, index: int, layer: LayerSpec) -> LayerInput:
        """The checkpoint holds the tables and the projections of all layers side by side."""
        assert layer.mlp
        spec = self._spec
        size = spec.layer_input_size
        total = size * len(spec.layers)
        own = slice(index * size, (index + 1) * size)
        projections = self.weights.read(Role("layer_input_projections"), total, self._hidden)
        norm = self._norm(Role("layer_input_norm"), size)
        return LayerInput(
            embedding=self._matrix(Role("layer_input_embeddings", index), spec.vocab_size, size),
            projection=self._backend.load_matrix(projections[own]),
            # The model divides by the root of the hidden size first, which a norm undoes but for its epsilon.
            norm=norm._replace(eps=norm.eps * self._hidden),
            gate=self._matrix(Role("layer_input_gate", index), size, self._hidden),
            activation=layer.mlp.activation,
            output=self._matrix(Role("layer_input_output", index), self._hidden, size),
            post_norm=self._norm(Role("layer_input_post_norm", index)),
        )

    def _norm(self, role: Role, size: int | None = None) -> Norm:
        return Norm(self._backend.load_vector(self.weights.read(role, size or self._hidden)), self._spec.norm_eps)

    def _post_norm(self, role: Role) -> Norm | None:
        eps = self._spec.post_norm_eps
        if eps is None:
            return None
        return self._norm(role)._replace(eps=eps)

    def _matrix(self, role: Role, outputs: int, inputs: int, has_bias: bool = False) -> Matrix:
        return self._backend.load_matrix(*self._stored(role, outputs, inputs, has_bias))

    def _stored(self, role: Role, outputs: int, inputs: int, has_bias: bool) -> Stored:
        weight = self.weights.read_matrix(role, outputs, inputs)
        return weight, self.weights.read(role._replace(is_bias=True), outputs) if has_bias else None
