"""compressed-tensors, which llm-compressor writes: integers, packed or in bytes, FP8, NVFP4 and MXFP4."""

import torch
from torch import Tensor

from preheat_model.quantized import Quantized
from preheat_model.weights.unpacking import fp8
from preheat_model.weights.unpacking.base import FLOATS, Module, Reader, in_order_of_groups, split_bits, with_zeros
from preheat_model.weights.unpacking.fp4 import mxfp4, nvfp4

_ZEROS = "weight_zero_point"


def read(module: Module) -> Quantized:
    if module.has("weight_packed"):
        stored = module.load("weight_packed", torch.int32, torch.uint8, shape=[None, None])
    else:
        stored = module.load("weight", torch.int8, torch.float8_e4m3fn, shape=[None, module.inputs])
    if stored.dtype in (torch.int32, torch.int8):
        return in_order_of_groups(_integers(module, stored), module, "weight_g_idx")
    if module.has(_ZEROS) and module.load(_ZEROS).float().any():
        raise module.error(_ZEROS, "gives zero points to floats, which is not supported")
    weight = _fp4(module) if stored.dtype == torch.uint8 else fp8.read(module)
    return in_order_of_groups(weight, module, "weight_g_idx")


def _fp4(module: Module) -> Quantized:
    packed = module.load("weight_packed", shape=[None, module.inputs // 2])
    if module.load("weight_scale").dtype != torch.float8_e4m3fn:
        return mxfp4(module, packed, "weight_scale")
    divisors = fp8.one_for_each_row(module, "weight_global_scale", len(packed))
    if not divisors.all():
        raise module.error("weight_global_scale", "is damaged: it is zero. Download it again")
    return nvfp4(module, packed, divisors.float().reciprocal())


def _integers(module: Module, stored: Tensor) -> Quantized:
    outputs = len(stored)
    bits = 8
    if stored.dtype == torch.int32:
        if module.load("weight_shape").tolist()[-2:] != [outputs, module.inputs]:
            raise module.error("weight_shape", "does not fit config.json or its neighbours")
        bits = module.bits("weight_packed", stored, stored.shape[1])
    scales = fp8.for_each_row(module, "weight_scale", module.load_scales("weight_scale", *FLOATS), outputs)
    zeros = _zeros(module, bits, scales.shape)
    return with_zeros(
        _unsigned(stored, bits, module.inputs), bits, module.group_size("weight_scale", scales), scales, zeros
    )


def _zeros(module: Module, bits: int, shape: torch.Size) -> Tensor | None:
    if module.packing.may_be_symmetric and not module.has(_ZEROS):
        return None
    stored = module.load(_ZEROS, torch.int32, torch.int8)
    if stored.dtype == torch.int8:
        zeros = _unsigned(fp8.for_each_row(module, _ZEROS, stored, shape[0]), bits, shape[1])
    else:  # These are packed along the outputs.
        words = module.load(_ZEROS, shape=[-(-shape[0] * bits // 32), shape[1]])
        zeros = _unsigned(words.t(), bits, shape[0]).t()
    if zeros.shape != shape:
        raise module.misshapen(_ZEROS, stored)
    return zeros


def _unsigned(stored: Tensor, bits: int, count: int) -> Tensor:
    """Bytes are signed. To packed numbers, the middle code has been added already."""
    if stored.dtype == torch.int8:
        return stored.view(torch.uint8) + (1 << bits - 1)
    return split_bits(stored, bits)[:, :count]


READER = Reader(("weight_packed", "weight"), ("weight_scale", _ZEROS, "weight_global_scale", "weight_g_idx"), read)
