"""Starts the CUDA back end on tensors without data, with Triton compiling for a GPU that is not here.

python -m tests.support.compile_for_gpu CARD MODEL QUANTIZATION [KV_DTYPE]

It prints a line of facts for each compiled kernel. Then it runs steps of many shapes, which must compile nothing more.
"""

import json
import random
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from preheat_model.backends.cuda import gpu
from preheat_model.backends.cuda.backend import CudaBackend
from preheat_model.backends.cuda.graphs import Recorder
from preheat_model.backends.cuda.prefill import DenseAttention
from preheat_model.batch import Batch, Chunk, pages_for
from preheat_model.decoder import Decoder
from preheat_model.families.registry import read_spec
from preheat_model.sampling.cuda import CudaArrays, CudaSampler
from preheat_model.sampling.params import SamplingParams
from preheat_model.sampling.sampler import Samples, made_up_draw
from tests.gpu.formats import FORMATS

CARDS = {  # capability, processors, the shared memory of a program
    "A100": (80, 108, 163 << 10),
    "RTX3090": (86, 82, 99 << 10),
    "H100": (90, 132, 227 << 10),
    "B200": (100, 148, 227 << 10),
    "RTX5090": (120, 170, 99 << 10),
}
FIELDS = ("model_type", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "vocab_size")
MODELS = {
    "Qwen3-0.6B": ("qwen3", 1024, 3072, 16, 8, 151_936),
    "Qwen3-8B": ("qwen3", 4096, 12288, 32, 8, 151_936),
    "Qwen2.5-0.5B": ("qwen2", 896, 4864, 14, 2, 151_936),
    "SmolLM2-135M": ("llama", 576, 1536, 9, 3, 49_152),
    "an odd vocabulary": ("llama", 576, 1536, 9, 3, 32_001),
}
CONTEXT = 32_768
_WINDOW_THEN_FULL = {"layer_types": ["sliding_attention", "full_attention"]}
# Their logits need nothing new of the sampler, so it is left out.
EXPERT_MODELS = {
    "Qwen3-30B-A3B": (
        ("qwen3_moe", 2048, 6144, 32, 4, 151_936),
        {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    ),
    "gpt-oss-20b": (
        ("gpt_oss", 2880, 2880, 64, 8, 201_088),
        _WINDOW_THEN_FULL | {"num_local_experts": 32, "num_experts_per_tok": 4},
    ),
    "Gemma-4-26B-A4B": (
        ("gemma4_text", 2816, 2112, 16, 8, 262_144),
        _WINDOW_THEN_FULL | {"sliding_window": 1024, "attention_k_eq_v": True, "num_global_key_value_heads": 2}
        | {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
        | {"hidden_size_per_layer_input": 0, "final_logit_softcapping": 30.0},
    ),
}  # fmt: skip


def facts_of(name, cubin, shared):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        dump = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name], text=True
        )
    usage = {key: int(value) for key, value in re.findall(r"(REG|STACK):(\d+)", dump)}
    instructions = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\d\s+)?([A-Z][\w.]*)", dump)
    return {"name": name, "shared": shared, "registers": usage["REG"], "spilled": usage["STACK"], "code": instructions}


def pretend_driver(card, loaded):
    """Triton's own specialising, compiling and checks of resources all run. Only the launch does nothing."""
    capability, processors, shared_bytes = CARDS[card]
    gpu.current = lambda: gpu.Gpu(processors, shared_bytes, capability >= 90)

    def load_binary(name, cubin, shared, _device):
        loaded.append(facts_of(name, cubin, shared))
        return object(), object(), 0, 0, 1024

    utils = SimpleNamespace(
        load_binary=load_binary,
        unload_module=lambda _: None,
        get_device_properties=lambda _: {"max_shared_mem": shared_bytes},
    )
    driver = SimpleNamespace(
        utils=utils,
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        launcher_cls=lambda *_: lambda *_: None,
    )
    triton.runtime.driver.set_active(driver)


class NoWeights:
    has_head = False

    def __init__(self, format_name):
        self._format = FORMATS.get(format_name)

    def require_all_read(self):
        pass

    def read(self, role, *shape):
        return torch.ones(1) if shape == (1,) else torch.empty(shape, dtype=torch.bfloat16, device="meta")

    def read_matrix(self, role, *shape):
        if self._format is None or role.name == "router":
            return self.read(role, *shape)
        with torch.device("meta"):
            return self._format(shape)


def cudnn_always_wins(self, *_):
    if self.suits_layers:
        self._square_seconds = dict.fromkeys(self.squares, 0)
        self._paged_seconds_per_score = 1


def random_batch(rng):
    shared = [rng.randrange(999) for _ in range(rng.choice([0, 64]))]
    lengths = [1] * rng.choice([0, 1, 3, 17, 200]) + rng.choices([1, 2, 16, 33, 500, 2500], k=rng.randint(1, 3))
    starts = [rng.choice([0, 1, 1500, 17_000]) for _ in lengths]
    stops = [start + length for start, length in zip(starts, lengths, strict=True)]
    return Batch.of(
        [Chunk(start, stop, shared + [0] * pages_for(stop)) for start, stop in zip(starts, stops, strict=True)]
    )


def main(card, model, quantization, kv_dtype="bfloat16"):
    loaded, rng = [], random.Random(0)
    pretend_driver(card, loaded)
    Recorder.record = lambda _, work: work() or (lambda: None)
    DenseAttention.measure, CudaArrays.download, Samples.read = cudnn_always_wins, lambda *_: None, lambda _: None
    CudaSampler.graph_sizes = (1, 256)

    common = {"num_hidden_layers": 2, "max_position_embeddings": CONTEXT, "tie_word_embeddings": True}
    sizes, others = EXPERT_MODELS.get(model) or (MODELS[model], {})
    config = read_spec(common | others | dict(zip(FIELDS, sizes, strict=True)))
    rounding = "none" if quantization in FORMATS else quantization
    backend = CudaBackend(config, torch.device("meta"), torch.bfloat16, rounding, kv_dtype=getattr(torch, kv_dtype))
    decoder, sampler = Decoder(config, NoWeights(quantization), backend), CudaSampler(backend)
    backend.drawn = sampler.drawn
    backend.allocate(1, CONTEXT)
    logits = decoder.run_costliest()
    if model in MODELS:
        sampler.run_costliest(logits)
    backend.allocate(40_001, CONTEXT)
    decoder.warm_up()
    for kernel in loaded:
        print(json.dumps(kernel))

    loaded.clear()
    usual = [SamplingParams(temperature=0.7, top_k=k, top_p=0.8, top_logprobs=3) for k in (0, 5, 100, 900, 5000)]
    for _ in range(40):
        batch = random_batch(rng)
        logits = decoder.forward(batch, np.zeros_like(batch.positions))
        choices = [*rng.sample(usual, 2), replace(rng.choice(usual), typical_p=0.5, logit_bias={3: 1})]
        if model in MODELS:
            sampler.sample(logits, [made_up_draw(rng.choice(choices)) for _ in range(len(logits))])
    assert [kernel["name"] for kernel in loaded] == []


if __name__ == "__main__":
    with torch.inference_mode():
        main(*sys.argv[1:])
