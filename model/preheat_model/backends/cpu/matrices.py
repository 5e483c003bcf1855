"""Loads a weight as one part for each of its formats."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from preheat_model.backends.cpu import int8, packing
from preheat_model.backends.cpu.arena import Arena
from preheat_model.backends.cpu.program import Op
from preheat_model.backends.cpu.quantized import inputs
from preheat_model.backends.cpu.quantized.layout import Format, has_kernels
from preheat_model.backends.cpu.quantized.packing import PackedMatrix
from preheat_model.backends.quantization import Quantization
from preheat_model.quantized import Quantized, Weight, expand, parts_of


class InputForm(NamedTuple):
    """How a part takes its inputs."""

    made_by: Op | None = None
    """Floats need no instruction."""
    span: int = 0

    def width(self, size: int) -> int:
        if self.made_by == Op.QUANTIZE:
            return inputs.input_width(size, self.span)
        if self.made_by == Op.ROUND:
            return int8.input_width(packing.padded(size))
        return packing.padded(size)


class Part(NamedTuple):
    """Neighbouring outputs in one format."""

    input_form: InputForm
    fields: dict[str, Any]
    """Those of its record."""
    tensors: list[Tensor]
    format: Format | None = None
    filling: Future[None] | None = None
    """A quantized part is packed in the background."""
    input_order: Tensor | None = None
    first_output: int = 0
    num_outputs: int = 0


class Parts(NamedTuple):
    """A `Matrix`'s weight. A gate and its up projection share their strips if they have one format."""

    plain: list[Part]
    gates: list[Part] = []
    ups: list[Part] = []

    @property
    def all(self) -> list[Part]:
        return [*self.plain, *self.gates, *self.ups]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for part in self.all for tensor in part.tensors)


class MatrixLoader:
    def __init__(self, num_threads: int) -> None:
        self._num_threads = num_threads
        self._arena = Arena()
        self._packer = packing.Packer(self._arena)
        self._background = ThreadPoolExecutor(1, "packing")  # It packs one matrix while the next is read.
        self._filling: Future[None] | None = None
        self.longest_input = 0
        self.samples: dict[Format, Quantized] = {}
        """A strip of the first matrix of each format."""

    @property
    def rounds_to_bytes(self) -> bool:
        """Whether any matrix takes its inputs in 8 bits."""
        return any(inputs.span_of(form) != inputs.UNROUNDED for form in self.samples)

    def load(self, weight: Weight, bias: Tensor | None, quantization: Quantization) -> list[Part]:
        parts = []
        first = 0
        for each in parts_of(weight):
            own_bias = None if bias is None else bias[first : first + len(each)]
            parts.append(self._load_part(each, own_bias, quantization, is_gated=False)._replace(first_output=first))
            first += len(each)
        return parts

    def load_gate_up(self, weight: Weight, bias: Tensor | None, quantization: Quantization) -> Parts:
        if isinstance(weight, Tensor | Quantized):
            return Parts([self._load_part(weight, bias, quantization, is_gated=True)])
        half = len(weight) // 2
        gates, ups = (
            self.load(weight[rows], None if bias is None else bias[rows], quantization)
            for rows in (slice(half), slice(half, None))
        )
        return Parts([], gates, ups)

    def _load_part(
        self, weight: Tensor | Quantized, bias: Tensor | None, quantization: Quantization, *, is_gated: bool
    ) -> Part:
        self.longest_input = max(self.longest_input, packing.padded(weight.shape[1]))
        if isinstance(weight, Quantized) and has_kernels(weight):
            part = self._load_quantized(weight, is_gated)
        else:
            floats = expand(weight)
            part = self._load_floats(packing.interleave(floats) if is_gated else floats, quantization)
        if bias is not None:
            part.fields["bias"] = packing.pad_vector(packing.interleave(bias) if is_gated else bias)
        return part._replace(num_outputs=len(weight) // (1 + is_gated))

    def _load_floats(self, weight: Tensor, quantization: Quantization) -> Part:
        is_int8 = quantization == "int8"
        planes, scales = int8.arrange(weight, self._arena, self._num_threads) if is_int8 else self._packer.pack(weight)
        fields = {"weights": planes, "scales": scales, "plane_stride": planes.stride(0), "is_int8": is_int8}
        return Part(InputForm(Op.ROUND if is_int8 else None), fields, [planes, scales])

    def _load_quantized(self, weight: Quantized, is_gated: bool) -> Part:
        half = len(weight) // 2
        sides = [weight[:half], weight[half:]] if is_gated else [weight]
        packed = PackedMatrix(sides, self._arena)
        form = packed.format
        if self._filling:
            self._filling.result()  # Each waiting matrix holds a byte for every weight.
        self._filling = self._background.submit(packed.fill, sides)
        span = inputs.span_of(form)
        if form not in self.samples:
            self.samples[form] = weight[torch.arange(min(len(weight), packing.STRIP))]
        order = None if weight.input_order is None else weight.input_order.long().clone()
        return Part(
            InputForm(Op.QUANTIZE, span), {"weights": packed.header}, packed.tensors, form, self._filling, order
        )
