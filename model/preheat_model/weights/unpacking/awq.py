"""AWQ, in its GEMM layout: [inputs, outputs], with eight outputs in a word, the even ones first."""

import torch
from torch import Tensor

from preheat_model.quantized import Quantized
from preheat_model.weights.unpacking.base import FLOATS, Module, Reader, empty_codes, with_zeros

_SHIFTS = torch.tensor([0, 16, 4, 20, 8, 24, 12, 28], dtype=torch.int32)
_COLUMNS_AT_ONCE = 4  # What is made on the way then stays in the processor's cache.


def read(module: Module) -> Quantized:
    words = module.load("qweight", torch.int32, shape=[module.inputs, None])
    scales = module.load_scales("scales", *FLOATS, shape=[None, words.shape[1] * len(_SHIFTS)]).t().contiguous()
    zeros = module.load("qzeros", torch.int32, shape=[scales.shape[1], words.shape[1]])
    return with_zeros(_by_output(words), 4, module.group_size("scales", scales), scales, _by_output(zeros))


def _by_output(words: Tensor) -> Tensor:
    columns = words.t().contiguous()
    codes = empty_codes(len(columns), len(_SHIFTS), len(words))
    for piece, into in zip(columns.split(_COLUMNS_AT_ONCE), codes.split(_COLUMNS_AT_ONCE), strict=True):
        into.copy_(piece[:, None] >> _SHIFTS[:, None] & 15)
    return codes.flatten(0, 1)


READER = Reader(("qweight",), ("scales", "qzeros"), read)
