"""NVIDIA's ModelOpt: each matrix is NVFP4 or FP8."""

import torch

from preheat_model.quantized import Quantized
from preheat_model.weights.unpacking import fp8
from preheat_model.weights.unpacking.base import Module, Reader
from preheat_model.weights.unpacking.fp4 import nvfp4


def read(module: Module) -> Quantized:
    if module.load("weight").dtype != torch.uint8:
        return fp8.read(module)
    packed = module.load("weight", shape=[None, module.inputs // 2])
    return nvfp4(module, packed, fp8.one_for_each_row(module, "weight_scale_2", len(packed)))


READER = Reader(("weight",), ("weight_scale", "weight_scale_2"), read)
