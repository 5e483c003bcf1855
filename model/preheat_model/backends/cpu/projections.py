"""Records projections: an instruction for each part of a matrix, after those that prepare its inputs."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from preheat_model.backends.cpu.matrices import InputForm, Part, Parts
from preheat_model.backends.cpu.packing import STRIP, padded
from preheat_model.backends.cpu.program import INSTRUCTION, Op
from preheat_model.backends.cpu.quantized.kernels import compile_kernel
from preheat_model.backends.cpu.quantized.matmul import emit_multiply, emit_read
from preheat_model.backends.cpu.recorder import Buffer, Layout, Operand, Recorder, make_record
from preheat_model.backends.cpu.vectors import LANES
from preheat_model.backends.operands import Matrix, Norm
from preheat_model.spec import Activation


def record_embedding(recorder: Recorder, table: Matrix) -> Buffer:
    size = table.num_inputs
    target = Buffer(Layout(Op.EMBED, size, padded(size), 1, False))
    for part in table.weight.plain:
        kernel = compile_kernel(emit_read, part.format).address if part.format else None
        recorder.emit(Op.EMBED, target, size=size, kernel=kernel, **_fields_of(part))
    return target


def fields_of_activation(activation: Activation) -> dict[str, Any]:
    return activation._asdict() | {"limit": activation.limit if activation.limit < math.inf else 0}


def _fields_of(part: Part) -> dict[str, Any]:
    if part.filling:
        part.filling.result()
    placement = {"first_output": part.first_output, "num_outputs": part.num_outputs, "input_order": part.input_order}
    return part.fields | placement


class Projection:
    """Some rows, to be multiplied by one matrix, or each by its experts'."""

    def __init__(
        self,
        recorder: Recorder,
        rows: Buffer,
        norm: Norm | None = None,
        routing: dict[str, Any] | None = None,
        *,
        scatters: bool = False,
    ) -> None:
        """With `scatters` the rows are tokens, and must first be copied to their slots."""
        self._recorder = recorder
        self._rows = rows
        self._norm = norm
        self._routing = routing or {}
        self._scatters = scatters
        self._prepared: dict[InputForm, Buffer] = {}

    def times(self, matrices: Sequence[Matrix]) -> Buffer:
        target = self._new_rows(Op.PROJECT, matrices[0].num_outputs)
        return self._multiply(Op.PROJECT, [matrix.weight.plain for matrix in matrices], target)

    def add_to(self, residual: Buffer, matrix: Matrix) -> Buffer:
        return self._multiply(Op.PROJECT_ADD, [matrix.weight.plain], residual)

    def gated(self, matrices: Sequence[Matrix], activation: Activation) -> Buffer:
        weights: list[Parts] = [matrix.weight for matrix in matrices]
        size = matrices[0].num_outputs // 2
        fields = fields_of_activation(activation)
        target = self._new_rows(Op.PROJECT_GATED, size)
        if any(each.gates for each in weights):
            gates = self._multiply(Op.PROJECT, [each.gates for each in weights], self._new_rows(Op.PROJECT, size))
            ups = self._multiply(Op.PROJECT, [each.ups for each in weights], self._new_rows(Op.PROJECT, size))
            target = self._recorder.emit(Op.GATE, self._new_rows(Op.GATE, size), source=gates, other=ups, **fields)
        return self._multiply(Op.PROJECT_GATED, [each.plain for each in weights], target, **fields)

    def _multiply(self, op: Op, matrices: list[list[Part]], target: Buffer, **operands: Operand) -> Buffer:
        """An instruction takes one part of each expert that has such a part. The others get an empty record."""
        passes = defaultdict[tuple[int, InputForm], dict[int, Part]](dict)
        for expert, own_parts in enumerate(matrices):
            for index, part in enumerate(own_parts):
                passes[index, part.input_form][expert] = part
        for (_, form), parts in passes.items():
            records = np.zeros(len(matrices), INSTRUCTION)
            width = form.width(self._rows.layout.size)
            for expert, part in parts.items():
                kernel = compile_kernel(emit_multiply, part.format).address if part.format else None
                records[expert] = make_record(INSTRUCTION, source_width=width, kernel=kernel, **_fields_of(part))[0]
            is_reordered = any(part.input_order is not None for part in parts.values())
            source = self._reordered(form, records) if is_reordered else self._in_order(form)
            num_outputs = max(part.num_outputs for part in parts.values())
            num_strips = -(-num_outputs // (LANES if op == Op.PROJECT_GATED else STRIP))
            self._recorder.emit(
                op, target, source=source, matrices=records, num_strips=num_strips, **self._routing, **operands
            )
        return target

    def _in_order(self, form: InputForm) -> Buffer:
        if form not in self._prepared:
            self._prepared[form] = self._scattered(self._converted(self._rows, form))
        return self._prepared[form]

    def _reordered(self, form: InputForm, records: NDArray[Any]) -> Buffer:
        """Each expert has an order of its own, so the rows must be in their slots first."""
        return self._converted(self._scattered(self._rows), form, matrices=records, **self._routing)

    def _converted(self, rows: Buffer, form: InputForm, **operands: Operand) -> Buffer:
        if not (form.made_by or self._norm):
            return rows
        op = form.made_by or Op.NORM
        size = rows.layout.size
        weight, eps = self._norm or (None, None)
        target = Buffer(rows.layout._replace(writer=op, width=form.width(size)))
        return self._recorder.emit(
            op, target, source=rows, weights=weight, eps=eps, size=size, span=form.span, **operands
        )

    def _scattered(self, rows: Buffer) -> Buffer:
        if not self._scatters:
            return rows
        slots = Buffer(rows.layout._replace(writer=Op.SCATTER, rows_per_token=self._routing["num_chosen"]))
        return self._recorder.emit(Op.SCATTER, slots, source=rows, **self._routing)

    def _new_rows(self, writer: Op, size: int) -> Buffer:
        rows_per_token = self._routing.get("num_chosen", 1)
        return Buffer(Layout(writer, size, padded(size), rows_per_token, self._rows.layout.on_logit_rows))
