"""Reads the tensors of a GGUF model, and undoes what llama.cpp's converter changed in them."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

import gguf
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from preheat_model.errors import LoadError
from preheat_model.families.base import GGUF_SOURCES, Source
from preheat_model.families.registry import all_families
from preheat_model.gguf.checkpoint import GgufCheckpoint
from preheat_model.gguf.config import ROPE_TABLES
from preheat_model.gguf.header import StoredTensor
from preheat_model.quantized import Quantized, Weight, expand, join
from preheat_model.spec import ModelSpec
from preheat_model.weights.base import Role
from preheat_model.weights.digest import digest_of_files
from preheat_model.weights.gguf_blocks import unpack
from preheat_model.weights.read_ahead import ReadAhead

_ROWS_AT_ONCE = 1024
_LAYERS_AT_ONCE = 7


class GgufWeights:
    def __init__(self, checkpoint: GgufCheckpoint, spec: ModelSpec) -> None:
        checkpoint.require_whole()
        own = all_families()[spec.family].gguf
        assert own
        self._spec = spec
        self._format = own
        self._sources = {**GGUF_SOURCES, **own.sources}
        self._files = checkpoint.weight_files()
        self._tensors = checkpoint.tensors
        self._unread = set(self._tensors).difference(ROPE_TABLES)
        self._cut_out: dict[tuple[str, int], NDArray[np.uint8]] = {}
        self._ahead = ReadAhead(self._read_matrix, spec)
        self.has_head = "output.weight" in self._tensors

    def read(self, role: Role, *shape: int) -> Tensor:
        if len(shape) == 2:
            return expand(self.read_matrix(role, *shape))
        source, tensors = self._locate(role)
        if not tensors:
            return torch.ones(shape)
        self._require_experts(role, tensors, 1)
        self._require_shape(tensors, shape, is_stacked=source.is_stacked)
        own = slice(None) if role.expert is None else role.expert
        vector = torch.cat([torch.from_numpy(tensor.floats()[own]) for tensor in tensors])
        if (order := self._row_order(role, len(vector))) is not None:
            vector = vector[order]
        return source.change(vector) if source.change else vector

    def read_matrix(self, role: Role, outputs: int, inputs: int) -> Weight:
        return self._ahead.read_matrix(role, outputs, inputs)

    def _read_matrix(self, role: Role, outputs: int, inputs: int) -> Weight:
        source, tensors = self._locate(role)
        if source.is_side_by_side and role.layer is not None:
            self._require_shape(tensors, (outputs, inputs * len(self._spec.layers)), is_stacked=False)
            return self._columns(tensors[0], role.layer, inputs)
        self._require_experts(role, tensors, 2)
        self._require_shape(tensors, (outputs, inputs), is_stacked=source.is_stacked)
        order = self._row_order(role, outputs)
        parts = []
        start = 0
        # Rows are joined and put in order while they are still packed, which moves fewer bytes.
        for (stored_type, factor), alike in groupby(tensors, lambda each: (each.type, self._factor_of(each, role))):
            run = list(alike)
            rows = _packed_rows(run, role.expert)
            if order is not None:
                rows = rows[order[start : start + len(rows)] - start]
            start += len(rows)
            part = _scaled(unpack(rows, stored_type), factor)
            _require_finite(part, run)
            parts.append(part)
        return join(parts)

    def require_all_read(self) -> None:
        layers = tuple(f"blk.{index}." for index in range(len(self._spec.layers)))
        for name in sorted(self._unread):
            if name.startswith("blk.") and not name.startswith(layers):
                continue  # It belongs to a layer that only drafts.
            if name.endswith(".input_scale") or name.split(".", 2)[-1].startswith(tuple(self._format.unused)):
                continue
            raise LoadError(f"{self._tensors[name].file} has a tensor {name}, which its metadata gives no use for.")

    def digest(self) -> bytes:
        return digest_of_files(self._files)

    def _columns(self, tensor: StoredTensor, layer: int, width: int) -> Tensor | Quantized:
        """A layer's share of a table. A pass over the table is slow, so it also cuts out the next few layers'."""
        block_size, block_bytes = gguf.GGML_QUANT_SIZES[tensor.type]
        # Each piece is mapped by itself, or the whole table would be resident at once.
        pieces = [slice(first, first + _ROWS_AT_ONCE) for first in range(0, tensor.shape[0], _ROWS_AT_ONCE)]
        if width % block_size:
            own = slice(layer * width, (layer + 1) * width)
            return torch.cat([torch.from_numpy(tensor.floats(rows)[:, own].copy()) for rows in pieces])
        if (tensor.name, layer) not in self._cut_out:
            num_bytes = width // block_size * block_bytes
            layers = range(layer, min(layer + _LAYERS_AT_ONCE, len(self._spec.layers)))
            self._cut_out = {(tensor.name, each): np.empty((tensor.shape[0], num_bytes), np.uint8) for each in layers}
            for rows in pieces:
                by_layer = tensor.rows()[rows].reshape(-1, len(self._spec.layers), num_bytes)
                for (_, each), share in self._cut_out.items():
                    share[rows] = by_layer[:, each]
        part = unpack(self._cut_out.pop((tensor.name, layer)), tensor.type)
        _require_finite(part, [tensor])
        return part

    def _locate(self, role: Role) -> tuple[Source, list[StoredTensor]]:
        sources = self._sources[role.name]
        choices = []
        for source in sources if isinstance(sources, list) else [sources]:
            prefix = "" if role.layer is None or source.is_side_by_side else f"blk.{role.layer}."
            names = [prefix + name + source.suffixes[role.is_bias] for name in source.names]
            if all(name in self._tensors for name in names):
                self._unread.difference_update(names)
                return source, [self._tensors[name] for name in names]
            choices.append(names)
        missing = next(name for name in choices[0] if name not in self._tensors)
        raise LoadError(f"{self._files[0]} has no tensor {missing}.")

    def _require_experts(self, role: Role, tensors: Sequence[StoredTensor], rank: int) -> None:
        if role.layer is None or role.expert is None:
            return
        experts = self._spec.layers[role.layer].experts
        for tensor in tensors:
            if not experts or tensor.shape[:-rank] != (experts.num_experts,):
                raise LoadError(f"{tensor.file}: {tensor.name} has another number of experts than the metadata states.")

    def _require_shape(self, tensors: Sequence[StoredTensor], shape: tuple[int, ...], *, is_stacked: bool) -> None:
        found = [tensor.shape[is_stacked:] for tensor in tensors]
        if sum(each[0] for each in found) != shape[0] or any(each[1:] != shape[1:] for each in found):
            names = " with ".join(tensor.name for tensor in tensors)
            shapes = " and ".join(map(str, found))
            raise LoadError(f"{tensors[0].file}: {names} has the shape {shapes}, but the metadata implies {shape}.")

    def _row_order(self, role: Role, outputs: int) -> NDArray[np.int64] | None:
        """The converter puts the two elements that rotate together side by side. Ours lie half a head apart."""
        if not self._format.interleaves_pairs or role.name != "qkv" or role.layer is None:
            return None
        attention = self._spec.layers[role.layer].attention
        rotated = attention.query_width + attention.kv_width // 2
        order = np.arange(outputs)
        order[:rotated] = order[:rotated].reshape(-1, attention.head_dim // 2, 2).swapaxes(1, 2).flatten()
        return order

    def _factor_of(self, tensor: StoredTensor, role: Role) -> float:
        """NVFP4's scale for a whole matrix is a tensor of its own. A family may read that name for another role."""
        name = tensor.name.removesuffix(".weight") + ".scale"
        taken = [source.names for source in self._format.sources.values() if isinstance(source, Source)]
        if name not in self._tensors or (name.split(".", 2)[-1],) in taken:
            return 1.0
        self._unread.discard(name)
        factors = self._tensors[name].floats().flatten()
        if len(factors) <= (role.expert or 0):
            raise LoadError(f"{tensor.file}: {name} has fewer numbers than there are experts.")
        return float(factors[role.expert or 0])


