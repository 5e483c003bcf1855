"""`--quantize int4`: rounds another source's matrices as they are read, in no more room than llama.cpp's Q4_K_M."""

import hashlib
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from preheat_model import host
from preheat_model.quantized import Quantized, Weight, expand, join, parts_of
from preheat_model.spec import ModelSpec
from preheat_model.weights.base import Role, Weights
from preheat_model.weights.grids import load_grid, save_grid
from preheat_model.weights.importance import estimate_importance
from preheat_model.weights.rounding import BLOCK, Grid, Scheme, find_grid, round_to_grid
from preheat_model.weights.shapes import matrix_shapes

_VERSION = 2  # Raise it with any change that moves a bit of a weight.
_HEAD_BITS = 6
_LEFT_AS_FLOATS = ("router", "layer_input_projections")
_WEIGHTS_PER_CPU_JOB = 1 << 18  # These are few enough to stay in a core's cache.
_WEIGHTS_PER_GPU_JOB = 1 << 24


class Band(NamedTuple):
    """Neighbouring rows of a matrix that are rounded alike."""

    rows: range
    scheme: Scheme


class _Allowance(NamedTuple):
    finer_layers: frozenset[int]
    """Those whose values and down projections get another bit."""
    covers_all_but_experts: bool = False
    """Whether all else in every layer does too."""


def plan(spec: ModelSpec, role: Role, outputs: int, inputs: int, *, is_head: bool) -> list[Band]:
    """The rows where errors do most harm get a bit more than the rest. Without whole blocks, all get another."""
    bits = 5 if inputs % BLOCK else 4
    allowance = _allowance(spec)
    first_finer = outputs
    if is_head:
        bits = _HEAD_BITS
    elif allowance.covers_all_but_experts and _is_shared(role):
        first_finer = 0
    elif role.layer in allowance.finer_layers:
        if role.name in ("down", "expert_down"):
            first_finer = 0
        elif role.name == "qkv":
            first_finer = outputs - spec.layers[role.layer].attention.kv_width // 2
    bands = (
        Band(range(first_finer), Scheme.of(bits, inputs)),
        Band(range(first_finer, outputs), Scheme.of(bits + 1, inputs)),
    )
    return [band for band in bands if band.rows]


@cache
def _allowance(spec: ModelSpec) -> _Allowance:
    """Q4_K_M gives two more bits in about half of the layers. One more bit in twice as many loses less."""
    num_layers = len(spec.layers)
    first = num_layers // 8
    last = 7 * num_layers // 8
    num_in_q4_k_m = first + (last - first) // 3 + num_layers - last
    # In memory, where scales take whole bytes, Q6_K is a little less than two bits larger than Q4_K.
    num_finer = 31 * num_in_q4_k_m // 16
    # Beside experts, the matrices that every token passes are small, so a bit is better spent on them.
    shapes = list(matrix_shapes(spec))
    shared = sum(shape.outputs * shape.inputs for shape in shapes if _is_shared(shape.role))
    downs = sum(shape.outputs * shape.inputs * shape.copies for shape in shapes if shape.role.name == "expert_down")
    covers_shared = shared * num_layers < downs * num_finer
    if covers_shared:
        num_finer -= math.ceil(shared * num_layers / downs)
    from_the_ends = sorted(range(num_layers), key=lambda layer: min(layer, num_layers - 1 - layer))
    return _Allowance(frozenset(from_the_ends[:num_finer]), covers_shared)


def _is_shared(role: Role) -> bool:
    return role.layer is not None and role.expert is None and role.name not in ("router", "layer_input_embeddings")


def is_rounded(code_bits: int) -> bool:
    """A matrix that is stored in fewer bits stays as it is: a second rounding would lose much and save little."""
    return code_bits >= 8


