"""The heads' norms, RoPE, and the writing of KV in the layouts of `attention`."""

from numba import float32

from preheat_model.backends.cpu.attention import kv_planes
from preheat_model.backends.cpu.compiling import inline, kernel
from preheat_model.backends.cpu.dense import rms_norm
from preheat_model.backends.cpu.program import Instruction, Model, Step
from preheat_model.backends.cpu.vectors import LANES, Pointer, floats, int64s, to_float16
from preheat_model.batch import PAGE_SIZE

# These are bit patterns of float16.
_MAGNITUDE = 0x7FFF
_INFINITY = 0x7C00
_NAN = 0x7E00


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


@inline
def _narrow(value: float) -> int:
    """An overflow becomes NaN, which reaches the logits. An infinite key could merely get a weight of zero."""
    bits = to_float16(value)
    return int(_NAN if bits & _MAGNITUDE == _INFINITY else bits)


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
    if not op.key_rotations:
        return

    key = qkv + (op.num_kv_heads * group + head) * dim
    _rotate(op, key, op.key_norm, floats(op.key_rotations) + table_offset, scratch, float32(1))
    value = key + op.num_kv_heads * dim
    if op.value_norm:
        rms_norm(value, floats(op.value_norm), value, dim, op.eps)
    page, offset = divmod(int64s(step.slots)[token], PAGE_SIZE)
    keys, values = kv_planes(op, model, head)
    keys = keys + (page * PAGE_SIZE * dim + offset)
    values = values + (page * PAGE_SIZE * dim + offset * LANES)
    for k in range(dim):
        keys[k * PAGE_SIZE] = _narrow(scratch[k])
    for k in range(0, dim, LANES):
        for lane in range(LANES):
            values[k * PAGE_SIZE + lane] = to_float16(value[k + lane])
