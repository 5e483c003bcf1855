"""What a back end provides."""

import contextlib
import math
import mmap
import platform
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from preheat_model import host
from preheat_model.backends.devices import driver_version
from preheat_model.backends.quantization import INT8_BYTES_PER_WEIGHT, Quantization, dequantize, quantize
from preheat_model.batch import PAGE_SIZE, Batch, Chunk, Indices, pages_for
from preheat_model.config import ModelConfig
from preheat_model.rope import rotation_table

_SPARE_BYTES, _SPARE_SHARE = 512 << 20, 0.03  # for gaps between allocations, and the driver's graphs and kernels


class Upload(Protocol):
    def __call__(self, array: NDArray[Any], into: Tensor | None = None, /) -> Tensor: ...


class Matrix(NamedTuple):
    """A projection's weights, in the layout of the back end that loaded them."""

    weight: Tensor
    bias: Tensor | None
    scales: Tensor | None = None
    """What to multiply the stored weights by. Plain floats have none."""

    def read(self, outputs: Tensor | slice, depth: int, dtype: torch.dtype) -> Tensor:
        """Those outputs' weights as floats. It does not know the layouts of the CPU back end."""
        if self.scales is None:
            return self.weight[outputs]
        return dequantize(self.weight[outputs], self.scales[outputs], depth, dtype)


class HeadNorms(NamedTuple):
    query: Tensor
    key: Tensor


