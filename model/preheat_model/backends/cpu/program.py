"""The records through which Python hands a step to the compiled interpreter. Tensors are given by address."""

from enum import IntEnum
from typing import Any, TypeAlias

import numba
import numpy as np

from preheat_model.backends.cpu.compiling import inline
from preheat_model.backends.cpu.vectors import cast_to


class Op(IntEnum):
    EMBED = 0
    NORM = 1
    PROJECT = 2
    PROJECT_ADD = 3
    PROJECT_GATED = 4
    ROTATE = 5
    ATTEND = 6
    MERGE = 7
    SELECT = 8
    ROUND = 9
    ADD = 10
    SCALE = 11
    GATE = 12
    CAP = 13
    CHOOSE = 14
    SORT = 15
    SCATTER = 16
    MIX = 17
    QUANTIZE = 18


ROW_BLOCK = 96  # A projection's task has this many tokens. Their inputs stay in the cache while the strips pass.


def _record(integers: str, floats: str = "") -> np.dtype[Any]:
    return np.dtype([(name, np.int64) for name in integers.split()] + [(name, np.float64) for name in floats.split()])


# An address of zero means none. `source` is [rows, source_width], counted in float32, and likewise `other` and
# `target`. `size` is the part of a row that is not padding.
INSTRUCTION = _record(
    "op on_logit_rows source source_width target target_width "
    "size rows_per_token other other_width "
    # A projection has a record at `matrices` for its matrix, or for each expert's.
    "matrices num_strips span "
    # A part of a matrix (see `matrices`), or a norm's weights. A quantized one has a `kernel`.
    "weights bias scales plane_stride is_int8 kernel first_output num_outputs input_order "
    # Attention. A layer that stores no KV has no rotations for its keys.
    "kv has_int8_kv num_kv_heads group_size head_dim window sinks query_norm key_norm value_norm "
    "query_rotations key_rotations rotation_stride "
    # Routing: see `experts`.
    "groups num_experts num_chosen renormalises is_sigmoid_alone",
    # All but the first two are an `Activation`, whose limit is zero if it has none.
    "eps factor slope cubic limit up_offset",
)

# What stays the same from step to step. One plan of tiles serves all layers, so it goes by the fewest KV heads and
# the largest group that any has.
MODEL = _record(
    "num_kv_heads group_size vocab_size num_pages partials scratch scratch_size "
    "max_context max_step_tokens max_logit_rows max_split_tokens num_threads program program_length"
)

# The arrays of a `Batch`, and what `planning` adds. `departures` counts the helpers that are done with the step.
STEP = _record(
    "departures num_tokens num_logit_rows token_ids positions slots logit_rows counters "
    "query_rows query_positions tiles num_tiles num_split_tiles num_split_tokens num_pieces num_blocks"
)
DEPARTURES = 0  # This is the index of `departures` among the fields.

# `token`, `query` and `position` are those of its first token, and `pages` is its row of the page table.
# `block` is the one that a piece computes, or the first that a split tile does not share with the tile before it.
TILE = _record("pages token query num_tokens position block")

Instruction: TypeAlias = Any
Model: TypeAlias = Any
Step: TypeAlias = Any
Tile: TypeAlias = Any

_instruction_at, model_at, step_at, _tile_at = (
    cast_to(numba.from_dtype(record)) for record in (INSTRUCTION, MODEL, STEP, TILE)
)
_INSTRUCTION_BYTES = INSTRUCTION.itemsize
TILE_BYTES = TILE.itemsize


@inline
def instruction_of(model: Model, index: int) -> Instruction:
    return _instruction_at(model.program + index * _INSTRUCTION_BYTES)


@inline
def matrix_of(op: Instruction, expert: int) -> Instruction:
    return _instruction_at(op.matrices + expert * _INSTRUCTION_BYTES)


@inline
def tile_of(step: Step, index: int) -> Tile:
    return _tile_at(step.tiles + index * TILE_BYTES)
