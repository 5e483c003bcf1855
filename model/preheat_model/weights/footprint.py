"""In which formats a model's weights will be held, and how many bytes they take, found before any is read."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import gguf

from preheat_model.checkpoint import Checkpoint
from preheat_model.gguf.checkpoint import GgufCheckpoint
from preheat_model.gguf.header import StoredTensor
from preheat_model.packing import Packing
from preheat_model.spec import ModelSpec
from preheat_model.weights.base import Share, StoredFormat
from preheat_model.weights.int4 import is_rounded, mean_bits
from preheat_model.weights.shapes import Shape, matrix_shapes
from preheat_model.weights.stored import StoredWeights

_LEAST_CODE_BITS = 4  # No back end packs codes more tightly.
_USUALLY_FLOATS = ("embedding", "router", "layer_input_embeddings", "layer_input_projections")
_LEAST_NAMED_SHARE = 0.01


class Footprint(NamedTuple):
    num_bytes: int
    quantization: str | None
    """The names of the quantized formats, the commonest first."""


def stored_shares(checkpoint: Checkpoint | None, spec: ModelSpec) -> list[Share]:
    """Random weights have no checkpoint. Before a download, it errs on the small side."""
    if isinstance(checkpoint, GgufCheckpoint):
        return _gguf_shares(checkpoint, spec)
    if checkpoint is None or not (packing := checkpoint.packing()).names:
        return [Share(spec.num_parameters)]
    if not checkpoint.has_weights:
        return [_guess_share(shape, packing) for shape in matrix_shapes(spec)]
    weights = StoredWeights(checkpoint, spec)
    return [
        share._replace(num_weights=share.num_weights * shape.copies)
        for shape in matrix_shapes(spec)
        for share in weights.shares(shape.role, shape.outputs, shape.inputs)
    ]


def footprint(shares: list[Share], spec: ModelSpec, quantize: str | None, bytes_per_float: float) -> Footprint:
    """`bytes_per_float` is what the back end makes of a float, with `--quantize int8` too."""
    int4_bytes = mean_bits(spec) / 8 if quantize == "int4" else None
    num_bytes = 0.0
    counts: Counter[str] = Counter()
    for num_weights, stored in shares:
        if int4_bytes and (stored is None or is_rounded(stored.code_bits)):
            num_bytes += num_weights * int4_bytes
            counts["int4"] += num_weights
        elif stored is None:
            num_bytes += num_weights * bytes_per_float
            counts[quantize or ""] += num_weights
        else:
            num_bytes += num_weights * (max(stored.code_bits, _LEAST_CODE_BITS) + stored.scale_bits) / 8
            counts[stored.name] += num_weights
    names = [name for name, count in counts.most_common() if name and count >= _LEAST_NAMED_SHARE * counts.total()]
    return Footprint(int(num_bytes), " + ".join(names) or None)


def _guess_share(shape: Shape, packing: Packing) -> Share:
    num_weights = shape.outputs * shape.inputs * shape.copies
    if shape.role.name in _USUALLY_FLOATS:
        return Share(num_weights)
    bits = min(packing.names)
    return Share(num_weights, StoredFormat(packing.names[bits], bits, 0))


def _gguf_shares(checkpoint: GgufCheckpoint, spec: ModelSpec) -> list[Share]:
    shares = [_gguf_share(tensor) for tensor in _matrices_of(checkpoint, spec)]
    missing = spec.num_parameters - sum(share.num_weights for share in shares)
    if missing > 0 and not checkpoint.is_whole:  # Only the first part of a split model has been seen.
        shares.append(Share(missing, StoredFormat("", _LEAST_CODE_BITS, 0)))
    return shares


def _matrices_of(checkpoint: GgufCheckpoint, spec: ModelSpec) -> Iterator[StoredTensor]:
    """Layers past the model's own only draft, and are not loaded."""
    layers = tuple(f"blk.{index}." for index in range(len(spec.layers)))
    for name, tensor in checkpoint.tensors.items():
        if len(tensor.shape) > 1 and name.endswith(".weight") and (name.startswith(layers) or "blk." not in name):
            yield tensor


def _gguf_share(tensor: StoredTensor) -> Share:
    num_weights = math.prod(tensor.shape)
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[tensor.type]
    if block_size == 1:
        return Share(num_weights)
    code_bits, scale_bits = divmod(8 * block_bytes / block_size, 1)
    return Share(num_weights, StoredFormat(tensor.type.name, int(code_bits), scale_bits))
