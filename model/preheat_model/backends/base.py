"""What a back end provides: the operations that the decoder calls, and the loading of their operands."""

import platform
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from preheat_model.backends.devices import driver_version
from preheat_model.backends.memory import DeviceMemory
from preheat_model.backends.operands import Attention, Experts, Matrix, Norm, Rows, Stored
from preheat_model.backends.packed import Packed, in_one_format
from preheat_model.backends.pool import KvPool
from preheat_model.backends.quantization import INT8_BYTES_PER_WEIGHT, Quantization, round_floats
from preheat_model.batch import Batch, Chunk, Indices, pages_for
from preheat_model.quantized import Joined, Quantized, Weight
from preheat_model.rope import Rotations, make_rotations
from preheat_model.spec import Activation, AttentionSpec, ModelSpec, RopeSpec


class Upload(Protocol):
    def __call__(self, array: NDArray[Any], into: Tensor | None = None, /) -> Tensor: ...


class Backend(ABC):
    """The operations act on the batch that `run` was last given."""

    name: str
    numerics_version = 1
    """Raise it with any change that moves a bit of KV."""

    max_step_tokens = 512
    max_logit_rows = 64
    probe_length = 300
    """The tokens of a sequence that is long enough to reach all of the back end's ways to attend."""
    is_asynchronous = False
    """Whether `run` returns before the device has finished. Then it reads the token id `~row` as `drawn[row]`."""
    drawn: Tensor
    """The last step's tokens. Whoever draws them sets this to their own tensor, before any warm-up."""

    pool_type = KvPool
    pool: KvPool
    max_context: int

    def __init__(
        self,
        spec: ModelSpec,
        device: torch.device,
        dtype: torch.dtype,
        quantization: Quantization = "none",
        *,
        kv_dtype: torch.dtype | None = None,
    ) -> None:
        self.spec = spec
        self.device = device
        self.dtype = dtype
        self.kv_dtype = kv_dtype or dtype
        self.quantization = quantization
        self.memory = DeviceMemory(device)
        self._rotations: dict[tuple[RopeSpec | None, int], Rotations] = {}
        self.obstacles: list[str] = []
        """What stood in the way of a faster device or back end, each with its cure if it has one."""

    @property
    def uses_dependent_launch(self) -> bool:
        return False

    @property
    def path(self) -> str:
        """The name of this way to compute."""
        if self.uses_dependent_launch:
            return f"{self.name}+dependent-launch"
        return self.name

    @property
    def has_int8_kv(self) -> bool:
        return self.kv_dtype == torch.int8

    @property
    def rounding(self) -> float:
        """How coarsely it rounds between operations, where bfloat16 is 1. With int8 KV, plain torch with it is 1."""
        if self.has_int8_kv:
            return 1
        return torch.finfo(self.kv_dtype).eps / torch.finfo(torch.bfloat16).eps

    def input_span(self, weight: Weight) -> int | None:
        """How many inputs share a scale, if it rounds them to bytes for a product with this weight."""
        return None

    @property
    def step_sizes(self) -> Sequence[int]:
        """Counts of tokens that between them reach every kernel or graph for small steps."""
        return (1, 5)

    def product_errors(self) -> list[float]:
        """For each quantized format whose inputs it rounds, how far its kernels are off when that changes nothing."""
        return []

    def describe_stack(self) -> dict[str, str]:
        """The hardware and the libraries that the results depend on."""
        stack = {"Processor": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"}
        if self.device.type == "cuda":
            major, minor = torch.cuda.get_device_capability(self.device)
            stack = {
                "GPU": f"{self.describe_device()} (sm_{major}{minor})",
                "Driver": driver_version(),
                "CUDA": str(torch.version.cuda),
            }
        return stack | {"torch": str(torch.__version__)}

    def describe_device(self) -> str:
        if self.device.type == "cuda":
            return torch.cuda.get_device_name(self.device)
        return str(self.device)

    # Memory

    @property
    def bytes_per_weight(self) -> float:
        if self.quantization == "int8":
            return INT8_BYTES_PER_WEIGHT
        return self.dtype.itemsize

    def reserve_memory_for(self, largest_step: Callable[[], None], max_context: int) -> None:
        """On a GPU, run the step on a pool of one page, and keep its peak out of the free memory."""
        if self.device.type == "cuda":
            self.allocate(1, max_context)
            self.memory.reserve_peak_of(largest_step)

    def allocate(self, num_pages: int, max_context: int) -> None:
        """Make the KV pool. Call it after the weights are loaded and before the first `run`."""
        self.max_context = max_context
        self._rotations.clear()
        for rope, head_dim in {(attention.rope, attention.head_dim) for attention in self.spec.attentions}:
            self._rotations[rope, head_dim] = make_rotations(rope, head_dim, max_context, self.device)
        self.pool = self.pool_type(self.spec, num_pages, self.kv_dtype, self.device)

    def rotations_of(self, attention: AttentionSpec) -> Rotations:
        return self._rotations[attention.rope, attention.head_dim]

    def upload(self, array: NDArray[Any], into: Tensor | None = None, /) -> Tensor:
        """Put `array` on the device without waiting for the work that is queued there."""
        tensor = torch.from_numpy(array)
        is_cuda = self.device.type == "cuda"
        if is_cuda:
            tensor = tensor.pin_memory()
        if into is None:
            return tensor.to(self.device, non_blocking=is_cuda)
        return into.copy_(tensor, is_cuda)

    # Weights

    def load_vector(self, vector: Tensor) -> Tensor:
        return vector.to(self.device, self.dtype, copy=True, memory_format=torch.contiguous_format)

    def load_matrix(self, weight: Weight, bias: Tensor | None = None, *, may_quantize: bool = True) -> Matrix:
        """`weight` is [outputs, inputs]."""
        loaded = self._load_weight(weight, self.quantization if may_quantize else "none")
        return Matrix(loaded, None if bias is None else self.load_vector(bias), *weight.shape)

    def load_gate_up(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        """The gate's rows come first, then those of the up projection."""
        return self.load_matrix(weight, bias)

    def load_experts(self, read: Callable[[int], Stored], count: int, *, is_gated: bool) -> Sequence[Matrix]:
        load = self.load_gate_up if is_gated else self.load_matrix
        return [load(*read(expert)) for expert in range(count)]

    def _load_weight(self, weight: Weight, quantization: Quantization) -> object:
        if quantization == "int8":
            weight = round_floats(weight, self.device)
        if isinstance(weight, Joined):
            weight = in_one_format(weight)
        if isinstance(weight, Quantized):
            return Packed.of(weight, self.device)
        return self.load_vector(weight)

    # A step

    def warm_up(self, compute: Callable[[], Rows]) -> None:
        """Do the compiling now, so that no request waits for it. This leaves rubbish in the first pages."""
        self.run(compute, Batch.of([Chunk(0, 1, [0])]), np.zeros(1, np.int64))

    def run_costliest(self, compute: Callable[[], Rows]) -> Tensor:
        """Run what takes the most memory, all in the first page, and return its logits."""
        return self._run_full_step(compute, self.max_context)

    def _run_full_step(self, compute: Callable[[], Rows], max_context: int) -> Tensor:
        length = min(self.max_step_tokens, max_context)
        pages = [0] * pages_for(max_context)
        chunks = [Chunk(max_context - length, max_context, pages, min(length, self.max_logit_rows))]
        if rest := self.max_step_tokens - length:  # a short context still lets many prompts fill a step
            lengths = [min(length, rest - done) for done in range(0, rest, length)][: self.max_logit_rows - 1]
            chunks += (Chunk(0, each, pages, 0) for each in lengths)
        batch = Batch.of(chunks)
        return self.run(compute, batch, np.zeros_like(batch.positions))

    @abstractmethod
    def run(self, compute: Callable[[], Rows], batch: Batch, token_ids: Indices) -> Tensor:
        """The result of `compute` on this batch, in float32. It may be recorded once and replayed."""

    # The operations

    @abstractmethod
    def embed(self, table: Matrix) -> Rows: ...

    @abstractmethod
    def norm(self, rows: Rows, norm: Norm) -> Rows: ...

    @abstractmethod
    def project(self, inputs: Rows, matrix: Matrix) -> Rows: ...

    @abstractmethod
    def norm_project(self, hidden: Rows, norm: Norm, matrix: Matrix) -> Rows:
        """matrix(norm(hidden))"""

    @abstractmethod
    def project_add(self, inputs: Rows, matrix: Matrix, residual: Rows) -> Rows:
        """residual + matrix(inputs). It may overwrite `residual`."""

    @abstractmethod
    def norm_gate(self, hidden: Rows, norm: Norm, gate_up: Matrix, activation: Activation) -> Rows:
        """The activation of the two halves of gate_up(norm(hidden))."""

    @abstractmethod
    def gate(self, gates: Rows, ups: Rows, activation: Activation) -> Rows: ...

    @abstractmethod
    def attend(self, qkv: Rows, attention: Attention) -> Rows:
        """Norm and rotate the heads, store the keys and values, and attend causally over each chunk's pages.

        It may overwrite `qkv`, which has only queries in a layer that shares another's KV. Slots past a chunk's end
        may hold anything, NaN included.
        """

    @abstractmethod
    def mix_experts(self, inputs: Rows, scores: Rows, experts: Experts) -> Rows:
        """For each token, the weighted sum of its best-scoring experts, the best first. Of equals, the first wins."""

    @abstractmethod
    def add(self, rows: Rows, others: Rows, factor: float) -> Rows:
        """rows + factor * others"""

    @abstractmethod
    def scale(self, rows: Rows, factor: float) -> Rows: ...

    @abstractmethod
    def cap(self, logits: Rows, limit: float) -> Rows:
        """limit * tanh(logits / limit)"""

    @abstractmethod
    def keep_logit_rows(self, rows: Rows) -> Rows: ...
