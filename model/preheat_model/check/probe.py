"""One made-up sequence, and the logits that plain torch computes for it in float32."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from preheat_model.backends.base import Backend
from preheat_model.backends.operands import Matrix
from preheat_model.backends.quantization import Quantization, round_floats
from preheat_model.backends.reference import TorchBackend
from preheat_model.batch import PAGE_SIZE, Batch, Chunk, pages_for
from preheat_model.decoder import Decoder
from preheat_model.layers import Layer
from preheat_model.quantized import Weight, expand, parts_of
from preheat_model.weights.base import Weights

_NUM_SPREAD_POSITIONS = 56
_EDGE_POSITIONS = (0, 1, 2, PAGE_SIZE - 1, PAGE_SIZE)
_COMMON_TOKENS = range(1000, 4000)  # a model has barely learnt the rarest, and there rounding can change everything
_LEAST_LIMIT = 0.03
_ROUNDING_MARGIN = 4
_ROUTING_MARGIN = 1.5
_LARGEST_ERROR = 1e30


class _StreamingBackend(TorchBackend):
    """Leaves the weights as the checkpoint has them, so that the model is never in memory twice."""

    rounds_like: Backend | None = None
    """A back end whose rounding of a product's inputs it imitates."""

    def _load_weight(self, weight: Weight, quantization: Quantization) -> Weight:
        if quantization == "int8":
            return round_floats(weight, self.device)
        return weight

    def _read_rows(self, matrix: Matrix, rows: Tensor | slice) -> Tensor:
        """Codes are expanded on the device, which is far quicker at it than a GPU's host."""
        block = matrix.weight[rows.cpu() if isinstance(rows, Tensor) else rows]
        parts = [expand(part.to(self.device)) for part in parts_of(block)]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def project(self, inputs: Tensor, matrix: Matrix) -> Tensor:
        """In float32 even between 16-bit operations, as a GPU's products are. A CPU is far slower in 16 bits."""
        if matrix.bias is not None:
            matrix = matrix._replace(bias=matrix.bias.float())
        inputs = inputs.float()
        if self.rounds_like and (span := self.rounds_like.input_span(matrix.weight)):
            inputs = _round_to_bytes(inputs, span)
        return super().project(inputs, matrix).to(self.dtype)


def _round_to_bytes(inputs: Tensor, span: int) -> Tensor:
    spans = functional.pad(inputs, (0, -inputs.shape[1] % span)).unflatten(1, (-1, span))
    steps = spans.abs().amax(2, keepdim=True).clamp_(min=torch.finfo().tiny) / torch.iinfo(torch.int8).max
    rounded: Tensor = spans.div(steps).round_().mul_(steps)
    return rounded.flatten(1)[:, : inputs.shape[1]]


class _StreamingDecoder(Decoder):
    """Reads each layer as the pass reaches it, and so is good for one pass."""

    def _load_layers(self) -> Iterable[Layer]:
        return map(self._loader.layer, range(len(self.spec.layers)))


class Deviation(NamedTuple):
    """Both are in standard deviations of a row of logits."""

    error: float
    limit: float

    @property
    def share_of_limit(self) -> float:
        return self.error / self.limit


class Probe:
    def __init__(self, backend: Backend, weights: Weights, length: int) -> None:
        """Make it before the KV pool takes the device's memory."""
        self._backend = backend
        self._weights = weights
        vocab_size = backend.spec.vocab_size
        common = _COMMON_TOKENS if vocab_size >= _COMMON_TOKENS.stop else range(vocab_size)
        self.token_ids = np.random.default_rng(0).integers(common.start, common.stop, size=length)
        spread = np.linspace(0, length - 1, _NUM_SPREAD_POSITIONS).astype(int).tolist()
        self.positions: list[int] = sorted({*spread, *(edge for edge in _EDGE_POSITIONS if edge < length)})
        """Those whose logits are known."""
        # On a GPU they would pin a large block of memory.
        self._expected = self._logits_of(self._plain(torch.float32)).cpu()
        self._limits = np.full(len(self.positions), _LEAST_LIMIT)
        self._allows_for_rounding = False
        if backend.rounding >= 1:
            self._allow_for_rounding()

    def deviation(self, logits: Tensor, positions: Sequence[int]) -> Deviation:
        """That of the logit that is furthest off, for its position's limit."""
        rows = [self.positions.index(position) for position in positions]
        errors = self._errors(logits, rows)
        if (errors > self._limits[rows]).any() and not self._allows_for_rounding:
            self._allow_for_rounding()  # a finer back end seldom needs this second pass
        worst = (errors / self._limits[rows]).argmax()
        return Deviation(float(errors[worst]), float(self._limits[rows[worst]]))

    def _allow_for_rounding(self) -> None:
        """What rounding does to the logits depends on the model, and differs tenfold from position to position."""
        kv_dtype = torch.int8 if self._backend.has_int8_kv else None
        plain = self._plain(torch.bfloat16, kv_dtype)
        plain.rounds_like = self._backend
        errors = self._errors(self._logits_of(plain), range(len(self.positions)))
        usual = np.maximum(errors, np.median(errors))
        self._limits = np.maximum(_ROUNDING_MARGIN * self._backend.rounding * usual, _LEAST_LIMIT)
        if self._backend.spec.has_experts:  # however fine the rounding, it may tip a router's choice at any position
            self._limits = np.maximum(self._limits, _ROUTING_MARGIN * errors.max())
        self._allows_for_rounding = True

    def _errors(self, logits: Tensor, rows: Sequence[int]) -> NDArray[np.float64]:
        """A NaN is as far off as can be, unless plain torch has one too."""
        errors = []
        for found, row in zip(logits, rows, strict=True):
            expected = self._expected[row].to(found.device)
            error = (found - expected).abs().max() / expected.std().clamp(min=1e-3)
            errors.append(error.nan_to_num(_LARGEST_ERROR, _LARGEST_ERROR).where(expected.isfinite().all(), 0))
        return np.array(torch.stack(errors).tolist())

    def _plain(self, dtype: torch.dtype, kv_dtype: torch.dtype | None = None) -> _StreamingBackend:
        backend = self._backend
        return _StreamingBackend(backend.spec, backend.device, dtype, backend.quantization, kv_dtype=kv_dtype)

    def _logits_of(self, plain: _StreamingBackend) -> Tensor:
        length = len(self.token_ids)
        plain.allocate(pages_for(length), length)
        whole = Batch.of([Chunk(0, length, range(pages_for(length)))])
        batch = replace(whole, logit_rows=np.array(self.positions))
        return _StreamingDecoder(plain.spec, self._weights, plain).forward(batch, self.token_ids)
