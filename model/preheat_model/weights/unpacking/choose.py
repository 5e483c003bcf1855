"""Picks the reader for a checkpoint, and tells its quantized matrices from its floats."""

from torch import Tensor

from preheat_model.packing import NO_PACKING, Packing
from preheat_model.quantized import Quantized
from preheat_model.weights.base import Share, StoredFormat
from preheat_model.weights.files import TensorFiles
from preheat_model.weights.unpacking import awq, compressed_tensors, fp8, gptq, modelopt, mxfp4
from preheat_model.weights.unpacking.base import Module, type_name

_READERS = {
    "awq": awq.READER,
    "compressed-tensors": compressed_tensors.READER,
    "fp8": fp8.READER,
    "gptq": gptq.READER,
    "modelopt": modelopt.READER,
    "mxfp4": mxfp4.READER,
}
CODE_PARTS = sorted({part for reader in _READERS.values() for part in reader.code_parts})

# Activations and KV are not quantized as a checkpoint suggests, so their scales and offsets have no use.
_IGNORED_ENDINGS = (
    "input_scale", "input_scale_ub", "input_global_scale", "input_zero_point", "activation_scale", "output_scale",
    "output_zero_point", ".q_scale", ".k_scale", ".v_scale", ".kv_scale", ".prob_scale", ".q_zero_point",
    ".k_zero_point", ".v_zero_point", ".k_bias", ".v_bias",
)  # fmt: skip


def read_module(module: Module) -> Tensor | Quantized:
    if _code_part(module) is None:
        return module.load("weight")
    return _READERS[module.packing.method].read(module)


def share_of(module: Module, outputs: int) -> Share:
    num_weights = outputs * module.inputs
    code_part = _code_part(module)
    if code_part is None:
        return Share(num_weights)
    code_bits = round(8 * module.load(code_part).nbytes / num_weights)
    others = filter(module.has, _READERS[module.packing.method].other_parts)
    scale_bits = 8 * sum(module.load(part).nbytes for part in others) / num_weights
    name = module.packing.names.get(code_bits, f"{code_bits}-bit")
    return Share(num_weights, StoredFormat(name, code_bits, scale_bits))


def has_no_use(name: str, files: TensorFiles, packing: Packing) -> bool:
    if packing is NO_PACKING:
        return False
    # AutoGPTQ gives a bias of zeros to each layer that has none.
    return name.endswith(_IGNORED_ENDINGS) or (name.endswith(".bias") and not files.load(name).any())


def _code_part(module: Module) -> str | None:
    """The part that holds the codes, unless the matrix is stored as floats or not at all."""
    if module.has("weight"):
        part = "weight"
        stored = module.load(part)
        if stored.is_floating_point() and stored.itemsize > 1:
            return None
    elif not (part := next(filter(module.has, CODE_PARTS), "")):
        return None
    reader = _READERS.get(module.packing.method)
    if reader is None or part not in reader.code_parts:
        kind = type_name(module.load(part))
        raise module.error(
            part, f"holds codes of {kind}, which the quantization_config in config.json does not explain"
        )
    return part
