"""FP8: E4M3 floats, with a scale for the whole matrix, for each row, or for each block."""

import torch
from torch import Tensor

from preheat_model.quantized import Coding, Factors, Quantized
from preheat_model.weights.unpacking.base import EXPONENTS, FLOATS, Module, Reader

# Despite their names, the codes are multiplied by each of these.
_SCALE_PARTS = ("weight_scale_inv", "weight_scale", "scale_inv")


def read(module: Module) -> Quantized:
    codes = module.load("weight", torch.float8_e4m3fn, shape=[None, module.inputs]).contiguous().view(torch.uint8)
    if codes.max() == 0xFF or codes.view(torch.int8).max() == 0x7F:
        raise module.error("weight", "is damaged: it has a weight that is not a number. Download it again")
    part = next(filter(module.has, _SCALE_PARTS), None)
    if part is None:
        raise module.error("weight", "is FP8, but has no scale")
    scales = for_each_row(module, part, module.load_scales(part, *FLOATS, *EXPONENTS), len(codes))
    return Quantized(Coding(8, is_float8=True), codes, module.group_size(part, scales), Factors(scales))


def for_each_row(module: Module, part: str, stored: Tensor, outputs: int) -> Tensor:
    """[outputs, groups], from a number for each block of any height."""
    if not stored.numel():
        raise module.misshapen(part, stored)
    grid = stored.reshape(len(stored) if stored.dim() else 1, -1)
    # Where the gate and the up projection are one tensor, each half may have its own scale.
    heights = (1, *(module.packing.block_heights or [outputs // 2 or 1]), outputs)
    height = next((each for each in heights if -(-outputs // each) == len(grid)), None)
    if height is None:
        raise module.misshapen(part, stored)
    return grid.repeat_interleave(height, dim=0)[:outputs]


def one_for_each_row(module: Module, part: str, outputs: int) -> Tensor:
    """[outputs, 1]"""
    stored = module.load_scales(part, *FLOATS)
    scales = for_each_row(module, part, stored, outputs)
    if scales.shape[1] != 1:
        raise module.misshapen(part, stored)
    return scales


READER = Reader(("weight",), _SCALE_PARTS, read)
