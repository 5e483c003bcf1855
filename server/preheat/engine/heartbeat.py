"""The worker's side of the deadline: it tells the API process how long it may stay silent before it counts as hung."""

import math
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from preheat.engine.budget import PrefillBudget
from preheat.engine.messages import Deadline
from preheat.engine.step import Step

LEAST_SECONDS = 20.0
IDLE_REPORT_SECONDS = 5.0
"""An idle worker reports this often, so that any long silence means a hang."""

_STEP_MARGIN = 20
# A start is assumed to read this many bytes of weights a second, since no rate has been measured yet.
_SLOWEST_READ_RATE = 100e6
_LAST_PATH_SECONDS = 600  # A start gets this long when there is no slower path to fall back to.
_COMPILERS = ("numba.core.", "llvmlite.", "triton.compiler.", "triton.runtime.build", "importlib.")


class StepDeadline:
    def __init__(self, send: Callable[[Deadline], None], budget: PrefillBudget, least_step_seconds: float) -> None:
        self._send = send
        self._budget = budget
        self._least_step_seconds = least_step_seconds
        self._seconds = LEAST_SECONDS
        self._last_estimate = 0.0
        send(Deadline(self._seconds))

    def expect(self, step: Step) -> None:
        """Call it before the step starts. Most steps are far within the least deadline, and send nothing."""
        estimate = self._budget.step_seconds(step.chunks, self._least_step_seconds)
        needed = _STEP_MARGIN * max(estimate, self._last_estimate)  # The last step may still be running.
        self._last_estimate = estimate
        if needed > self._seconds or self._seconds > max(LEAST_SECONDS, 4 * needed):
            self._seconds = max(LEAST_SECONDS, 2 * needed)
            self._send(Deadline(self._seconds))


@contextmanager
def watching_progress(send: Callable[[Deadline], None], weight_bytes: int, *, is_last_path: bool) -> Iterator[None]:
    """Watch the kernels' first runs. Compiling may take minutes, so the deadline is renewed while there is progress."""
    least_seconds = (_LAST_PATH_SECONDS if is_last_path else LEAST_SECONDS) + weight_bytes / _SLOWEST_READ_RATE
    thread_id = threading.get_ident()
    is_done = threading.Event()

    def renew_while_moving() -> None:
        last_place = None
        computing_seconds = 0  # The time spent computing so far tells how slow this machine is.
        while not is_done.wait(1):
            place, is_compiling = _whereabouts(thread_id)
            computing_seconds += not is_compiling
            if is_compiling or place != last_place:
                send(Deadline(least_seconds + 2 * computing_seconds))
            last_place = place

    send(Deadline(least_seconds))
    watcher = threading.Thread(target=renew_while_moving, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        is_done.set()
        watcher.join()
        send(Deadline(math.inf))


def _whereabouts(thread_id: int) -> tuple[list[tuple[str, int]], bool]:
    """The lines on a thread's stack, and whether a compiler is among them."""
    stack = traceback.walk_stack(sys._current_frames()[thread_id])
    place = [(str(frame.f_globals.get("__name__")), line) for frame, line in stack]
    return place, any(module.startswith(_COMPILERS) for module, _ in place)