def _packed_rows(tensors: Sequence[StoredTensor], expert: int | None) -> NDArray[np.uint8]:
    """Those of tensors of one type, one below the other."""
    if len(tensors) == 1 and expert is None:
        return tensors[0].rows()
    rows = np.empty((sum(tensor.shape[-2] for tensor in tensors), tensors[0].row_bytes), np.uint8)
    first = 0
    for tensor in tensors:
        own = rows[first : first + tensor.shape[-2]]
        tensor.read_into(own, offset=(expert or 0) * own.nbytes)
        first += len(own)
    return rows


def _scaled(part: Tensor | Quantized, factor: float) -> Tensor | Quantized:
    if factor == 1:
        return part
    if isinstance(part, Tensor):
        return part.float() * factor
    offsets = part.offsets and part.offsets._replace(coarse=part.offsets.coarse.float() * factor)
    return replace(part, scales=part.scales._replace(coarse=part.scales.coarse.float() * factor), offsets=offsets)


def _require_finite(part: Tensor | Quantized, tensors: Sequence[StoredTensor]) -> None:
    """GGUF has no checksums, but a stretch of rubbish nearly always holds such a scale."""
    if isinstance(part, Tensor):
        return
    if not all(factors.coarse.abs().max() < torch.inf for factors in (part.scales, part.offsets) if factors):
        names = " or ".join(tensor.name for tensor in tensors)
        raise LoadError(f"{tensors[0].file} is damaged: {names} has a scale that is not a number. Download it again.")
