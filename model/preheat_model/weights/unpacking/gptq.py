"""GPTQ: [inputs, outputs], with the codes packed along the inputs, and the zeros along the outputs."""

import torch
from torch import Tensor

from preheat_model.quantized import Quantized
from preheat_model.weights.unpacking.base import FLOATS, Module, Reader, in_order_of_groups, split_bits, with_zeros


def read(module: Module) -> Quantized:
    words = module.load("qweight", torch.int32, shape=[None, None])
    bits = module.bits("qweight", words, len(words))
    outputs = words.shape[1]
    scales = module.load_scales("scales", *FLOATS, shape=[None, outputs]).t().contiguous()
    packed_zeros = module.load("qzeros", torch.int32, shape=[scales.shape[1], -(-outputs * bits // 32)])
    zeros = _zeros(packed_zeros, bits, is_less_one=module.packing.stores_zeros_less_one)[:, :outputs].t()
    is_centred = module.packing.may_be_symmetric and (zeros == 1 << bits - 1).all()
    codes = split_bits(words.t(), bits)[:, : module.inputs]
    weight = with_zeros(codes, bits, module.group_size("scales", scales), scales, None if is_centred else zeros)
    return in_order_of_groups(weight, module, "g_idx")


def _zeros(words: Tensor, bits: int, *, is_less_one: bool) -> Tensor:
    if not is_less_one:
        return split_bits(words, bits)
    if bits == 3:
        return (split_bits(words, bits) + 1) & 7
    # The ones were taken from whole words, so a zero of 0 has borrowed from its neighbour.
    return split_bits(words + sum(1 << shift for shift in range(0, 32, bits)), bits)


READER = Reader(("qweight",), ("scales", "qzeros", "g_idx"), read)
