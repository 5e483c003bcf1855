"""Records the decoder's operations once, as instructions, and replays them for every batch."""
from __future__ import annotations

import platform
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from preheat_model.backends.base import Backend

HeadNorms = Matrix = lazy_zeros = None
from preheat_model.backends.cpu import attention, dense, dots, int8, packing, planning
from preheat_model.backends.cpu.arena import Arena, return_freed_memory
from preheat_model.backends.cpu.compiling import CPU_FEATURES, CPU_NAME, announce_compiling
from preheat_model.backends.cpu.crew import Crew
from preheat_model.backends.cpu.program import INSTRUCTION, MODEL, Op
from preheat_model.backends.cpu.tiles import MAX_ROWS
from preheat_model.backends.cpu.vectors import LANES
from preheat_model.backends.quantization import Quantization
from preheat_model.batch import PAGE_SIZE, Batch, Indices
from preheat_model.spec import ModelSpec

_KERNEL_FEATURES = ("avx2", "avxvnni", "avx512f", "avx512bw", "avx512vnni", "neon", "dotprod")


class CpuBackend(Backend):
    name = "cpu"

    def __init__(self, config: ModelSpec, num_threads: int, quantization: Quantization = "none") -> None:
        super().__init__(config, torch.device("cpu"), torch.bfloat16, quantization, kv_dtype=torch.float16)
        torch.set_num_threads(1)  # torch's own threads would spin on the kernels' cores, and wait for a busy one
        self._num_threads = num_threads
        self._arena = Arena()
        self._packer = packing.Packer(self._arena)
        self._buffers: dict[tuple[str, int, bool], Tensor] = {}
        self._recording: list[NDArray[Any]] = []
        self._on_logit_rows = False
        self._crew: Crew | None = None

    @staticmethod
    def obstacle(config: ModelSpec) -> str | None:
        """Why these kernels cannot run this model here, if they cannot."""
        if platform.machine() not in ("aarch64", "arm64") and not {"+avx2", "+fma", "+f16c"} <= CPU_FEATURES:
            return "the CPU kernels need AVX2 or 64-bit Arm"
        if config.head_dim % LANES or config.group_size > attention.TILE_ROWS:
            return f"the CPU kernels do not cover heads of {config.head_dim} in groups of {config.group_size}"
        return None

    def describe_device(self) -> str:
        return f"{self._num_threads} thread{'s' * (self._num_threads > 1)}"

    def describe_stack(self) -> dict[str, str]:
        features = [name for name in _KERNEL_FEATURES if f"+{name}" in CPU_FEATURES]
        return super().describe_stack() | {"Processor": " ".join([CPU_NAME, *features]), "Numba": numba.__version__}

    @property
    def rounding(self) -> float:
        """With int8 weights, a projection's inputs are rounded too."""
        return super().rounding * (4 if self.quantization == "int8" else 1)

    @property
    def step_sizes(self) -> Sequence[int]:
        """Each count of rows up to a tile's height has its own machine code."""
        return range(1, max(MAX_ROWS, dots.MAX_INT8_ROWS) + 2)

    @property
    def bytes_per_weight(self) -> float:
        return 1.5 if self.quantization == "none" else super().bytes_per_weight

    def warm_up(self, compute: Callable[[], Tensor]) -> None:
        with announce_compiling():
            super().warm_up(compute)
        return_freed_memory()

    def load_vector(self, vector: Tensor) -> Tensor:
        return packing.pad_vector(vector)

    def load_gate_up(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        return self.load_matrix(packing.interleave(weight), None if bias is None else packing.interleave(bias))

    def _load_weight(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        if self.quantization == "int8":
            return int8.arrange(weight, self._arena, self._num_threads)
        return self._packer.pack(weight)

    def blank_slots(self, page: Tensor, first: int) -> None:
        page[:, 0].view(*page.shape[:3:2], -1, PAGE_SIZE)[..., first:] = 0  # see `attention` for the layouts
        page[:, 1].view(*page.shape[:3:2], -1, PAGE_SIZE, LANES)[..., first:, :] = 0

    def run(self, compute: Callable[[], Tensor], batch: Batch, token_ids: Indices) -> Tensor:
        if self._crew is None:
            logits = compute()[:, : self.config.vocab_size]
            self._logits = [logits[:count] for count in range(self.max_logit_rows + 1)]  # slicing anew is slow
            self._crew = self._start_crew()
        self._crew.run(batch, token_ids)
        return self._logits[len(batch.logit_rows)]

    def _start_crew(self) -> Crew:
        config, threads, program = self.config, self._num_threads, np.concatenate(self._recording)
        split_tokens = planning.max_split_tokens(threads, config.num_kv_heads, config.group_size, self.max_logit_rows)
        num_partials = split_tokens * config.num_heads * -(-len(self.rotations) // attention.BLOCK)
        partials = lazy_zeros([num_partials, attention.result_size(config.head_dim)], torch.float32)
        depth = packing.padded(max(config.hidden_size, config.intermediate_size, config.num_heads * config.head_dim))
        scratch_size = max(dense.scratch_size(depth), attention.scratch_size(config.head_dim))
        scratch = lazy_zeros([threads, scratch_size], torch.float32)
        model = _record(
            MODEL,
            num_kv_heads=config.num_kv_heads,
            group_size=config.group_size,
            head_dim=config.head_dim,
            hidden_size=config.hidden_size,
            vocab_size=config.vocab_size,
            num_pages=self.kv.shape[3],
            rotations=self.rotations,
            partials=partials,
            scratch=scratch,
            scratch_size=scratch_size,
            max_context=len(self.rotations),
            max_step_tokens=self.max_step_tokens,
            max_logit_rows=self.max_logit_rows,
            max_split_tokens=split_tokens,
            num_threads=threads,
            program=program.ctypes.data,
            program_length=len(program),
            is_int8=self.quantization == "int8",
            norm_eps=config.norm_eps,
        )
        return Crew(model, pointees=(program, partials, scratch))

    # These only record. They return the buffers that the replay will fill.

    def embed(self, table: Matrix) -> Tensor:
        hidden = self._buffer("hidden", packing.padded(self.config.hidden_size))
        return self._emit_matrix(Op.EMBED, hidden, hidden, table)

    def norm_project(self, hidden: Tensor, norm: Tensor, matrix: Matrix) -> Tensor:
        target = self._buffer("projected", _count_outputs(matrix))
        return self._emit_matrix(Op.PROJECT, self._inputs(hidden, norm), target, matrix)

    def rotate_and_store(self, qkv: Tensor, norms: HeadNorms | None, layer: int) -> Tensor:
        queries = self._buffer("queries", self.config.num_heads * self.config.head_dim)
        query_norm, key_norm = norms or (None, None)
        return self._emit(Op.ROTATE, qkv, queries, weights=query_norm, extra=key_norm, kv=self.kv[layer])

    def attend(self, queries: Tensor, layer: int) -> Tensor:
        attended = self._buffer("attended", packing.padded(queries.shape[1]))
        self._emit(Op.ATTEND, queries, attended, kv=self.kv[layer])
        return self._emit(Op.MERGE, queries, attended)

    def project_add(self, inputs: Tensor, matrix: Matrix, residual: Tensor) -> Tensor:
        return self._emit_matrix(Op.PROJECT_ADD, self._inputs(inputs), residual, matrix)

    def norm_gate(self, hidden: Tensor, norm: Tensor, gate_up: Matrix) -> Tensor:
        target = self._buffer("gated", _count_outputs(gate_up) // 2)
        return self._emit_matrix(Op.PROJECT_GATED, self._inputs(hidden, norm), target, gate_up)

    def keep_logit_rows(self, rows: Tensor) -> Tensor:
        self._on_logit_rows = True
        return self._emit(Op.SELECT, rows, self._buffer(f"kept {rows.data_ptr()}", rows.shape[1]))

    def _inputs(self, rows: Tensor, norm: Tensor | None = None) -> Tensor:
        """The rows as a projection takes them."""
        if self.quantization == "int8":
            return self._emit(Op.ROUND, rows, self._buffer("rounded", int8.input_width(rows.shape[1])), weights=norm)
        return rows if norm is None else self._emit(Op.NORM, rows, self._buffer("normed", rows.shape[1]), weights=norm)

    def _buffer(self, role: str, width: int) -> Tensor:
        """Layers share their buffers, which keeps them in the processor's cache."""
        key = (role, width, self._on_logit_rows)
        if key not in self._buffers:
            num_rows = self.max_logit_rows if self._on_logit_rows else self.max_step_tokens
            self._buffers[key] = lazy_zeros([num_rows, width], torch.float32, huge_pages=True)
        return self._buffers[key]

    def _emit_matrix(self, op: Op, source: Tensor, target: Tensor, matrix: Matrix) -> Tensor:
        weight, bias, scales = matrix
        return self._emit(op, source, target, weights=weight, extra=bias, scales=scales, plane_stride=weight.stride(0))

    def _emit(self, op: Op, source: Tensor, target: Tensor, **operands: Tensor | int | None) -> Tensor:
        operands |= {"source": source, "source_width": source.shape[1]}
        operands |= {"target": target, "target_width": target.shape[1]}
        self._recording.append(_record(INSTRUCTION, op=op, on_logit_rows=self._on_logit_rows, **operands))
        return target


def _count_outputs(matrix: Matrix) -> int:
    assert matrix.scales is not None
    return len(matrix.scales) * LANES


def _record(dtype: np.dtype[Any], **fields: Tensor | float | None) -> NDArray[Any]:
    """Tensors become their addresses. Fields that are left out, or None, are zero."""
    record = np.zeros(1, dtype)
    for name, value in fields.items():
        record[name] = value.data_ptr() if isinstance(value, Tensor) else value or 0
    return record
