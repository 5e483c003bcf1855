"""The decoder's operations on the CPU. They only record, and return the buffers that a replay will fill."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from preheat_model.backends.base import Backend
from preheat_model.backends.cpu import experts as routing
from preheat_model.backends.cpu import int8
from preheat_model.backends.cpu.packing import padded
from preheat_model.backends.cpu.program import INSTRUCTION, Op
from preheat_model.backends.cpu.recorder import Buffer, Layout, Operand, Recorder, make_record
from preheat_model.backends.cpu.vectors import LOG2_E
from preheat_model.backends.operands import Attention, Experts, Matrix, Norm
from preheat_model.spec import Activation


class RecordingBackend(Backend):
    recorder: Recorder

    def embed(self, table: Matrix) -> Buffer:
        target = Buffer(Layout(Op.EMBED, table.num_inputs, padded(table.num_inputs), 1, False))
        return self.recorder.emit(Op.EMBED, target, **_fields_of(table))

    def norm(self, rows: Buffer, norm: Norm) -> Buffer:
        return self._emit(Op.NORM, rows, weights=norm.weight, eps=norm.eps)

    def project(self, inputs: Buffer, matrix: Matrix) -> Buffer:
        return self._emit(Op.PROJECT, self._inputs(inputs, matrix), matrix.num_outputs, **_fields_of(matrix))

    def norm_project(self, hidden: Buffer, norm: Norm, matrix: Matrix) -> Buffer:
        return self._emit(Op.PROJECT, self._inputs(hidden, matrix, norm), matrix.num_outputs, **_fields_of(matrix))

    def project_add(self, inputs: Buffer, matrix: Matrix, residual: Buffer) -> Buffer:
        return self.recorder.emit(Op.PROJECT_ADD, residual, source=self._inputs(inputs, matrix), **_fields_of(matrix))

    def norm_gate(self, hidden: Buffer, norm: Norm, gate_up: Matrix, activation: Activation) -> Buffer:
        operands = _fields_of(gate_up) | _fields_of_activation(activation)
        return self._emit(Op.PROJECT_GATED, self._inputs(hidden, gate_up, norm), gate_up.num_outputs // 2, **operands)

    def gate(self, gates: Buffer, ups: Buffer, activation: Activation) -> Buffer:
        return self._emit(Op.GATE, gates, None, other=ups, **_fields_of_activation(activation))

    def attend(self, qkv: Buffer, attention: Attention) -> Buffer:
        spec = attention.spec
        rotations = self.rotations_of(spec)
        heads: dict[str, Operand] = {
            "kv": self.pool.layers[attention.kv_layer],
            "has_int8_kv": self.has_int8_kv,
            "num_kv_heads": spec.num_kv_heads,
            "group_size": spec.group_size,
            "head_dim": spec.head_dim,
            "window": spec.window,
            "sinks": attention.sinks,
        }
        queries = self._emit(
            Op.ROTATE,
            qkv,
            spec.query_width,
            query_norm=attention.query_norm,
            key_norm=attention.key_norm,
            value_norm=attention.value_norm,
            eps=attention.norm_eps,
            query_rotations=rotations.queries,
            key_rotations=rotations.keys if spec.kv_from is None else None,
            rotation_stride=rotations.keys.stride(0),
            factor=LOG2_E * spec.score_scale,
            **heads,
        )
        attended = self._emit(Op.ATTEND, queries, None, **heads)
        return self.recorder.emit(Op.MERGE, attended, **heads)

    def mix_experts(self, inputs: Buffer, scores: Buffer, experts: Experts) -> Buffer:
        spec = experts.spec
        counts: dict[str, Operand] = {"num_experts": spec.num_experts, "num_chosen": spec.num_chosen}
        choices = self._emit(
            Op.CHOOSE, scores, 2 * spec.num_chosen, renormalises=spec.renormalises, scales=experts.scales, **counts
        )
        table_width = routing.table_width(spec.num_experts, spec.num_chosen)
        groups = Buffer(choices.layout._replace(writer=Op.SORT, size=table_width, width=table_width))
        routed = counts | {"groups": groups}
        self.recorder.emit(Op.SORT, groups, source=choices, **routed)

        ready = self._inputs(inputs, experts.gate_up[0])
        slots = Buffer(ready.layout._replace(writer=Op.SCATTER, rows_per_token=spec.num_chosen))
        self.recorder.emit(Op.SCATTER, slots, source=ready, **routed)
        gated = self._project_slots(
            Op.PROJECT_GATED, slots, experts.gate_up, routed | _fields_of_activation(spec.mlp.activation)
        )
        outputs = self._project_slots(Op.PROJECT, self._inputs(gated, experts.down[0]), experts.down, routed)
        mixed = Buffer(outputs.layout._replace(writer=Op.MIX, rows_per_token=1))
        return self.recorder.emit(Op.MIX, mixed, source=outputs, other=choices, **routed)

    def add(self, rows: Buffer, others: Buffer, factor: float) -> Buffer:
        return self._emit(Op.ADD, rows, other=others, factor=factor)

    def scale(self, rows: Buffer, factor: float) -> Buffer:
        return self._emit(Op.SCALE, rows, factor=factor)

    def cap(self, logits: Buffer, limit: float) -> Buffer:
        return self.recorder.emit(Op.CAP, logits, source=logits, factor=limit)

    def keep_logit_rows(self, rows: Buffer) -> Buffer:
        return self.recorder.emit(
            Op.SELECT, Buffer(rows.layout._replace(writer=Op.SELECT, on_logit_rows=True)), source=rows
        )

    def _project_slots(self, op: Op, slots: Buffer, matrices: Sequence[Matrix], operands: dict[str, Operand]) -> Buffer:
        size = matrices[0].num_outputs // (2 if op == Op.PROJECT_GATED else 1)
        return self._emit(op, slots, size, matrices=_records_of(matrices, slots.layout.width), **operands)

    def _inputs(self, rows: Buffer, matrix: Matrix, norm: Norm | None = None) -> Buffer:
        """The rows as that matrix takes them."""
        if not _is_int8(matrix):
            return self.norm(rows, norm) if norm else rows
        layout = rows.layout
        rounded = Buffer(layout._replace(writer=Op.ROUND, width=int8.input_width(layout.width)))
        weight, eps = norm or (None, None)
        sizes = {"size": layout.size, "rows_per_token": layout.rows_per_token}
        return self.recorder.emit(Op.ROUND, rounded, source=rows, weights=weight, eps=eps, **sizes)

    def _emit(self, op: Op, source: Buffer, size: int | None = None, /, **operands: Operand) -> Buffer:
        """The result has a row for each of the source's, of the source's size unless another is given."""
        size = size or source.layout.size
        target = Buffer(source.layout._replace(writer=op, size=size, width=padded(size)))
        return self.recorder.emit(op, target, source=source, size=size, **operands)


def _is_int8(matrix: Matrix) -> bool:
    return matrix.weight.dtype == torch.int8


def _fields_of(matrix: Matrix) -> dict[str, Any]:
    return {
        "weights": matrix.weight,
        "bias": matrix.bias,
        "scales": matrix.scales,
        "plane_stride": matrix.weight.stride(0),
        "is_int8": _is_int8(matrix),
    }


def _fields_of_activation(activation: Activation) -> dict[str, Any]:
    return activation._asdict() | {"limit": activation.limit if activation.limit < math.inf else 0}


def _records_of(matrices: Sequence[Matrix], source_width: int) -> NDArray[Any]:
    return np.concatenate(
        [make_record(INSTRUCTION, source_width=source_width, **_fields_of(each)) for each in matrices]
    )
