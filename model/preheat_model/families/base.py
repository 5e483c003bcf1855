"""What a family's file states: how to read its config, and where its checkpoints keep each tensor."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from preheat_model.families.config import Config
from preheat_model.spec import ModelSpec

if TYPE_CHECKING:
    from torch import Tensor


class Source(NamedTuple):
    """Where a checkpoint keeps one of the decoder's tensors. Names are relative to the layer, or else to the model."""

    names: tuple[str, ...]
    """Several are joined along their outputs. `{expert}` stands for an expert's number. With none, it is all ones."""
    suffixes: tuple[str, str] = (".weight", ".bias")
    is_stacked: bool = False
    """Whether the first dimension counts the experts."""
    change: "Callable[[Tensor], Tensor] | None" = None
    is_side_by_side: bool = False
    """Whether it belongs to the model, and each layer has an equal share of its columns."""
    is_transposed: bool = False
    """Whether it is stored as [inputs, outputs]."""
    is_interleaved: bool = False
    """Whether the gate's outputs alternate with the up projection's."""


def module(*names: str, change: "Callable[[Tensor], Tensor] | None" = None) -> Source:
    return Source(names, change=change)


def parameter(name: str, *, is_stacked: bool = False, change: "Callable[[Tensor], Tensor] | None" = None) -> Source:
    """A tensor that is stored under its own name, with no `.weight`."""
    return Source((name,), ("", "_bias"), is_stacked, change)


def centred(name: str) -> Source:
    """A norm that multiplies by one plus its weights."""
    return module(name, change=lambda weight: 1 + weight.float())


ONES = Source(())

Sources = Mapping[str, Source | list[Source]]
"""By the decoder's name for the tensor. Of a list, the first that the checkpoint has is taken."""

LLAMA_SOURCES: Sources = {
    "embedding": module("embed_tokens"),
    "final_norm": module("norm"),
    "attention_norm": module("input_layernorm"),
    "qkv": module("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "query_norm": module("self_attn.q_norm"),
    "key_norm": module("self_attn.k_norm"),
    "output": module("self_attn.o_proj"),
    "mlp_norm": module("post_attention_layernorm"),
    "gate_up": module("mlp.gate_proj", "mlp.up_proj"),
    "down": module("mlp.down_proj"),
}

# GGUF has the same names for all architectures, with few exceptions.
GGUF_SOURCES: Sources = {
    "embedding": module("token_embd"),
    "head": module("output"),
    "final_norm": module("output_norm"),
    "attention_norm": module("attn_norm"),
    "qkv": [module("attn_q", "attn_k", "attn_v"), module("attn_qkv")],
    "query": module("attn_q"),
    "query_norm": module("attn_q_norm"),
    "key_norm": module("attn_k_norm"),
    "sinks": module("attn_sinks"),
    "attention_gate": module("attn_gate"),
    "output": module("attn_output"),
    "attention_post_norm": module("post_attention_norm"),
    "mlp_norm": module("ffn_norm"),
    "gate_up": module("ffn_gate", "ffn_up"),
    "down": module("ffn_down"),
    "mlp_post_norm": module("post_ffw_norm"),
    "router": module("ffn_gate_inp"),
    "expert_gate_up": [
        Source(("ffn_gate_exps", "ffn_up_exps"), is_stacked=True),
        Source(("ffn_gate_up_exps",), is_stacked=True),
    ],
    "expert_down": Source(("ffn_down_exps",), is_stacked=True),
}

Fields = Mapping[str, Any]


class Gguf(NamedTuple):
    """How llama.cpp's converter stores a family, where that differs from the usual."""

    architecture: str
    fields: Callable[[Fields, Fields], Fields] = lambda keys, config: {}
    """More fields for the config, from the file's keys less the architecture's name, and from the usual fields."""
    sources: Sources = {}
    unused: Sequence[str] = ()
    interleaves_pairs: bool = False
    """Whether the rows of queries and keys are reordered, so that those which rotate together are neighbours."""
    controls_strip_right: bool = False
    """Whether the tokenizer drops the white space after a control token, which a file cannot say."""


class Family(NamedTuple):
    model_types: Sequence[str]
    """Those of the text model's config. The first names the family."""
    architectures: Sequence[str]
    describe: Callable[[Config], ModelSpec]
    defaults: Mapping[str, Any] = {}
    """For the fields that a config may leave out."""
    sources: Sources = {}
    """Where they differ from Llama's."""
    unused: Sequence[str] = ()
    """The starts of names in a layer that a checkpoint may have and the model does not read."""
    gguf: Gguf | None = None
