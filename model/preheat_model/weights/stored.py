"""Reads a checkpoint's safetensors files, under the names that its family uses."""

from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from preheat_model.checkpoint import Checkpoint
from preheat_model.errors import LoadError, first_line
from preheat_model.families.base import LLAMA_SOURCES, Source
from preheat_model.families.registry import all_families
from preheat_model.quantized import Weight
from preheat_model.spec import ModelSpec
from preheat_model.weights.base import Role
from preheat_model.weights.digest import digest_of_files

_TEXT_PREFIXES = ("model.", "model.language_model.", "language_model.model.", "language_model.", "")
_HEAD_NAMES = ("lm_head.weight", "language_model.lm_head.weight")
_DERIVED = "self_attn.rotary_emb."  # older checkpoints store their frequencies


class StoredWeights:
    def __init__(self, checkpoint: Checkpoint, spec: ModelSpec) -> None:
        self._spec = spec
        self._family = all_families()[spec.family]
        self._sources = {**LLAMA_SOURCES, **self._family.sources}
        self._files = checkpoint.weight_files()
        self._file_of: dict[str, Path] = {}
        for file in self._files:
            try:
                with safe_open(file, "pt") as tensors:
                    self._file_of |= dict.fromkeys(tensors.keys(), file)
            except (OSError, SafetensorError) as error:
                raise LoadError(f"Cannot read {file}: {first_line(error)}") from None
        self._unread = set(self._file_of)
        self._prefix = next((each for each in _TEXT_PREFIXES if f"{each}norm.weight" in self._file_of), "model.")
        self._head_name = next((name for name in _HEAD_NAMES if name in self._file_of), _HEAD_NAMES[0])
        self.has_head = self._head_name in self._file_of

    def read(self, role: Role, *shape: int) -> Tensor:
        source, names = self._locate(role)
        if not names:
            return torch.ones(shape)
        parts = [self._load(name, role.expert if source.is_stacked else None) for name in names]
        if any(part.shape[1:] != parts[0].shape[1:] for part in parts):
            raise LoadError(f"{' and '.join(names)} differ in their number of inputs.")
        tensor = torch.cat(parts) if len(parts) > 1 else parts[0]
        if source.change:
            tensor = source.change(tensor)
        if source.is_side_by_side and role.layer is not None:
            tensor = tensor.tensor_split(len(self._spec.layers), dim=1)[role.layer]
        if tensor.shape != shape:
            raise LoadError(
                f"{' with '.join(names)} has the shape {tuple(tensor.shape)}, but config.json implies {shape}."
            )
        return tensor

    def read_matrix(self, role: Role, outputs: int, inputs: int) -> Weight:
        return self.read(role, outputs, inputs)

    def require_all_read(self) -> None:
        layers = tuple(f"{self._prefix}layers.{index}." for index in range(len(self._spec.layers)))
        for name in sorted(name for name in self._unread if name.startswith(layers)):
            in_layer = name.removeprefix(f"{self._prefix}layers.").partition(".")[2]
            if not in_layer.startswith((_DERIVED, *self._family.unused)):
                raise LoadError(f"The checkpoint has a tensor {name}, which its config.json gives no use for.")

    def digest(self) -> bytes:
        return digest_of_files(self._files)

    def _locate(self, role: Role) -> tuple[Source, list[str]]:
        if role.name == "head":
            return Source(()), [self._head_name]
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
            choices.append((Source(()), [self._head_name]))
        return next((choice for choice in choices if all(name in self._file_of for name in choice[1])), choices[0])

    def _load(self, name: str, index: int | None) -> Tensor:
        if name not in self._file_of:
            raise LoadError(f"The checkpoint has no tensor {name}.")
        self._unread.discard(name)
        # Mapped anew for each tensor, so that pages already copied leave our resident memory.
        with safe_open(self._file_of[name], "pt") as tensors:
            tensor: Tensor = tensors.get_tensor(name)
        if index is None:
            return tensor
        if index >= len(tensor):
            raise LoadError(f"{name} has {len(tensor)} experts, which is fewer than config.json states.")
        return tensor[index]
