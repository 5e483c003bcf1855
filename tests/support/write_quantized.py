"""Has each format's own library write a tiny checkpoint into tests/formats/quantized.

Beside it go the logits of `transformers` in float32, with the weights as that library expands them. The libraries are
too heavy for the tests, so install them elsewhere and put them on PYTHONPATH:

    compressed-tensors 0.21.0 (0.13.0 for ct-ordered), nvidia-modelopt 0.49.0, gptqmodel 7.7.0, auto-gptq 0.7.1,
    autoawq 0.2.7.post3

Only the packers of the last two are used. Empty their top `__init__.py`, which imports much else.

python -m tests.support.write_quantized [NAME ...]
"""

import copy
import json
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import random_model

FOLDER = Path(__file__).parents[1] / "formats" / "quantized"
TOKEN_IDS = torch.arange(12) * 5 % 32
SIZES = {"vocab_size": 32, "num_hidden_layers": 1, "intermediate_size": 64, "head_dim": 16, "pad_token_id": 0}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
FAMILIES = {
    "llama": {},
    "qwen2": {},
    "phi3": {},
    "qwen3_moe": EXPERTS,
    "granitemoe": {"num_local_experts": 2, "num_experts_per_tok": 2, "intermediate_size": 32},
    "gpt_oss": {"num_local_experts": 2, "num_experts_per_tok": 2, "intermediate_size": 32},
    "gemma4_text": {"enable_moe_block": True, "num_experts": 2, "top_k_experts": 2, "moe_intermediate_size": 32}
    | {"global_head_dim": 16, "hidden_size_per_layer_input": 0, "intermediate_size": 32},
}


def linears(model):
    return [(name, each) for name, each in model.named_modules() if type(each) is torch.nn.Linear]


def save(folder, model, tensors, quantization):
    model.config.save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / "model.safetensors")


def in_bfloat16(model):
    return {name: tensor.bfloat16() for name, tensor in model.state_dict().items()}


def grid_of(weight, groups, bits, is_symmetric, least_zero=0):
    """The packers take scales and zeros from their caller. These are [outputs, groups], and the weight is on them."""
    shape = (len(weight), int(groups.max()) + 1)
    scales = ((1 + torch.rand(shape)) * 0.3 / 2**bits).half().float()
    zeros = torch.full(shape, 2 ** (bits - 1)) if is_symmetric else torch.randint(least_zero, 2**bits, shape)
    weight.copy_((torch.randint(2**bits, weight.shape) - zeros[:, groups]) * scales[:, groups])
    return scales, zeros.float()