class Backend(ABC):
    """Holds the KV pool and computes. The operations act on the batch that `run` was last given.

    An operation may overwrite the tensor that the same operation returned a layer earlier.
    """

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

    kv: Tensor  # [layers, 2 (keys, values), kv heads, pages, PAGE_SIZE, head_dim]
    rotations: Tensor  # [positions, head_dim]

    def __init__(
        self,
        config: ModelConfig,
        device: torch.device,
        dtype: torch.dtype,
        quantization: Quantization = "none",
        *,
        kv_dtype: torch.dtype | None = None,
    ) -> None:
        self.config, self.device, self.quantization = config, device, quantization
        self.dtype, self.kv_dtype = dtype, kv_dtype or dtype
        self.word = torch.int64 if device.type == "mps" else torch.complex128
        """The device's widest type, in which pages are copied."""
        self.obstacles: list[str] = []
        """What stood in the way of a faster device or back end, each with its cure if it has one."""
        self._working_bytes = 0

    @property
    def uses_dependent_launch(self) -> bool:
        return False

    @property
    def path(self) -> str:
        """The name of this way to compute."""
        return f"{self.name}+dependent-launch" if self.uses_dependent_launch else self.name

    @property
    def rounding(self) -> float:
        """How coarsely it rounds between operations, where bfloat16 is 1."""
        return torch.finfo(self.kv_dtype).eps / torch.finfo(torch.bfloat16).eps

    @property
    def step_sizes(self) -> Sequence[int]:
        """Counts of tokens that between them reach every kernel or graph for small steps."""
        return (1, 5)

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
        return torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else str(self.device)

    # Memory

    @property
    def bytes_per_weight(self) -> float:
        return INT8_BYTES_PER_WEIGHT if self.quantization == "int8" else self.dtype.itemsize

    @cached_property
    def has_own_memory(self) -> bool:
        """A Jetson or a DGX Spark shares main memory with the host's programs, as a CPU does."""
        return self.device.type == "cuda" and not torch.cuda.get_device_properties(self.device).is_integrated

    def free_bytes(self) -> int:
        """On a GPU, less what a step was measured to need."""
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
        free = torch.cuda.mem_get_info(self.device)[0] if self.has_own_memory else host.free_memory()
        return max(free - self._working_bytes, 0)

    def set_aside_memory_for(self, largest_step: Callable[[], None], max_context: int) -> None:
        """On a GPU, run the step on a pool of one page, and keep its peak out of `free_bytes`."""
        if self.device.type != "cuda":
            return
        self.allocate(1, max_context)
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(self.device)
        before = torch.cuda.memory_reserved(self.device)
        largest_step()
        peak = torch.cuda.max_memory_reserved(self.device) - before
        self._working_bytes = peak + max(_SPARE_BYTES, int(_SPARE_SHARE * self.free_bytes()))

    def allocate(self, num_pages: int, max_context: int) -> None:
        """Make the KV pool. Call it after the weights are loaded and before the first `run`."""
        config = self.config
        shape = (config.num_layers, 2, config.num_kv_heads, num_pages, PAGE_SIZE, config.head_dim)
        if self.device.type == "cpu":
            self.kv = lazy_zeros(shape, self.kv_dtype)
        else:
            if self.device.type == "cuda":
                torch.cuda.empty_cache()  # the pool was sized by what is free without torch's spare blocks
            self.kv = torch.zeros(shape, dtype=self.kv_dtype, device=self.device)
        # Torch would cut the copy of a page's strided view into a kernel for each 2 GiB of the pool.
        self._rows = self.kv.view(-1, PAGE_SIZE * config.head_dim).view(self.word)
        self._first_rows = torch.arange(0, len(self._rows), num_pages, device=self.device)
        self.rotations = rotation_table(config.rope, config.head_dim, max_context).to(self.device)

    def read_page(self, page: int) -> Tensor:
        """A copy, on the device, in words."""
        return self._rows.index_select(0, self._first_rows + page)

    def write_page(self, page: int, words: Tensor) -> None:
        self._rows.index_copy_(0, self._first_rows + page, words.view(len(self._first_rows), -1))

    def copy_pages(self, copies: Sequence[tuple[int, int]]) -> None:
        for source, target in copies:
            self.write_page(target, self.read_page(source))

    def blank_slots(self, page: Tensor, first: int) -> None:
        """Zero the slots from `first` on, in a copy of one page: [layers, 2, kv heads, PAGE_SIZE, head_dim]."""
        page[..., first:, :] = 0

    def upload(self, array: NDArray[Any], into: Tensor | None = None, /) -> Tensor:
        """Put `array` on the device without waiting for the work that is queued there."""
        tensor, is_cuda = torch.from_numpy(array), self.device.type == "cuda"
        if is_cuda:
            tensor = tensor.pin_memory()
        return tensor.to(self.device, non_blocking=is_cuda) if into is None else into.copy_(tensor, is_cuda)

    # Weights

    def load_vector(self, vector: Tensor) -> Tensor:
        return vector.to(self.device, self.dtype, copy=True)

    def load_matrix(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        """`weight` is [outputs, inputs]."""
        weight, scales = self._load_weight(weight)
        return Matrix(weight, None if bias is None else self.load_vector(bias), scales)

    def load_gate_up(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        """The gate's rows come first, then those of the up projection."""
        return self.load_matrix(weight, bias)

    def _load_weight(self, weight: Tensor) -> tuple[Tensor, Tensor | None]:
        return quantize(weight.to(self.device)) if self.quantization == "int8" else (self.load_vector(weight), None)

    # A step

    def warm_up(self, compute: Callable[[], Tensor]) -> None:
        """Do the compiling now, so that no request waits for it. This leaves rubbish in the first pages."""
        self.run(compute, Batch.of([Chunk(0, 1, [0])]), np.zeros(1, np.int64))

    def run_costliest(self, compute: Callable[[], Tensor]) -> Tensor:
        """Run what takes the most memory, all in the first page, and return its logits."""
        return self._run_full_step(compute, len(self.rotations))

    def _run_full_step(self, compute: Callable[[], Tensor], max_context: int) -> Tensor:
        length, pages = min(self.max_step_tokens, max_context), [0] * pages_for(max_context)
        chunks = [Chunk(max_context - length, max_context, pages, min(length, self.max_logit_rows))]
        if rest := self.max_step_tokens - length:  # a short context still lets many prompts fill a step
            lengths = [min(length, rest - done) for done in range(0, rest, length)][: self.max_logit_rows - 1]
            chunks += (Chunk(0, each, pages, 0) for each in lengths)
        batch = Batch.of(chunks)
        return self.run(compute, batch, np.zeros_like(batch.positions))

    @abstractmethod
    def run(self, compute: Callable[[], Tensor], batch: Batch, token_ids: Indices) -> Tensor:
        """The result of `compute` on this batch, in float32. It may be recorded once and replayed."""

    @abstractmethod
    def embed(self, table: Matrix) -> Tensor: ...

    @abstractmethod
    def norm_project(self, hidden: Tensor, norm: Tensor, matrix: Matrix) -> Tensor:
        """matrix(rms_norm(hidden))"""

    @abstractmethod
    def rotate_and_store(self, qkv: Tensor, norms: HeadNorms | None, layer: int) -> Tensor:
        """Norm and rotate the queries and keys, write keys and values to their slots, and return the queries.

        Only `attend` reads the result, so a back end may leave this work to it.
        """

    @abstractmethod
    def attend(self, queries: Tensor, layer: int) -> Tensor:
        """Causal attention over each chunk's pages. Slots past a chunk's end may hold anything, NaN included."""

    @abstractmethod
    def project_add(self, inputs: Tensor, matrix: Matrix, residual: Tensor) -> Tensor:
        """residual + matrix(inputs), possibly in place."""

    @abstractmethod
    def norm_gate(self, hidden: Tensor, norm: Tensor, gate_up: Matrix) -> Tensor:
        """silu(gate(x)) * up(x), where x is rms_norm(hidden)."""

    @abstractmethod
    def keep_logit_rows(self, rows: Tensor) -> Tensor: ...


def lazy_zeros(shape: Sequence[int], dtype: torch.dtype, *, huge_pages: bool = False) -> Tensor:
    """A page-aligned tensor that takes main memory only as it is written."""
    memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # a kernel built without them
            memory.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype).view(*shape)
