"""Collects a pass's instructions, and then gives memory to the rows that they hand to one another."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from preheat_model.backends.cpu.program import INSTRUCTION, Op
from preheat_model.backends.memory import lazy_zeros


class Layout(NamedTuple):
    """Buffers share memory only with those of the same layout, so that cells that nothing writes stay zero."""

    writer: Op
    size: int
    width: int
    """The size, padded."""
    rows_per_token: int
    on_logit_rows: bool


@dataclass(eq=False)
class Buffer:
    """Rows that will exist when the program is replayed. It is no tensor, so arithmetic on it fails at once."""

    layout: Layout


Operand = Buffer | Tensor | NDArray[Any] | float | None


class Recorder:
    def __init__(self, max_step_tokens: int, max_logit_rows: int) -> None:
        self._max_rows = {False: max_step_tokens, True: max_logit_rows}
        self._instructions: list[dict[str, Operand]] = []
        self.memory: dict[Buffer, Tensor] = {}

    def emit(self, op: Op, target: Buffer, **operands: Operand) -> Buffer:
        """`source` and `other` are the usual names of the buffers that it reads."""
        operands |= {"target": target, "op": op, "on_logit_rows": target.layout.on_logit_rows}
        operands["rows_per_token"] = target.layout.rows_per_token
        for name in ("source", "other", "target"):
            if isinstance(buffer := operands.get(name), Buffer):
                operands[f"{name}_width"] = buffer.layout.width
        self._instructions.append(operands)
        return target

    def assemble(self) -> NDArray[Any]:
        """A buffer's memory passes to the next as soon as it is dead, which keeps it in the processor's cache."""
        last_use = {buffer: index for index, each in enumerate(self._instructions) for buffer in _buffers_of(each)}
        free = defaultdict[Layout, list[Tensor]](list)
        records = []
        for index, operands in enumerate(self._instructions):
            buffers = _buffers_of(operands)
            for buffer in buffers:
                if buffer not in self.memory:
                    spare = free[buffer.layout]
                    self.memory[buffer] = spare.pop() if spare else self._allocate(buffer.layout)
            placed = {name: self.memory[each] if isinstance(each, Buffer) else each for name, each in operands.items()}
            records.append(make_record(INSTRUCTION, **placed))
            for buffer in buffers:
                if last_use[buffer] == index:
                    free[buffer.layout].append(self.memory[buffer])
        return np.concatenate(records)

    def _allocate(self, layout: Layout) -> Tensor:
        num_rows = self._max_rows[layout.on_logit_rows] * layout.rows_per_token
        return lazy_zeros([num_rows, layout.width], torch.float32, huge_pages=True)


def _buffers_of(operands: dict[str, Operand]) -> list[Buffer]:
    return list(dict.fromkeys(each for each in operands.values() if isinstance(each, Buffer)))


def make_record(dtype: np.dtype[Any], **fields: Tensor | NDArray[Any] | float | None) -> NDArray[Any]:
    """Tensors and arrays become their addresses. Fields that are left out, or None, are zero."""
    record = np.zeros(1, dtype)
    for name, value in fields.items():
        if isinstance(value, Tensor):
            record[name] = value.data_ptr()
        elif isinstance(value, np.ndarray):
            record[name] = value.ctypes.data
        else:
            record[name] = value or 0
    return record
