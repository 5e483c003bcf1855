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
from preheat_model.backends.cuda import dense, expanding, fused, gpu, pointwise, rotation
from preheat_model.backends.cuda.experts import mix
from preheat_model.backends.cuda.fused import Projection
from preheat_model.backends.cuda.graphs import Recorder
from preheat_model.backends.cuda.inputs import PIECE_FIELDS, Layout, PlanShape, Shape
from preheat_model.backends.cuda.paged import PagedAttention, kind_of
from preheat_model.backends.cuda.planning import NO_PLAN, Plan, max_parts, plan_attention
from preheat_model.backends.cuda.prefill import DenseAttention, Run
from preheat_model.backends.cuda.stacking import stack
from preheat_model.backends.operands import Attention, Experts, Matrix, Norm, Stored
from preheat_model.backends.quantization import Quantization
from preheat_model.batch import PAGE_SIZE, Batch, Chunk, Indices, pages_for
from preheat_model.spec import Activation, ModelSpec

_MAX_PROBED_WINDOW = 4096  # a longer probe would hold up the first start


class CudaBackend(Backend):
    name = "cuda"
    numerics_version = 2
    max_step_tokens = 8192
    max_logit_rows = 256
    is_asynchronous = True
    probe_length = 2560  # long enough for cuDNN, and for a step that no graph holds
    graph_sizes: tuple[int, ...] = (1, 4, 8, 16, 32, 48, 64, 96, 128, 160, 192, 224, 256, 320, 384, 448, 512)

    def __init__(
        self,
        spec: ModelSpec,
        device: torch.device,
        dtype: torch.dtype,
        quantization: Quantization = "none",
        *,
        kv_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(spec, device, dtype, quantization, kv_dtype=kv_dtype)
        self.recorder = Recorder()
        self.drawn = torch.zeros(self.max_logit_rows, dtype=torch.int64, device=device)
        self.logits = torch.zeros(self.max_logit_rows, spec.vocab_size, dtype=torch.float32, device=device)
        # These three lists have an entry for each kind of attention, and so has a step's list of plans.
        kinds = list(dict.fromkeys(map(kind_of, spec.attentions)))
        self._paged = [PagedAttention(kind, device, dtype) for kind in kinds]
        self._dense = [DenseAttention(kind) for kind in kinds]
        self._runs: list[list[Run]] = [[] for _ in kinds]
        self._kind_index = {attention: kinds.index(kind_of(attention)) for attention in spec.attentions}
        self._graphs: list[tuple[Layout, Callable[[], None]]] = []
        for kind in kinds:
            if kind.window and kind.window <= _MAX_PROBED_WINDOW:
                self.probe_length = max(self.probe_length, kind.window * 5 // 4)

    @staticmethod
    def obstacle(spec: ModelSpec) -> str | None:
        """Why it cannot run this model, if it cannot."""
        return next(filter(None, map(PagedAttention.obstacle, spec.attentions)), None)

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
        # No plan has more pieces than tokens and parts.
        num_entries = sum(self.max_step_tokens + max_parts(paged.tile_sizes) for paged in self._paged)
        size = (5 + PIECE_FIELDS) * num_entries + self.max_logit_rows * pages_for(max_context)
        self._packed = torch.zeros(size, dtype=torch.int32, device=self.device)

    def load_experts(self, read: Callable[[int], Stored], count: int, *, is_gated: bool) -> Sequence[Matrix]:
        """One matrix, whose `num_outputs` are those of each expert."""
        return [stack(lambda expert: self.load_matrix(*read(expert)), count)]

    # The start

    def run_costliest(self, compute: Callable[[], Tensor]) -> Tensor:
        """Later positions take no more memory here, and would take a small GPU many seconds."""
        self._run_full_step(compute, min(self.max_context, self.max_step_tokens))
        self._record(compute, self._graph_shapes()[-1])
        for paged, cudnn in zip(self._paged, self._dense, strict=True):
            cudnn.measure(paged, self.pool.tensors[0], self.max_context)
        return self._run_full_step(compute, min(self.max_context, 2 * self.max_step_tokens))  # now with cuDNN

    def warm_up(self, compute: Callable[[], Tensor]) -> None:
        shapes = tqdm(self._graph_shapes()[::-1], desc="Compiling and recording CUDA graphs", leave=False, delay=1)
        self._graphs = [self._record(compute, shape) for shape in shapes][::-1]  # the largest's memory serves all

    def _graph_shapes(self) -> list[Shape]:
        """Most sizes come with and without large tiles, which only prompts and shared prefixes need."""
        shapes = [Shape(1, 1, (PlanShape(),) * len(self._paged))]
        for size in self.graph_sizes[1:]:
            num_rows = min(size, self.max_logit_rows)
            plans = tuple(paged.room_for(size, num_rows) for paged in self._paged)
            if size == num_rows:
                shapes.append(Shape(size, num_rows, tuple(plan._replace(num_large_pieces=0) for plan in plans)))
            if any(plan.num_large_pieces for plan in plans):
                shapes.append(Shape(size, num_rows, plans))
        return shapes

    def _record(self, compute: Callable[[], Tensor], shape: Shape) -> tuple[Layout, Callable[[], None]]:
        layout = Layout(shape)
        self._send(layout, Batch.of([Chunk(0, 1, [0])]), np.zeros(1, np.int64), [NO_PLAN] * len(self._paged))
        return layout, self.recorder.record(partial(self._compute, compute, layout, [[] for _ in self._dense]))

    # A step

    def run(self, compute: Callable[[], Tensor], batch: Batch, token_ids: Indices) -> Tensor:
        count = len(token_ids)
        runs = [cudnn.choose_runs(batch) if count > self.graph_sizes[-1] else [] for cudnn in self._dense]
        plans = self._plan(batch, runs)
        shape = Shape.of(batch, plans)
        first = bisect_left(self._graphs, count, key=lambda graph: graph[0].shape.num_tokens)
        layout, replay = next((graph for graph in self._graphs[first:] if graph[0].shape.holds(shape)), (None, None))
        layout = layout or Layout(shape)
        self._send(layout, batch, token_ids, plans)
        (replay or partial(self._compute, compute, layout, runs))()
        return self.logits[: shape.num_logit_rows]

    def _plan(self, batch: Batch, runs: list[list[Run]]) -> list[Plan]:
        if len(batch.positions) == 1:
            return [NO_PLAN] * len(self._paged)
        return [
            plan_attention(batch, paged.tile_sizes, [run.tokens for run in taken], paged.spec.window)
            for paged, taken in zip(self._paged, runs, strict=True)
        ]

    def _send(self, layout: Layout, batch: Batch, token_ids: Indices, plans: list[Plan]) -> None:
        packed = layout.pack(batch, token_ids, plans, self._spare_slot)
        self.upload(packed, self._packed[: len(packed)])

    def _compute(self, compute: Callable[[], Tensor], layout: Layout, runs: list[list[Run]]) -> None:
        self._inputs = layout.view(self._packed)
        self._runs = runs
        self.logits[: layout.shape.num_logit_rows] = compute()

    # The operations

    def embed(self, table: Matrix) -> Tensor:
        token_ids = self._inputs.token_ids
        hidden = token_ids.new_empty(len(token_ids), table.num_inputs, dtype=self.dtype)
        return expanding.embed(table, token_ids, self.drawn, hidden)

    def norm(self, rows: Tensor, norm: Norm) -> Tensor:
        return pointwise.norm(rows, norm)

    def project(self, inputs: Tensor, matrix: Matrix) -> Tensor:
        return _project(inputs, Projection(matrix))

    def norm_project(self, hidden: Tensor, norm: Norm, matrix: Matrix) -> Tensor:
        return _project(hidden, Projection(matrix, norm))

    def project_add(self, inputs: Tensor, matrix: Matrix, residual: Tensor) -> Tensor:
        return _project(inputs, Projection(matrix, residual=residual))

    def norm_gate(self, hidden: Tensor, norm: Norm, gate_up: Matrix, activation: Activation) -> Tensor:
        return _project(hidden, Projection(gate_up, norm, activation))

    def gate(self, gates: Tensor, ups: Tensor, activation: Activation) -> Tensor:
        return pointwise.gate(gates, ups, activation)

    def attend(self, qkv: Tensor, attention: Attention) -> Tensor:
        inputs = self._inputs
        kind = self._kind_index[attention.spec]
        kv = self.pool.layers[attention.kv_layer].flatten(2, 3)
        rotations = self.rotations_of(attention.spec)
        if len(qkv) == 1:
            return self._paged[kind].rotate_and_attend_one(qkv, attention, rotations, kv, inputs)
        queries = rotation.rotate_and_store(qkv, attention, rotations, inputs, kv)
        out = self._paged[kind].attend(queries, kv, inputs, inputs.plans[kind], attention.sinks)
        for run in self._runs[kind]:
            self._dense[kind].attend(queries, kv, inputs.lists, run, attention.sinks, out)
        return out

    def mix_experts(self, inputs: Tensor, scores: Tensor, experts: Experts) -> Tensor:
        return mix(inputs, scores, experts, self._inputs.num_tokens)

    def add(self, rows: Tensor, others: Tensor, factor: float) -> Tensor:
        return pointwise.scale_add(others, factor, rows)

    def scale(self, rows: Tensor, factor: float) -> Tensor:
        return pointwise.scale_add(rows, factor)

    def cap(self, logits: Tensor, limit: float) -> Tensor:
        return pointwise.cap(logits, limit)

    def keep_logit_rows(self, rows: Tensor) -> Tensor:
        return rows if len(rows) == 1 else rows.index_select(0, self._inputs.logit_rows)


def _project(inputs: Tensor, projection: Projection) -> Tensor:
    return (fused.project if fused.can_project(inputs, projection.matrix) else dense.project)(inputs, projection)