class Int4Weights:
    def __init__(self, source: Weights, spec: ModelSpec, device: torch.device, num_threads: int) -> None:
        self._source = source
        self._spec = spec
        self._device = device
        self._num_threads = num_threads
        self._folder: Path | None = None
        if device.type != "cuda":  # A GPU searches as fast as a disk reads.
            self._folder = host.cache_folder() / "int4" / self.digest().hex()

    @cached_property
    def has_head(self) -> bool:
        """A tied checkpoint may store its embedding a second time."""
        if not (self._source.has_head and self._spec.tied_embeddings):
            return self._source.has_head
        shape = (self._spec.vocab_size, self._spec.hidden_size)
        head, embedding = (self._source.read_matrix(Role(name), *shape) for name in ("head", "embedding"))
        return not (isinstance(head, Tensor) and isinstance(embedding, Tensor) and torch.equal(head, embedding))

    def read(self, role: Role, *shape: int) -> Tensor:
        return self._source.read(role, *shape)

    def read_matrix(self, role: Role, outputs: int, inputs: int) -> Weight:
        stored = self._source.read_matrix(role, outputs, inputs)
        if role.name in _LEFT_AS_FLOATS:
            return stored
        is_tied = self._spec.tied_embeddings and not self.has_head
        is_head = role.name == "head" or (role.name == "embedding" and is_tied)
        results: list[Weight] = []
        for band in plan(self._spec, role, outputs, inputs, is_head=is_head):
            for part in parts_of(stored[band.rows.start : band.rows.stop]):
                if isinstance(part, Quantized) and not is_rounded(part.coding.bits):
                    results.append(part)
                else:
                    results.append(self._round(part, band.scheme, role, index=len(results)))
        return join(results)

    def require_all_read(self) -> None:
        self._source.require_all_read()

    def digest(self) -> bytes:
        return hashlib.sha256(f"int4 {_VERSION} ".encode() + self._source.digest()).digest()

    def _round(self, weight: Weight, scheme: Scheme, role: Role, index: int) -> Quantized:
        name = f"{role.name}-{role.layer}-{role.expert}-{index}-{scheme.coding.bits}"
        file = self._folder / name if self._folder else None
        if file and (known := load_grid(file)):
            return self._in_jobs(weight, lambda floats, rows: round_to_grid(floats, scheme, known.of_rows(rows)))
        importance = estimate_importance(self._source, self._spec, role, weight.shape[1], self._device)
        rounded = self._in_jobs(
            weight, lambda floats, _: round_to_grid(floats, scheme, find_grid(floats, scheme, importance))
        )
        if file:
            save_grid(file, Grid(rounded.scales, rounded.offsets))
        return rounded

    def _in_jobs(self, weight: Weight, work: Callable[[Tensor, slice], Quantized]) -> Quantized:
        def run(rows: slice) -> Quantized:
            return work(expand(weight[rows]).to(self._device), rows)

        is_cpu = self._device.type == "cpu"
        step = 1 + (_WEIGHTS_PER_CPU_JOB if is_cpu else _WEIGHTS_PER_GPU_JOB) // weight.shape[1]
        jobs = [slice(start, start + step) for start in range(0, len(weight), step)]
        with ThreadPoolExecutor(self._num_threads) as threads:
            rounded = join(list(threads.map(run, jobs) if is_cpu else map(run, jobs)))
        assert isinstance(rounded, Quantized)
        return rounded


def mean_bits(spec: ModelSpec) -> float:
    bits = 0.0
    for role, outputs, inputs, copies, _ in matrix_shapes(spec):
        is_head = role.name == "head" or (role.name == "embedding" and spec.tied_embeddings)
        if role.name in _LEFT_AS_FLOATS:
            bits += outputs * inputs * torch.finfo(torch.bfloat16).bits
        else:
            bands = plan(spec, role, outputs, inputs, is_head=is_head)
            bits += copies * inputs * sum(len(band.rows) * band.scheme.bits_per_weight for band in bands)
    return bits / spec.num_parameters
