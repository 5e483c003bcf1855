"""Compiles, with no GPU, every kernel that the CUDA back end launches for some real shapes. Prints one line each."""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from preheat_model.backends.cuda.backend import CudaBackend
from preheat_model.config import ModelConfig
from preheat_model.decoder import Decoder
from preheat_model.weights import RandomWeights

COMMON = {"vocab_size": 512, "num_hidden_layers": 1, "max_position_embeddings": 512}
FIELDS = ("model_type", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
SHAPES = [("qwen3", 1024, 3072, 16, 8), ("qwen2", 896, 4864, 14, 2)]  # Qwen3-0.6B and Qwen2.5-0.5B
seen = set()


def compile_instead_of_launching(kernel, *arguments, grid, warmup, **options):
    signature, constants, attributes = {}, {}, {}
    for index, (parameter, value) in enumerate(zip(kernel.params, arguments, strict=True)):
        if parameter.is_constexpr or value is None:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
            continue
        signature[parameter.name] = mangle_type(value)
        if isinstance(value, torch.Tensor):
            attributes[index,] = [["tt.divisibility", 16]]
    if (key := (kernel.__name__, *signature.values(), *constants.values())) not in seen:
        seen.add(key)
        source = ASTSource(kernel, signature, constants, attributes)
        compiled = triton.compile(source, GPUTarget("cuda", int(sys.argv[1]), 32), options)
        facts = {
            "cubin": len(compiled.asm["cubin"]),
            "shared": compiled.metadata.shared,
            "mma": "mma" in compiled.asm["ptx"],
        }
        print(json.dumps({"name": kernel.__name__} | facts))


class Unrecorded(CudaBackend):
    graph_sizes = (1, 256)

    def record(self, step):
        step()
        return step


JITFunction.run = compile_instead_of_launching
for shape, quantization in [*((shape, "none") for shape in SHAPES), (SHAPES[1], "int8")]:
    config, device = ModelConfig.parse(COMMON | dict(zip(FIELDS, shape, strict=True))), torch.device("cpu")
    decoder = Decoder(config, RandomWeights(device), Unrecorded(config, device, torch.bfloat16, quantization))
    decoder.backend.allocate(32, 512)
    decoder.warm_up()
