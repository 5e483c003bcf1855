"""Chooses kernels by the size of the step, and replays every step that fits into one of its CUDA graphs."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
import triton
from torch import Tensor
from tqdm import tqdm

from preheat_model.backends.base import Backend
from preheat_model.backends.cuda import dense, fused, gpu, rotation, weights
from preheat_model.backends.cuda.attention import PagedAttention
from preheat_model.backends.cuda.fused import Projection
from preheat_model.backends.cuda.graphs import Recorder
from preheat_model.backends.cuda.inputs import PIECE_FIELDS, Layout, Shape
from preheat_model.backends.cuda.planning import NO_PLAN, Plan, max_parts, plan_attention
from preheat_model.backends.cuda.prefill import DenseAttention, Run
from preheat_model.backends.operands import Attention, Experts, Matrix, Norm
from preheat_model.backends.quantization import Quantization
from preheat_model.batch import PAGE_SIZE, Batch, Chunk, Indices, pages_for
from preheat_model.spec import SILU, Activation, AttentionSpec, LayerSpec, MlpSpec, ModelSpec


class CudaBackend(Backend):
    name = "cuda"
    numerics_version = 2
    max_step_tokens = 8192
    max_logit_rows = 256
    is_asynchronous = True
    probe_length = 2560  # long enough for cuDNN, and for a step that no graph holds
    graph_sizes: tuple[int, ...] = (1, 4, 8, 16, 32, 48, 64, 96, 128, 160, 192, 224, 256, 320, 384, 448, 512)

    def __init__(
        self, spec: ModelSpec, device: torch.device, dtype: torch.dtype, quantization: Quantization = "none"
    ) -> None:
        super().__init__(spec, device, dtype, quantization)
        self.recorder = Recorder()
        self.drawn = torch.zeros(self.max_logit_rows, dtype=torch.int64, device=device)
        self.logits = torch.zeros(self.max_logit_rows, spec.vocab_size, dtype=torch.float32, device=device)
        (attention,) = spec.attentions
        self._paged = PagedAttention(attention, device, dtype)
        self._dense = DenseAttention(attention)
        self._graphs: list[tuple[Layout, Callable[[], None]]] = []
        self._runs: list[Run] = []

    @staticmethod
    def obstacle(spec: ModelSpec) -> str | None:
        """Why it cannot run this model, if it cannot."""
        return None if _is_like_llama(spec) else f"the CUDA kernels do not run this {spec.family} model yet"

    @property
    def uses_dependent_launch(self) -> bool:
        return gpu.uses_dependent_launch()

    @property
    def step_sizes(self) -> Sequence[int]:
        return self.graph_sizes

    def describe_stack(self) -> dict[str, str]:
        return super().describe_stack() | {"Triton": triton.__version__}

    def allocate(self, num_pages: int, max_context: int) -> None:
        super().allocate(num_pages + 1, max_context)
        self._spare_slot = num_pages * PAGE_SIZE
        self._graphs = []
        # No step has more pieces than tokens and parts.
        num_entries = max_parts(self._paged.tile_sizes)
        size = (5 + PIECE_FIELDS) * (self.max_step_tokens + num_entries) + self.max_logit_rows * pages_for(max_context)
        self._packed = torch.zeros(size, dtype=torch.int32, device=self.device)

    # The start

    def run_costliest(self, compute: Callable[[], Tensor]) -> Tensor:
        """Later positions take no more memory here, and would take a small GPU many seconds."""
        max_context = self.max_context
        self._run_full_step(compute, min(max_context, self.max_step_tokens))
        self._record(compute, self._graph_shapes()[-1])
        self._dense.measure(self._paged, self.pool.tensors[0], max_context)
        return self._run_full_step(compute, min(max_context, 2 * self.max_step_tokens))  # now with cuDNN

    def warm_up(self, compute: Callable[[], Tensor]) -> None:
        shapes = tqdm(self._graph_shapes()[::-1], desc="Compiling and recording CUDA graphs", leave=False, delay=1)
        self._graphs = [self._record(compute, shape) for shape in shapes][::-1]  # the largest's memory serves all

    def _graph_shapes(self) -> list[Shape]:
        """Most sizes come with and without large tiles, which only prompts and shared prefixes need."""
        (small, large), shapes = self._paged.tile_sizes, [Shape(1, 1, 0, 0, 0)]
        for size in self.graph_sizes[1:]:
            num_rows, num_large = min(size, self.max_logit_rows), min(size // (small.num_tokens + 1), large.wave)
            shape = Shape(size, num_rows, size, num_rows + small.count_wanted(num_rows), 0)
            shapes += [shape] * (size == num_rows)
            shapes += [shape._replace(num_large_pieces=num_large + large.count_wanted(num_large))] * (num_large > 0)
        return shapes

    def _record(self, compute: Callable[[], Tensor], shape: Shape) -> tuple[Layout, Callable[[], None]]:
        layout = Layout(shape)
        self._send(layout, Batch.of([Chunk(0, 1, [0])]), np.zeros(1, np.int64), NO_PLAN)
        return layout, self.recorder.record(partial(self._compute, compute, layout, []))

    # A step

    def run(self, compute: Callable[[], Tensor], batch: Batch, token_ids: Indices) -> Tensor:
        count = len(token_ids)
        runs = self._dense.choose_runs(batch) if count > self.graph_sizes[-1] else []
        plan = plan_attention(batch, self._paged.tile_sizes, [run.tokens for run in runs]) if count > 1 else NO_PLAN
        shape = Shape.of(batch, plan)
        first = bisect_left(self._graphs, count, key=lambda graph: graph[0].shape.num_tokens)
        layout, replay = next((graph for graph in self._graphs[first:] if graph[0].shape.holds(shape)), (None, None))
        layout = layout or Layout(shape)
        self._send(layout, batch, token_ids, plan)
        (replay or partial(self._compute, compute, layout, runs))()
        return self.logits[: shape.num_logit_rows]

    def _send(self, layout: Layout, batch: Batch, token_ids: Indices, plan: Plan) -> None:
        packed = layout.pack(batch, token_ids, plan, self._spare_slot)
        self.upload(packed, self._packed[: len(packed)])

    def _compute(self, compute: Callable[[], Tensor], layout: Layout, runs: list[Run]) -> None:
        self._inputs, self._runs = layout.view(self._packed), runs
        self.logits[: layout.shape.num_logit_rows] = compute()

    def embed(self, table: Matrix) -> Tensor:
        token_ids = self._inputs.token_ids
        hidden = token_ids.new_empty(len(token_ids), table.num_inputs, dtype=self.dtype)
        return weights.embed(table, token_ids, self.drawn, hidden)

    def norm_project(self, hidden: Tensor, norm: Norm, matrix: Matrix) -> Tensor:
        return _project(hidden, Projection(matrix, norm.weight, norm.eps))

    def attend(self, qkv: Tensor, attention: Attention) -> Tensor:
        inputs = self._inputs
        kv = self.pool.layers[attention.kv_layer].flatten(2, 3)
        rotations = self.rotations_of(attention.spec).keys
        if len(qkv) == 1:
            return self._paged.rotate_and_attend_one(qkv, attention, rotations, kv, inputs)
        queries = rotation.rotate_and_store(qkv, attention, rotations, inputs, kv)
        out = self._paged.attend(queries, kv, inputs)
        for run in self._runs:
            self._dense.attend(queries, kv, inputs.lists, run, out)
        return out

    def project_add(self, inputs: Tensor, matrix: Matrix, residual: Tensor) -> Tensor:
        return _project(inputs, Projection(matrix, residual=residual))

    def norm_gate(self, hidden: Tensor, norm: Norm, gate_up: Matrix, activation: Activation) -> Tensor:
        return _project(hidden, Projection(gate_up, norm.weight, norm.eps, is_gated=True))

    def keep_logit_rows(self, rows: Tensor) -> Tensor:
        return rows if len(rows) == 1 else rows.index_select(0, self._inputs.logit_rows)

    # `obstacle` turns away the models that need the rest.

    def norm(self, rows: Tensor, norm: Norm) -> Tensor:
        raise NotImplementedError

    def project(self, inputs: Tensor, matrix: Matrix) -> Tensor:
        raise NotImplementedError

    def gate(self, gates: Tensor, ups: Tensor, activation: Activation) -> Tensor:
        raise NotImplementedError

    def mix_experts(self, inputs: Tensor, scores: Tensor, experts: Experts) -> Tensor:
        raise NotImplementedError

    def add(self, rows: Tensor, others: Tensor, factor: float) -> Tensor:
        raise NotImplementedError

    def scale(self, rows: Tensor, factor: float) -> Tensor:
        raise NotImplementedError

    def cap(self, logits: Tensor, limit: float) -> Tensor:
        raise NotImplementedError


def _is_like_llama(spec: ModelSpec) -> bool:
    attention = spec.layers[0].attention
    mlp = spec.layers[0].mlp
    if mlp is None or attention.rope is None or attention.rope.llama_4_scaling_beta:
        return False
    names = ("num_heads", "num_kv_heads", "head_dim", "rope", "qk_norm", "qkv_bias", "output_bias")
    layer = LayerSpec(
        attention=AttentionSpec(**{name: getattr(attention, name) for name in names}),
        mlp=MlpSpec(width=mlp.width, activation=SILU, bias=mlp.bias),
    )
    names_of_model = ("family", "vocab_size", "hidden_size", "max_context", "norm_eps", "tied_embeddings")
    return spec == ModelSpec(
        layers=(layer,) * len(spec.layers), **{name: getattr(spec, name) for name in names_of_model}
    )


def _project(inputs: Tensor, projection: Projection) -> Tensor:
    return (fused.project if fused.can_project(inputs, projection.matrix) else dense.project)(inputs, projection)
