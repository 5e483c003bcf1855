"""The text that stands for a model's spec in the keys of stored KV. Any change to it turns that KV into misses."""

from dataclasses import fields, is_dataclass

from preheat_model.spec import Activation, ModelSpec, RopeSpec

_FIRST_FAMILIES = ("llama", "qwen2", "qwen3")
_FIRST_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_FIRST_ROPE_FIELDS = (
    "rope_type", "rope_theta", "original_max_position_embeddings", "factor", "partial_rotary_factor", "low_freq_factor",
    "high_freq_factor", "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate",
)  # fmt: skip


def fingerprint(spec: ModelSpec) -> str:
    return _first_release_text(spec) or _describe(spec)


def _describe(value: object) -> str:
    """Fields that have their defaults are left out, so that a new field changes no fingerprint."""
    if is_dataclass(value):
        defaults = {field.name: field.default for field in fields(value)}
    elif isinstance(value, RopeSpec):
        defaults = {name: field.default for name, field in RopeSpec.model_fields.items()}
    elif isinstance(value, Activation):
        defaults = Activation._field_defaults
    elif isinstance(value, tuple):
        return f"[{','.join(map(_describe, value))}]"
    else:
        return repr(value)
    stated = sorted(name for name, default in defaults.items() if getattr(value, name) != default)
    return f"({','.join(f'{name}={_describe(getattr(value, name))}' for name in stated)})"


def _first_release_text(spec: ModelSpec) -> str | None:
    """For the models that version 0.1.0 ran, which stored their KV under this text."""
    layer = spec.layers[0]
    attention = layer.attention
    rope = attention.rope
    if spec.family not in _FIRST_FAMILIES or len(set(spec.layers)) > 1 or attention.window or not (rope and layer.mlp):
        return None
    if rope.rope_type not in _FIRST_ROPE_TYPES or rope.llama_4_scaling_beta or layer.mlp.activation != Activation():
        return None
    rope_text = ", ".join(f"{name}={getattr(rope, name)!r}" for name in _FIRST_ROPE_FIELDS)
    return (
        f"ModelConfig(vocab_size={spec.vocab_size}, hidden_size={spec.hidden_size}, "
        f"intermediate_size={layer.mlp.width}, num_layers={len(spec.layers)}, num_heads={attention.num_heads}, "
        f"num_kv_heads={attention.num_kv_heads}, head_dim={attention.head_dim}, norm_eps={spec.norm_eps!r}, "
        f"max_context={spec.max_context}, rope=RopeConfig({rope_text}), qk_norm={attention.qk_norm}, "
        f"qkv_bias={attention.qkv_bias}, output_bias={attention.output_bias}, mlp_bias={layer.mlp.bias}, "
        f"tied_embeddings={spec.tied_embeddings})"
    )
