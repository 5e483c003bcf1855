"""The matrices that a model's spec implies, for counting their bytes before any is read."""

from collections.abc import Iterator
from typing import NamedTuple

from preheat_model.spec import ModelSpec
from preheat_model.weights.base import Role


class Shape(NamedTuple):
    role: Role
    outputs: int
    inputs: int
    copies: int = 1
    """The first expert stands for all of its layer's."""
    copies_per_token: int = 1
    """How many a step of one token reads whole."""


def matrix_shapes(spec: ModelSpec) -> Iterator[Shape]:
    hidden = spec.hidden_size
    yield Shape(Role("embedding"), spec.vocab_size, hidden, copies_per_token=int(spec.tied_embeddings))
    if not spec.tied_embeddings:
        yield Shape(Role("head"), spec.vocab_size, hidden)
    if width := spec.layer_input_size * len(spec.layers):
        yield Shape(Role("layer_input_embeddings"), spec.vocab_size, width, copies_per_token=0)
        yield Shape(Role("layer_input_projections"), width, hidden)
    for index, layer in enumerate(spec.layers):
        attention = layer.attention
        name = "qkv" if attention.kv_from is None else "query"
        yield Shape(Role(name, index), attention.query_width + attention.kv_width, hidden)
        yield Shape(Role("output", index), hidden, attention.query_width)
        if attention.has_gate:
            yield Shape(Role("attention_gate", index), attention.query_width, hidden)
        if layer.mlp:
            yield Shape(Role("gate_up", index), 2 * layer.mlp.width, hidden)
            yield Shape(Role("down", index), hidden, layer.mlp.width)
        if experts := layer.experts:
            counts = (experts.num_experts, experts.num_chosen)
            yield Shape(Role("router", index), experts.num_experts, hidden)
            yield Shape(Role("expert_gate_up", index, 0), 2 * experts.mlp.width, hidden, *counts)
            yield Shape(Role("expert_down", index, 0), hidden, experts.mlp.width, *counts)
        if spec.layer_input_size:
            yield Shape(Role("layer_input_gate", index), spec.layer_input_size, hidden)
            yield Shape(Role("layer_input_output", index), hidden, spec.layer_input_size)
