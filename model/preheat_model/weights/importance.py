"""Estimates, from the weights alone, how large each input of a matrix tends to be. Rounding takes care where it is."""

import torch
from torch import Tensor

from preheat_model.quantized import expand
from preheat_model.spec import ModelSpec
from preheat_model.weights.base import Role, Weights
from preheat_model.weights.rounding import total

_FLOOR = 0.1  # An estimate can be wrong, so no input counts for less than this share of the mean.
_WEIGHTS_AT_ONCE = 1 << 22


def estimate_importance(weights: Weights, spec: ModelSpec, role: Role, inputs: int, device: torch.device) -> Tensor:
    """[inputs], as mean squares. A long row of the matrix that comes before makes a large input."""

    def squares_of(matrix: Role, outputs: int, norm: str, first_row: int = 0) -> Tensor:
        gains = weights.read(Role(norm, matrix.layer), spec.hidden_size).to(device, torch.float32)
        weight = weights.read_matrix(matrix, outputs, spec.hidden_size)
        step = 1 + _WEIGHTS_AT_ONCE // spec.hidden_size
        pieces = (expand(weight[start : start + step]).to(device) * gains for start in range(first_row, outputs, step))
        return torch.cat([total(piece.mul_(piece).t()).clone() for piece in pieces])

    if role.layer is None or role.name not in ("down", "expert_down", "output"):
        return torch.ones(inputs, device=device)
    layer = spec.layers[role.layer]
    if role.name == "output":
        source = role.layer if layer.attention.kv_from is None else layer.attention.kv_from
        heads = spec.layers[source].attention
        outputs = heads.query_width + heads.kv_width
        values = squares_of(Role("qkv", source), outputs, "attention_norm", first_row=outputs - heads.kv_width // 2)
        squares = values.view(-1, heads.head_dim).repeat_interleave(layer.attention.group_size, dim=0).flatten()
    else:
        norm = "experts_norm" if role.name == "expert_down" and layer.mlp else "mlp_norm"
        gates, ups = squares_of(role._replace(name=role.name.replace("down", "gate_up")), 2 * inputs, norm).chunk(2)
        squares = gates * ups
    shares = squares / total(squares.clone())
    return shares.nan_to_num_(0, 0, 0) * inputs + _FLOOR
