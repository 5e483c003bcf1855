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
