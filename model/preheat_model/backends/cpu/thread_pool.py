"""The threads that run the steps: the caller's, and helpers that never return to Python between them."""

import os
import threading
import weakref
from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

from preheat_model.backends.cpu.interpreter import work
from preheat_model.backends.cpu.planning import plan
from preheat_model.backends.cpu.program import DEPARTURES
from preheat_model.batch import Batch, Indices


class ThreadPool:
    def __init__(self, model: NDArray[Any], pointees: object) -> None:
        """`model` is a `MODEL`, and `pointees` is memory that it points to and that nothing else keeps alive."""
        self._steps: deque[Indices] = deque()  # Each step is kept until the last helper thread has left it.
        self._model = model.ctypes.data
        self._memory = (model, pointees, self._steps)
        pipes = [os.pipe() for _ in range(1, int(model["num_threads"][0]))]
        self._write_ends = np.array([write_end for _, write_end in pipes], np.int64)
        for thread, (pipe, write_end) in enumerate(pipes, 1):
            arguments = (self._model, thread, pipe, self._memory)
            threading.Thread(target=_help, args=arguments, name=f"kernel-{thread}", daemon=True).start()
            weakref.finalize(self, os.close, write_end).atexit = False

    def run(self, batch: Batch, token_ids: Indices) -> None:
        ids = np.ascontiguousarray(token_ids, np.int64)
        arrays = (batch.positions, batch.slots, batch.chunk_starts, batch.page_table, batch.logit_rows)
        memory, step = plan(self._model, ids, *arrays)
        steps = self._steps
        while steps and steps[0][DEPARTURES] == len(self._write_ends):
            steps.popleft()
        steps.append(memory)
        work(self._model, 0, step, self._write_ends)


def _help(model: int, thread: int, pipe: int, _memory: object) -> None:
    """Ends once its pool is gone. It may be late for a step even then, so it holds on to the memory."""
    work(model, thread, 0, np.array([pipe], np.int64))
    os.close(pipe)
