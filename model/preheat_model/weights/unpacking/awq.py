"""AWQ, in its GEMM layout: [inputs, outputs], with eight outputs in a word, the even ones first."""

import torch
from torch import Tensor

from preheat_model.quantized import Quantized
from preheat_model.weights.unpacking.base import FLOATS, Module, Reader, with_zeros

_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)


def read(module: Module) -> Quantized:
    words = module.load("qweight", torch.int32, shape=[module.inputs, None])
    scales = module.load_scales("scales", *FLOATS, shape=[None, words.shape[1] * len(_SHIFTS)]).t().contiguous()
    zeros = module.load("qzeros", torch.int32, shape=[scales.shape[1], words.shape[1]])
    return with_zeros(_by_output(words), 4, module.group_size("scales", scales), scales, _by_output(zeros))


def _by_output(words: Tensor) -> Tensor:
    columns = words.t().contiguous()
    return torch.stack([(columns >> shift).to(torch.uint8) & 15 for shift in _SHIFTS], dim=1).flatten(0, 1)


READER = Reader(("qweight",), ("scales", "qzeros"), read)
