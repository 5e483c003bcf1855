"""Chooses kernels by the size of the batch, and replays decoding steps as CUDA graphs."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from tqdm import tqdm

from preheat_model.backends.base import Backend, HeadNorms, Matrix
from preheat_model.backends.cuda import attention, dense, int8
from preheat_model.backends.cuda.inputs import DecodeInputs, upload_batch
from preheat_model.backends.quantization import Quantization
from preheat_model.batch import Batch, Chunk, pages_for
from preheat_model.config import ModelConfig


class CudaBackend(Backend):
    name = "cuda"
    max_step_tokens = 8192
    max_logit_rows = 256
    is_asynchronous = True
    graph_sizes: tuple[int, ...] = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)

    def __init__(
        self, config: ModelConfig, device: torch.device, dtype: torch.dtype, quantization: Quantization = "none"
    ) -> None:
        super().__init__(config, device, dtype, quantization)
        self._replays: dict[int, Callable[[], None]] = {}
        self._last_graph: torch.cuda.CUDAGraph | None = None

    def allocate(self, num_pages: int, max_context: int) -> None:
        super().allocate(num_pages + 1, max_context)
        largest = max(self.graph_sizes)
        self._decode_inputs = DecodeInputs(self.config, (largest, pages_for(max_context)), num_pages, self.device)
        self._logits = torch.empty(largest, self.config.vocab_size, dtype=torch.float32, device=self.device)

    def warm_up(self, compute: Callable[[], Tensor]) -> None:
        lengths = [2, 64]  # both sizes of tile
        if self.quantization == "int8":
            lengths.append(int8.MAX_FUSED_TOKENS + 1)
        for length in lengths:
            length = min(length, len(self.rotations))
            batch = Batch.of([Chunk(0, length, range(pages_for(length)))])
            self.run(compute, batch, self.upload(np.zeros(length, np.int64)))
        # Largest first, so that the smaller graphs reuse its memory.
        for size in tqdm(sorted(self.graph_sizes, reverse=True), desc="Recording CUDA graphs", leave=False, delay=1):
            self._replays[size] = self.record(partial(self._decode, compute, size))

    def record(self, step: Callable[[], None]) -> Callable[[], None]:
        step()  # compiling and cuBLAS's set-up must happen outside the recording
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._last_graph.pool() if self._last_graph else None):
            step()
        self._last_graph = graph
        return graph.replay

    def run(self, compute: Callable[[], Tensor], batch: Batch, token_ids: Tensor) -> Tensor:
        count = len(token_ids)
        sizes = [size for size in self._replays if size >= count]
        if sizes and count == len(batch.logit_rows):  # decoding, with or without drafts
            self._decode_inputs.fill(batch, token_ids, self.upload)
            self._replays[min(sizes)]()
            return self._logits[:count]
        self._inputs = upload_batch(self.config, batch, token_ids, self.upload)
        return compute().float()

    def _decode(self, compute: Callable[[], Tensor], size: int) -> None:
        self._inputs = self._decode_inputs.first(size)
        self._logits[:size] = compute()

    def embed(self, table: Matrix) -> Tensor:
        return table.read(self._inputs.token_ids, self.config.hidden_size, self.dtype).contiguous()

    def norm_project(self, hidden: Tensor, norm: Tensor, matrix: Matrix) -> Tensor:
        if len(hidden) == 1:
            return dense.project_one_token(hidden, matrix, norm=norm, eps=self.config.norm_eps)
        return _project(dense.rms_norm(hidden, norm, self.config.norm_eps), matrix)

    def rotate_and_store(self, qkv: Tensor, norms: HeadNorms | None, layer: int) -> Tensor:
        places = (self._inputs.positions, self._inputs.slots)
        return attention.rotate_and_store(self.config, qkv, norms, self.rotations, places, self.kv[layer].flatten(2, 3))

    def attend(self, queries: Tensor, layer: int) -> Tensor:
        inputs, kv = self._inputs, self.kv[layer].flatten(2, 3)
        return attention.attend(self.config, queries, kv, inputs.tiles, inputs.positions, inputs.page_table)

    def project_add(self, inputs: Tensor, matrix: Matrix, residual: Tensor) -> Tensor:
        if len(inputs) == 1:
            return dense.project_one_token(inputs, matrix, residual=residual)
        return _project(inputs, matrix, residual)

    def norm_gate(self, hidden: Tensor, norm: Tensor, gate_up: Matrix) -> Tensor:
        if len(hidden) == 1:
            return dense.project_one_token(hidden, gate_up, norm=norm, eps=self.config.norm_eps, gated=True)
        return dense.apply_gate(self.norm_project(hidden, norm, gate_up))

    def keep_logit_rows(self, rows: Tensor) -> Tensor:
        return rows if self._inputs.logit_rows is None else rows[self._inputs.logit_rows]


def _project(inputs: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor:
    weight = matrix.weight
    if matrix.scales is not None:
        if len(inputs) <= int8.MAX_FUSED_TOKENS:
            return int8.project(inputs, matrix, residual)
        weight = int8.expand(matrix, inputs)
    if residual is None:
        return functional.linear(inputs, weight, matrix.bias)
    if matrix.bias is not None:
        residual += matrix.bias
    return residual.addmm_(inputs, weight.T)
