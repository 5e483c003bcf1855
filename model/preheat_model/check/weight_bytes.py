"""Counts the bytes of a loaded model's weights, in whatever layout its back end gave them."""

from preheat_model.backends.operands import Experts
from preheat_model.decoder import Decoder
from preheat_model.layers import Layer, LayerInput


def bytes_held(decoder: Decoder) -> int:
    tables = [decoder.head] if decoder.embedding is decoder.head else [decoder.head, decoder.embedding]
    return _count([*tables, *decoder.layers], for_one_token=False)


def bytes_read_per_token(decoder: Decoder) -> int:
    """A token reads only its own experts, and one row of a table of embeddings."""
    return _count([decoder.head, *decoder.layers], for_one_token=True)


def _count(value: object, *, for_one_token: bool) -> int:
    if for_one_token and isinstance(value, Experts):
        return _count(value, for_one_token=False) * value.spec.num_chosen // value.spec.num_experts
    if for_one_token and isinstance(value, LayerInput):
        return _count(value, for_one_token=False) - _count(value.embedding, for_one_token=False)
    if hasattr(value, "nbytes"):
        return int(value.nbytes)
    if isinstance(value, Layer):
        value = list(vars(value).values())
    if isinstance(value, tuple | list):
        return sum(_count(each, for_one_token=for_one_token) for each in value)
    return 0
