"""The heads' norms, RoPE, and the writing of KV."""

from numba import float32

from preheat_model.backends.cpu.compiling import inline, kernel
from preheat_model.backends.cpu.dense import rms_norm
from preheat_model.backends.cpu.kv import hadamard, store_token
from preheat_model.backends.cpu.program import Instruction, Model, Step
from preheat_model.backends.cpu.vectors import Pointer, floats, int64s


@inline
def _rotate(op: Instruction, source: Pointer, norm: int, rotation: Pointer, target: Pointer, scale: float) -> None:
    if norm:
        rms_norm(source, floats(norm), source, op.head_dim, op.eps)
    half = op.head_dim // 2
    for k in range(half):
        low = source[k]
        high = source[half + k]
        cos = rotation[k]
        sin = rotation[half + k]
        target[k] = (low * cos - high * sin) * scale
        target[half + k] = (high * cos + low * sin) * scale


@kernel
def rotate_and_store(op: Instruction, model: Model, step: Step, task: int, scratch: Pointer) -> None:
    """One token and one KV head. Queries come out as [kv heads, query rows, group, dim], scaled for exp2."""
    head, token = divmod(task, step.num_tokens)
    dim = op.head_dim
    group = op.group_size
    qkv = floats(op.source) + token * op.source_width
    table_offset = int64s(step.positions)[token] * op.rotation_stride
    query = head * step.num_tokens + int64s(step.query_rows)[token]
    for member in range(group):
        source = qkv + (head * group + member) * dim
        target = floats(op.target) + (query * group + member) * dim
        _rotate(op, source, op.query_norm, floats(op.query_rotations) + table_offset, target, float32(op.factor))
        if op.has_int8_kv:
            hadamard(target, dim)
    if not op.key_rotations:
        return

    key = qkv + (op.num_kv_heads * group + head) * dim
    _rotate(op, key, op.key_norm, floats(op.key_rotations) + table_offset, scratch, float32(1))
    value = key + op.num_kv_heads * dim
    if op.value_norm:
        rms_norm(value, floats(op.value_norm), value, dim, op.eps)
    store_token(op, model, head, int64s(step.slots)[token], scratch, value)