def autoawq(folder, model):
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    tensors = in_bfloat16(model)
    for name, linear in linears(model)[:-1]:
        scales, zeros = grid_of(linear.weight, torch.arange(linear.in_features) // 32, 4, False)
        packed = WQLinear_GEMM.from_linear(linear, 4, 32, scales=scales.t().contiguous(), zeros=zeros.t().contiguous())
        assert torch.equal(
            dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, 32).t(), linear.weight
        )
        del tensors[f"{name}.weight"]
        tensors |= packed.state_dict(prefix=f"{name}.")
    save(folder, model, tensors, {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"})


def gptq(folder, model, bits, group_size=32, sym=False, desc_act=False, version="gptq", is_old=False):
    tensors = in_bfloat16(model)
    for name, linear in linears(model)[: -1 if is_old else None]:
        outputs, inputs = linear.weight.shape
        # Matrices that take the same inputs have the same order.
        seed = int(name.endswith(("o_proj", "down_proj")))
        order = torch.randperm(inputs, generator=torch.Generator().manual_seed(seed))
        groups = (order if desc_act else torch.arange(inputs)).int() // (group_size if group_size > 0 else inputs)
        scales, zeros = grid_of(linear.weight, groups, bits, sym, least_zero=int(is_old))
        if is_old:
            from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear

            packed = QuantLinear(bits, group_size, inputs, outputs, bias=True)
            packed.pack(linear, scales, zeros, groups)
            packed.scales = packed.scales.half()
        else:
            from gptqmodel.nn_modules.qlinear.torch import TorchLinear
            from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

            packed = TorchLinear(bits, group_size, sym, desc_act, inputs, outputs, bias=linear.bias is not None)
            packed.pack_original(linear, scales, zeros, groups)
            if version == "gptq":
                convert_gptq_v2_to_v1_format_module(packed, SimpleNamespace(bits=bits, pack_dtype=torch.int32))
        del tensors[f"{name}.weight"]
        tensors |= packed.state_dict(prefix=f"{name}.")
    stated = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}
    save(folder, model, tensors, stated if is_old else stated | {"checkpoint_format": version})


def transformers_fp8(folder, model, block):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = FineGrainedFP8Config(weight_block_size=block, activation_scheme="dynamic" if block else "static")
    quantizer = SimpleNamespace(quantization_config=config)
    tensors = in_bfloat16(model)
    for name, weight in model.named_parameters():
        if name.removesuffix(".weight").endswith("_proj"):
            stored = Fp8Quantize(quantizer).convert({name: weight})
            weight.copy_(Fp8Dequantize(quantizer)._dequantize_one(*stored.values(), torch.float32))
            tensors |= stored
            if not block:  # `FP8Linear` holds these as single numbers.
                tensors[f"{name}_scale_inv"] = stored[f"{name}_scale_inv"].squeeze()
                tensors[name.replace(".weight", ".activation_scale")] = torch.tensor(0.1)
    save(folder, model, tensors, config.to_dict())


def gpt_oss_mxfp4(folder, model):
    """Any bytes are valid, and `transformers` says what they stand for."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors = in_bfloat16(model)
    for name, weight in model.named_parameters():
        if name.endswith("_proj"):
            experts, inputs, outputs = tensors.pop(name).shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
            weight.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    save(folder, model, tensors, {"quant_method": "mxfp4"})


def compressed(folder, model, schemes, is_ordered=False):
    """`schemes` has a preset's name, or the weights' arguments, for each pattern of targets."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as ct
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    groups = {
        target: ct.preset_name_to_scheme(scheme, [target])
        if isinstance(scheme, str)
        else ct.QuantizationScheme(targets=[target], weights=ct.QuantizationArgs(**scheme))
        for target, scheme in schemes.items()
    }
    stored = copy.deepcopy(model).bfloat16()
    ct.apply_quantization_config(stored, ct.QuantizationConfig(config_groups=groups, ignore=["lm_head", "re:.*k_proj"]))
    for name, linear in stored.named_modules():
        if not hasattr(linear, "weight_scale"):
            continue
        args = linear.quantization_scheme.weights
        extra = {}
        if hasattr(linear, "weight_global_scale"):
            extra["global_scale"] = generate_gparam(linear.weight.min(), linear.weight.max())
            linear.weight_global_scale.data = extra["global_scale"]
        if is_ordered:
            linear.weight_g_idx.data = extra["g_idx"] = torch.randperm(linear.in_features).int() // args.group_size
        low, high = 0.2 + 0.3 * torch.rand(2, *linear.weight_scale.shape).bfloat16()
        scale, zero = calculate_qparams(-low, high, args, global_scale=extra.get("global_scale"))
        linear.weight_scale.data = scale.to(linear.weight_scale.dtype)
        if hasattr(linear, "weight_zero_point"):
            linear.weight_zero_point.data = zero.to(linear.weight_zero_point.dtype)
        for part in ("input_scale", "input_global_scale"):
            if hasattr(linear, part):
                getattr(linear, part).fill_(1)
        # The weight is put on the grid, so that no tie is rounded one way here and another way in the file.
        arguments = (linear.weight_scale.float(), zero, args)
        linear.weight.data = ct.fake_quantize(linear.weight.float(), *arguments, **extra)
        model.get_submodule(name).weight.copy_(linear.weight)
    compressor = ModelCompressor.from_pretrained_model(stored)
    compressor.compress_model(stored)
    save(folder, model, stored.state_dict(), None)
    compressor.update_config(folder)


def modelopt(folder, model, recipe, is_mixed=False, keeps_own_file=False):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    config = copy.deepcopy(getattr(mtq, recipe))
    if is_mixed:
        config["quant_cfg"] += [
            {"quantizer_name": "*self_attn*weight_quantizer", "cfg": {"num_bits": (4, 3), "axis": None}},
            {"quantizer_name": "*self_attn*input_quantizer", "cfg": {"num_bits": (4, 3), "axis": None}},
            *mtq.FP8_KV_CFG["quant_cfg"],
        ]
    model.config.architectures = [type(model).__name__]
    stored = mtq.quantize(copy.deepcopy(model).bfloat16(), config, lambda each: each(TOKEN_IDS[None]))
    export_hf_checkpoint(stored, export_dir=folder)
    tensors = {}
    for name, tensor in (found := load_file(folder / "model.safetensors")).items():
        if tensor.dtype == torch.uint8:
            packed = NVFP4QTensor(torch.Size([len(tensor), 2 * tensor.shape[1]]), torch.float32, tensor)
            scales = {"scale": found[f"{name}_scale"], "double_scale": found[f"{name}_scale_2"]}
            tensors[name] = packed.dequantize(block_sizes={-1: 16}, **scales)
        elif tensor.dtype == torch.float8_e4m3fn and name.endswith("weight"):
            tensors[name] = tensor.float() * found[f"{name}_scale"].float().reshape(-1, 1)
    for name, weight in model.named_parameters():
        prefix, _, last = name.rpartition(".")
        if prefix.endswith("experts"):  # ModelOpt gives each expert modules of its own.
            parts = ("gate_proj", "up_proj") if last == "gate_up_proj" else (last,)
            for index, expert in enumerate(weight):
                expert.copy_(torch.cat([tensors.pop(f"{prefix}.{index}.{part}.weight") for part in parts]))
        elif name in tensors:
            weight.copy_(tensors.pop(name))
    assert not tensors
    stated = json.loads((folder / "config.json").read_text())
    if keeps_own_file:  # Older versions wrote only hf_quant_config.json.
        del stated["quantization_config"]
        (folder / "config.json").write_text(json.dumps(stated))
    else:
        (folder / "hf_quant_config.json").unlink()


def integers(bits, **more):
    return {"num_bits": bits, "type": "int", "strategy": "group", "group_size": 32} | more


ATTENTION = "re:.*self_attn.*_proj"
MLP = "re:.*mlp.*_proj"
WRITERS = {
    "awq": ("qwen2", autoawq),
    "gptq-2": ("llama", partial(gptq, bits=2)),
    "gptq-3": ("llama", partial(gptq, bits=3, desc_act=True)),
    "gptq-4-v2": ("phi3", partial(gptq, bits=4, version="gptq_v2")),
    "gptq-4-old": ("llama", partial(gptq, bits=4, desc_act=True, is_old=True)),
    "gptq-8": ("llama", partial(gptq, bits=8, group_size=-1, sym=True)),
    "fp8-tensor": ("llama", partial(transformers_fp8, block=None)),
    "fp8-blocks": ("qwen3_moe", partial(transformers_fp8, block=(16, 32))),
    "mxfp4": ("gpt_oss", gpt_oss_mxfp4),
    "ct-packed": ("llama", partial(compressed, schemes={ATTENTION: integers(4), MLP: integers(3, symmetric=False)})),
    "ct-ordered": ("llama", partial(compressed, schemes={"Linear": integers(4, actorder="group")}, is_ordered=True)),
    "ct-bytes": ("llama", partial(compressed, schemes={ATTENTION: "W8A8", MLP: "FP8_DYNAMIC"})),
    "ct-blocks": ("llama", partial(compressed, schemes={ATTENTION: "FP8", MLP: "FP8_BLOCK"})),
    "ct-fp4": ("llama", partial(compressed, schemes={ATTENTION: "NVFP4", MLP: "MXFP4A16"})),
    "modelopt-mixed": ("qwen3_moe", partial(modelopt, recipe="NVFP4_DEFAULT_CFG", is_mixed=True)),
    "modelopt-nvfp4": ("gemma4_text", partial(modelopt, recipe="NVFP4_DEFAULT_CFG", keeps_own_file=True)),
    "modelopt-fp8": ("granitemoe", partial(modelopt, recipe="FP8_DEFAULT_CFG")),
}


@torch.no_grad()
def write(name):
    family, writer = WRITERS[name]
    # Blocks of 128 do not fill these rows and columns.
    sizes = {"intermediate_size": 160} if name == "ct-blocks" else {}
    model = random_model(family, **SIZES | FAMILIES[family] | sizes)
    folder = FOLDER / name
    writer(folder, model)
    save_file({"logits": model(TOKEN_IDS[None]).logits[0]}, folder / "expected.safetensors")
    for file in folder.glob("*"):
        if file.suffix != ".safetensors" and file.name not in ("config.json", "hf_quant_config.json"):
            file.unlink()


if __name__ == "__main__":
    for each in sys.argv[1:] or WRITERS:
        write(each)
