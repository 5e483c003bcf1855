"""The records through which Python hands a step to the compiled interpreter. Tensors are given by address."""

from enum import IntEnum
from typing import Any, TypeAlias

import numpy as np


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


def _record(integers: str, floats: str = "") -> np.dtype[Any]:
    return np.dtype([(name, np.int64) for name in integers.split()] + [(name, np.float64) for name in floats.split()])


# `source` is [rows, source_width] and `target` is [rows, target_width], counted in float32.
# `extra` is a projection's bias, or the key norm where `weights` is the query norm. Zero means none.
# Only int8 weights have `scales` and a `plane_stride`.
INSTRUCTION = _record("op on_logit_rows source source_width target target_width weights extra kv scales plane_stride")

# What stays the same from step to step.
MODEL = _record(
    "num_kv_heads group_size head_dim hidden_size num_pages rotations partials scratch scratch_size num_threads",
    "norm_eps",
)

# The arrays of a `Batch`. `num_splits` is zero unless threads share out the blocks of one query tile.
STEP = _record(
    "num_tokens num_logit_rows num_tiles num_splits token_ids positions slots logit_rows tiles page_table table_width"
)

Instruction: TypeAlias = Any
Model: TypeAlias = Any
Step: TypeAlias = Any
