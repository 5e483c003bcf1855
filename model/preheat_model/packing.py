"""What a safetensors checkpoint's config says about its quantized matrices.

Lists of ignored modules are not needed, since the tensors themselves show which modules are quantized.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from preheat_model.errors import LoadError, first_line

Fields = Mapping[str, Any]

_MODELOPT_FORMATS = {
    "FP8": (8, "FP8"),
    "FP8_PER_CHANNEL_PER_TOKEN": (8, "FP8"),
    "FP8_PB_WO": (8, "FP8"),
    "NVFP4": (4, "NVFP4"),
    "W4A16_NVFP4": (4, "NVFP4"),
}
_COMPRESSED_FORMATS = (
    "dense", "int-quantized", "float-quantized", "naive-quantized", "pack-quantized", "mixed-precision",
    "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized",
)  # fmt: skip
_FLOAT_NAMES = {(4, 16): "NVFP4", (4, 32): "MXFP4"}


class Packing(NamedTuple):
    method: str
    """The name of its reader."""
    names: Mapping[int, str]
    """What people call its formats, by the bits of a code."""
    group_sizes: tuple[int, ...] = ()
    """How many inputs may share a scale, besides all of a row."""
    block_heights: tuple[int, ...] = ()
    """How many outputs may share one, besides one and all."""
    may_be_symmetric: bool = False
    """Whether any matrix may have the middle code as its zero."""
    stores_zeros_less_one: bool = False

    def meaning(self) -> str:
        """All that decides which weights the files stand for. It is part of the keys of stored KV."""
        return (
            f"{self.method} {sorted(self.names)} {self.group_sizes} {self.block_heights} {self.stores_zeros_less_one}"
        )


NO_PACKING = Packing("none", {})


class _UnsupportedError(Exception):
    pass


def read_packing(config: Fields, modelopt_config: Fields) -> Packing:
    """From config.json and hf_quant_config.json."""
    places = [place for place in (config, config.get("text_config")) if isinstance(place, Mapping)]
    stated = [place.get(key) for place in places for key in ("quantization_config", "compression_config")]
    fields = next(filter(None, stated), None)
    file = "config.json"
    try:
        if modelopt_config:
            file = "hf_quant_config.json"
            return _modelopt(modelopt_config.get("quantization", modelopt_config))
        if fields is None:
            return NO_PACKING
        method = "modelopt" if "quant_algo" in fields else str(fields.get("quant_method")).lower()
        if method not in _METHODS:
            raise LoadError(
                f"The quantization method {fields.get('quant_method')} is not supported. "
                "Preheat reads FP8, AWQ, GPTQ, compressed-tensors, MXFP4, ModelOpt's NVFP4, and GGUF."
            )
        return _METHODS[method](fields)
    except _UnsupportedError as error:
        raise LoadError(f"The quantization in {file} is not supported: it has {error}.") from None
    except KeyError as error:
        raise LoadError(f"The quantization in {file} lacks {error}.") from None
    except (TypeError, ValueError, AttributeError, OverflowError) as error:
        raise LoadError(f"The quantization in {file} has a value of the wrong kind: {first_line(error)}.") from None


def _require(field: str, value: Any, *allowed: Any) -> None:
    if (value.lower() if isinstance(value, str) else value) not in allowed:
        raise _UnsupportedError(f"{field} {value}")


def _sizes(*stated: Any) -> tuple[int, ...]:
    """Null and -1 stand for a whole row."""
    return tuple(sorted({int(size) for size in stated if size is not None and int(size) > 0}))


def _fp8(fields: Fields) -> Packing:
    _require("fmt", fields.get("fmt"), None, "e4m3")
    height, width = fields.get("weight_block_size") or (None, None)
    return Packing("fp8", {8: "FP8"}, _sizes(width), _sizes(height))


def _awq(fields: Fields) -> Packing:
    _require("bits", fields.get("bits", 4), 4)
    for field in ("version", "format", "checkpoint_format"):
        _require(field, fields.get(field), None, "gemm")
    if fields.get("backend") == "llm-awq":
        raise _UnsupportedError("backend llm-awq")
    return Packing("awq", {4: "AWQ"}, _sizes(fields.get("group_size", 128)))


def _gptq(fields: Fields) -> Packing:
    version = fields.get("checkpoint_format") or fields.get("format") or "gptq"
    _require("checkpoint_format", version, "gptq", "gptq_v2")
    _require("is_marlin_format", bool(fields.get("is_marlin_format")), False)
    _require("pack_dtype", fields.get("pack_dtype"), None, "int32")
    _require("rotation", fields.get("rotation") or (fields.get("meta") or {}).get("rotation"), None)
    schemes = [fields, *({**fields, **(own or {})} for own in (fields.get("dynamic") or {}).values())]
    for scheme in schemes:
        _require("bits", scheme["bits"], 2, 3, 4, 8)
    return Packing(
        "gptq",
        {int(scheme["bits"]): f"GPTQ {scheme['bits']}-bit" for scheme in schemes},
        _sizes(*(scheme.get("group_size", 128) for scheme in schemes)),
        may_be_symmetric=any(scheme.get("sym", True) for scheme in schemes),
        stores_zeros_less_one=version.lower() == "gptq",
    )


def _compressed_tensors(fields: Fields) -> Packing:
    if (fields.get("transform_config") or {}).get("config_groups"):
        raise _UnsupportedError("a transform_config, which rotates the activations")
    _require("the sparsity format", (fields.get("sparsity_config") or {}).get("format"), None, "dense")
    groups = list((fields.get("config_groups") or {}).values())
    for each in (fields, *groups):
        _require("format", each.get("format"), None, *_COMPRESSED_FORMATS)
    schemes = [group["weights"] for group in groups if group.get("weights")]
    blocks = [_block_of(scheme) for scheme in schemes]
    return Packing(
        "compressed-tensors",
        {int(scheme["num_bits"]): _name_of(scheme) for scheme in schemes},
        _sizes(*(scheme.get("group_size") for scheme in schemes), *(width for _, width in blocks)),
        _sizes(*(height for height, _ in blocks)),
        may_be_symmetric=any(scheme.get("symmetric", True) for scheme in schemes),
    )


def _block_of(scheme: Fields) -> Any:
    block = scheme.get("block_structure") or (None, None)
    return block.split("x") if isinstance(block, str) else block


def _name_of(scheme: Fields) -> str:
    bits = scheme["num_bits"]
    _require("weights of the type", scheme.get("type", "int"), "int", "float")
    if scheme.get("type", "int").lower() == "int":
        _require("num_bits", bits, *range(2, 9))
        return f"compressed-tensors {bits}-bit"
    _require("floats with num_bits", bits, 4, 8)
    if bits == 8:
        return "FP8"
    _require("4-bit floats with group_size", scheme.get("group_size"), 16, 32)
    return _FLOAT_NAMES[bits, scheme["group_size"]]


def _modelopt(fields: Fields) -> Packing:
    layers = [fields]
    if fields["quant_algo"] == "MIXED_PRECISION":
        layers = list(fields["quantized_layers"].values())
    algorithms = sorted({layer["quant_algo"] for layer in layers} - {None})  # With none, only the KV has scales.
    for algorithm in algorithms:
        _require("quant_algo", algorithm, *map(str.lower, _MODELOPT_FORMATS))
    return Packing("modelopt", dict(_MODELOPT_FORMATS[each.upper()] for each in algorithms), (16, 128), (128,))


_METHODS: dict[str, Callable[[Fields], Packing]] = {
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "awq": _awq,
    "gptq": _gptq,
    "compressed-tensors": _compressed_tensors,
    "mxfp4": lambda _: Packing("mxfp4", {4: "MXFP4"}),
    "modelopt": _modelopt,
}
