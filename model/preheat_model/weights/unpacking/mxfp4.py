"""MXFP4, as gpt-oss is published."""

from dataclasses import replace

import torch

from preheat_model.quantized import Quantized
from preheat_model.weights.unpacking.base import Module, Reader
from preheat_model.weights.unpacking.fp4 import MX_GROUP, mxfp4


def read(module: Module) -> Quantized:
    module = replace(module, is_transposed=False)  # Only the model's floats are stored as [inputs, outputs].
    blocks = module.load("blocks", torch.uint8, shape=[None, module.inputs // MX_GROUP, MX_GROUP // 2])
    return mxfp4(module, blocks.flatten(1), "scales")


READER = Reader(("blocks",), ("scales",), read)
