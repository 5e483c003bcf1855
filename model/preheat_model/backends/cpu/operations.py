"""The decoder's operations on the CPU. They only record, and return the buffers that a replay will fill."""

from preheat_model.backends.base import Backend
from preheat_model.backends.cpu import experts as routing
from preheat_model.backends.cpu.packing import padded
from preheat_model.backends.cpu.program import Op
from preheat_model.backends.cpu.projections import Projection, fields_of_activation, record_embedding
from preheat_model.backends.cpu.recorder import Buffer, Operand, Recorder
from preheat_model.backends.cpu.vectors import LOG2_E
from preheat_model.backends.operands import Attention, Experts, Matrix, Norm
from preheat_model.spec import Activation


class RecordingBackend(Backend):
    recorder: Recorder

    def embed(self, table: Matrix) -> Buffer:
        return record_embedding(self.recorder, table)

    def norm(self, rows: Buffer, norm: Norm) -> Buffer:
        return self._emit(Op.NORM, rows, weights=norm.weight, eps=norm.eps)

    def project(self, inputs: Buffer, matrix: Matrix) -> Buffer:
        return Projection(self.recorder, inputs).times([matrix])

    def norm_project(self, hidden: Buffer, norm: Norm, matrix: Matrix) -> Buffer:
        return Projection(self.recorder, hidden, norm).times([matrix])

    def project_add(self, inputs: Buffer, matrix: Matrix, residual: Buffer) -> Buffer:
        return Projection(self.recorder, inputs).add_to(residual, matrix)

    def norm_gate(self, hidden: Buffer, norm: Norm, gate_up: Matrix, activation: Activation) -> Buffer:
        return Projection(self.recorder, hidden, norm).gated([gate_up], activation)

    def gate(self, gates: Buffer, ups: Buffer, activation: Activation) -> Buffer:
        return self._emit(Op.GATE, gates, None, other=ups, **fields_of_activation(activation))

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

        tokens = Projection(self.recorder, inputs, routing=routed, scatters=True)
        gated = tokens.gated(experts.gate_up, spec.mlp.activation)
        outputs = Projection(self.recorder, gated, routing=routed).times(experts.down)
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

    def _emit(self, op: Op, source: Buffer, size: int | None = None, /, **operands: Operand) -> Buffer:
        """The result has a row for each of the source's, of the source's size unless another is given."""
        size = size or source.layout.size
        target = Buffer(source.layout._replace(writer=op, size=size, width=padded(size)))
        return self.recorder.emit(op, target, source=source, size=size, **operands)
