"""Reads a checkpoint's safetensors files, under the names that its family uses."""

import hashlib

import torch
from torch import Tensor

from preheat_model.checkpoint import Checkpoint
from preheat_model.errors import LoadError
from preheat_model.families.base import LLAMA_SOURCES, Source
from preheat_model.families.registry import all_families
from preheat_model.packing import NO_PACKING
from preheat_model.quantized import Weight, expand, join
from preheat_model.spec import ModelSpec
from preheat_model.weights.base import Role, Share
from preheat_model.weights.digest import digest_of_files
from preheat_model.weights.files import TensorFiles
from preheat_model.weights.unpacking.base import Module, part_name
from preheat_model.weights.unpacking.choose import CODE_PARTS, has_no_use, read_module, share_of

_TEXT_PREFIXES = ("model.", "model.language_model.", "language_model.model.", "language_model.", "")
_HEAD_NAMES = ("lm_head.weight", "language_model.lm_head.weight")
_DERIVED = "self_attn.rotary_emb."  # older checkpoints store their frequencies
_ROWS_AT_ONCE = 1024


class StoredWeights:
    def __init__(self, checkpoint: Checkpoint, spec: ModelSpec) -> None:
        self._spec = spec
        self._family = all_families()[spec.family]
        self._sources = {**LLAMA_SOURCES, **self._family.sources}
        self._packing = checkpoint.packing()
        self._files = TensorFiles(checkpoint.weight_files())
        self._prefix = next((each for each in _TEXT_PREFIXES if f"{each}norm.weight" in self._files), "model.")
        self._head_name = next(filter(self._has, _HEAD_NAMES), _HEAD_NAMES[0])
        self.has_head = self._has(self._head_name)

    def read(self, role: Role, *shape: int) -> Tensor:
        return expand(self._read(role, shape))

    def read_matrix(self, role: Role, outputs: int, inputs: int) -> Weight:
        return self._read(role, (outputs, inputs))

    def shares(self, role: Role, outputs: int, inputs: int) -> list[Share]:
        """How the matrix is stored, found without reading it."""
        _, modules = self._locate(role, inputs)
        heights = [outputs // len(modules)] * len(modules)
        if role.name == "qkv" and role.layer is not None and len(modules) == 3:
            attention = self._spec.layers[role.layer].attention
            heights = [attention.query_width, attention.kv_width // 2, attention.kv_width // 2]
        return list(map(share_of, modules, heights))

    def require_all_read(self) -> None:
        layers = tuple(f"{self._prefix}layers.{index}." for index in range(len(self._spec.layers)))
        for name in sorted(name for name in self._files.unread if name.startswith(layers)):
            in_layer = name.removeprefix(f"{self._prefix}layers.").partition(".")[2]
            if in_layer.startswith((_DERIVED, *self._family.unused)) or has_no_use(name, self._files, self._packing):
                continue
            raise LoadError(f"The checkpoint has a tensor {name}, which its config.json gives no use for.")
        self._files.close()

    def digest(self) -> bytes:
        digest = digest_of_files(self._files.paths)
        if self._packing is NO_PACKING:
            return digest
        return hashlib.sha256(digest + self._packing.meaning().encode()).digest()

    def _read(self, role: Role, shape: tuple[int, ...]) -> Weight:
        source, modules = self._locate(role, shape[-1])
        if not modules:
            return torch.ones(shape)
        names = [module.name for module in modules]
        parts = [read_module(module) for module in modules]
        if any(part.shape[1:] != parts[0].shape[1:] for part in parts):
            raise LoadError(f"{' and '.join(names)} differ in their number of inputs.")
        weight = join(parts)
        if source.is_interleaved:
            weight = weight[torch.arange(len(weight)).remainder(2).argsort(stable=True)]
        if source.change:
            weight = source.change(expand(weight))
        if source.is_side_by_side and role.layer is not None:
            weight = _columns(weight, role.layer, len(self._spec.layers))
        if weight.shape != shape:
            raise LoadError(
                f"{' with '.join(names)} has the shape {tuple(weight.shape)}, but config.json implies {shape}."
            )
        return weight

    def _locate(self, role: Role, inputs: int) -> tuple[Source, list[Module]]:
        choices = self._choices(role)
        source, names = next((choice for choice in choices if all(map(self._has, choice[1]))), choices[0])
        if source.is_side_by_side and role.layer is not None:
            inputs *= len(self._spec.layers)
        expert = role.expert if source.is_stacked else None
        return source, [
            Module(self._files, self._packing, name, inputs, expert, source.is_transposed) for name in names
        ]

    def _choices(self, role: Role) -> list[tuple[Source, list[str]]]:
        head = (Source(()), [self._head_name])
        if role.name == "head":
            return [head]
        sources = self._sources[role.name]
        if role.layer is None or (isinstance(sources, Source) and sources.is_side_by_side):
            prefix = self._prefix
        else:
            prefix = f"{self._prefix}layers.{role.layer}."
        choices = [
            (
                source,
                [prefix + name.format(expert=role.expert) + source.suffixes[role.is_bias] for name in source.names],
            )
            for source in (sources if isinstance(sources, list) else [sources])
        ]
        if role.name == "embedding" and self._spec.tied_embeddings:
            choices.append(head)
        return choices

    def _has(self, name: str) -> bool:
        return any(part_name(name, part) in self._files for part in CODE_PARTS)


def _columns(table: Weight, index: int, count: int) -> Tensor:
    """One of `count` equal shares of the columns. A quantized table is never expanded whole."""
    if isinstance(table, Tensor):
        return table.tensor_split(count, dim=1)[index]
    pieces = (expand(table[start : start + _ROWS_AT_ONCE]) for start in range(0, len(table), _ROWS_AT_ONCE))
    return torch.cat([piece.tensor_split(count, dim=1)[index].clone() for piece in pieces])
