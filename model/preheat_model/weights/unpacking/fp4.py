"""E2M1 floats, two to a byte, with the scales of MXFP4 or of NVFP4."""

import torch
from torch import Tensor

from preheat_model.quantized import FP4, Factors, Quantized
from preheat_model.weights.unpacking.base import EXPONENTS, Module, split_bits

MX_GROUP = 32
_NV_GROUP = 16


def mxfp4(module: Module, packed: Tensor, scale_part: str) -> Quantized:
    """Each group has a power of two."""
    scales = module.load_scales(scale_part, *EXPONENTS, shape=[len(packed), -(-module.inputs // MX_GROUP)])
    return Quantized(FP4, split_bits(packed, 4), MX_GROUP, Factors(scales / 2))


def nvfp4(module: Module, packed: Tensor, factors: Tensor) -> Quantized:
    """Each group has an E4M3 float, which the row's factor multiplies."""
    fine = module.load_scales("weight_scale", torch.float8_e4m3fn, shape=[len(packed), -(-module.inputs // _NV_GROUP)])
    return Quantized(FP4, split_bits(packed, 4), _NV_GROUP, Factors(factors.float() / 2, fine))
