"""Records the decoder's operations once, as instructions, and replays them for every batch."""

import platform
from collections.abc import Callable, Sequence

import numba
import torch
from torch import Tensor

from preheat_model.backends.cpu import attention, dense, dots, packing, planning
from preheat_model.backends.cpu.arena import return_freed_memory
from preheat_model.backends.cpu.compiling import CPU_FEATURES, CPU_NAME, announce_compiling
from preheat_model.backends.cpu.matrices import MatrixLoader, Parts
from preheat_model.backends.cpu.operations import RecordingBackend
from preheat_model.backends.cpu.product_check import product_error
from preheat_model.backends.cpu.program import MODEL
from preheat_model.backends.cpu.quantized.inputs import span_of
from preheat_model.backends.cpu.quantized.layout import Format, has_kernels
from preheat_model.backends.cpu.quantized.matmul import TILE_ROWS
from preheat_model.backends.cpu.recorder import Buffer, Recorder, make_record
from preheat_model.backends.cpu.thread_pool import ThreadPool
from preheat_model.backends.cpu.tiles import MAX_ROWS
from preheat_model.backends.cpu.vectors import LANES
from preheat_model.backends.memory import lazy_zeros
from preheat_model.backends.operands import Matrix
from preheat_model.backends.pool import KvPool
from preheat_model.backends.quantization import Quantization
from preheat_model.batch import PAGE_SIZE, Batch, Indices
from preheat_model.quantized import Quantized, Weight, parts_of
from preheat_model.spec import ModelSpec

_KERNEL_FEATURES = ("avx2", "avxvnni", "avx512f", "avx512bw", "avx512vnni", "neon", "dotprod")


class _PanelPool(KvPool):
    def _blank(self, page: Tensor, first: int) -> None:
        page[:, 0].view(*page.shape[:3:2], -1, PAGE_SIZE)[..., first:] = 0  # See `kv` for the layouts.
        page[:, 1].view(*page.shape[:3:2], -1, PAGE_SIZE, LANES)[..., first:, :] = 0


class CpuBackend(RecordingBackend):
    name = "cpu"
    pool_type = _PanelPool

    def __init__(
        self,
        spec: ModelSpec,
        num_threads: int,
        quantization: Quantization = "none",
        *,
        kv_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(spec, torch.device("cpu"), torch.bfloat16, quantization, kv_dtype=kv_dtype or torch.float16)
        torch.set_num_threads(1)  # Torch's own threads would spin on the kernels' cores, and wait for a busy one.
        self._num_threads = num_threads
        self._matrices = MatrixLoader(num_threads)
        self._threads: ThreadPool | None = None
        self.recorder = Recorder(self.max_step_tokens, self.max_logit_rows)

    @staticmethod
    def obstacle(spec: ModelSpec) -> str | None:
        """Why these kernels cannot run this model here, if they cannot."""
        if platform.machine() not in ("aarch64", "arm64") and not {"+avx2", "+fma", "+f16c"} <= CPU_FEATURES:
            return "the CPU kernels need AVX2 or 64-bit Arm"
        for heads in spec.attentions:
            if heads.head_dim % LANES or heads.group_size > attention.TILE_ROWS:
                return f"the CPU kernels do not cover heads of {heads.head_dim} in groups of {heads.group_size}"
        return None

    def describe_device(self) -> str:
        return f"{self._num_threads} thread{'s' * (self._num_threads > 1)}"

    def describe_stack(self) -> dict[str, str]:
        features = [name for name in _KERNEL_FEATURES if f"+{name}" in CPU_FEATURES]
        return super().describe_stack() | {"Processor": " ".join([CPU_NAME, *features]), "Numba": numba.__version__}

    @property
    def rounding(self) -> float:
        """Quantized weights take their inputs in 8 bits. Those of int8 take 16, which is far finer than int8 KV."""
        if self._matrices.rounds_to_bytes:
            return 1
        if self.has_int8_kv:
            return super().rounding
        return super().rounding * (4 if self.quantization == "int8" else 1)

    def input_span(self, weight: Weight) -> int | None:
        quantized = (part for part in parts_of(weight) if isinstance(part, Quantized) and has_kernels(part))
        return max((span_of(Format.of(part)) for part in quantized), default=0) or None

    @property
    def step_sizes(self) -> Sequence[int]:
        """Each count of rows up to a tile's height has its own machine code."""
        return range(1, max(MAX_ROWS, dots.MAX_INT8_ROWS, 2 * TILE_ROWS - 1) + 2)

    def product_errors(self) -> list[float]:
        return [product_error(CpuBackend(self.spec, 1), sample) for sample in self._matrices.samples.values()]

    @property
    def bytes_per_weight(self) -> float:
        if self.quantization == "none":
            return 1.5
        return super().bytes_per_weight

    def warm_up(self, compute: Callable[[], Buffer]) -> None:
        with announce_compiling():
            super().warm_up(compute)
        return_freed_memory()

    def load_vector(self, vector: Tensor) -> Tensor:
        return packing.pad_vector(vector)

    def load_matrix(self, weight: Weight, bias: Tensor | None = None, *, may_quantize: bool = True) -> Matrix:
        parts = self._matrices.load(weight, bias, self.quantization if may_quantize else "none")
        return Matrix(Parts(parts), None, *weight.shape)

    def load_gate_up(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        return Matrix(self._matrices.load_gate_up(weight, bias, self.quantization), None, *weight.shape)

    def run(self, compute: Callable[[], Buffer], batch: Batch, token_ids: Indices) -> Tensor:
        if self._threads is None:
            result = compute()
            self._threads = self._start_threads()
            logits = self.recorder.memory[result][:, : self.spec.vocab_size]
            # Slicing at every step would be slow.
            self._logits = [logits[:count] for count in range(self.max_logit_rows + 1)]
        self._threads.run(batch, token_ids)
        return self._logits[len(batch.logit_rows)]

    def _start_threads(self) -> ThreadPool:
        program = self.recorder.assemble()
        attentions = self.spec.attentions
        num_kv_heads = min(each.num_kv_heads for each in attentions)
        group_size = max(each.group_size for each in attentions)
        split_tokens = planning.max_split_tokens(self._num_threads, num_kv_heads, group_size, self.max_logit_rows)
        result_size = max(each.num_heads * attention.result_size(each.head_dim) for each in attentions)
        partials = lazy_zeros([split_tokens * -(-self.max_context // attention.BLOCK), result_size], torch.float32)
        scratch_size = max(
            dense.scratch_size(self._matrices.longest_input),
            *(attention.scratch_size(each.head_dim) for each in attentions),
            *(packing.padded(layer.experts.num_experts) for layer in self.spec.layers if layer.experts),
        )
        scratch = lazy_zeros([self._num_threads, scratch_size], torch.float32)
        model = make_record(
            MODEL,
            num_kv_heads=num_kv_heads,
            group_size=group_size,
            vocab_size=self.spec.vocab_size,
            num_pages=self.pool.num_pages,
            partials=partials,
            scratch=scratch,
            scratch_size=scratch_size,
            max_context=self.max_context,
            max_step_tokens=self.max_step_tokens,
            max_logit_rows=self.max_logit_rows,
            max_split_tokens=split_tokens,
            num_threads=self._num_threads,
            program=program,
            program_length=len(program),
        )
        return ThreadPool(model, pointees=(program, partials, scratch))
