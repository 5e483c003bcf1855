"""The worker's loop: take commands, plan a step, run it, report."""

import time
from collections.abc import Callable
from queue import SimpleQueue

from preheat.engine.messages import Cancel, Report, Submit
from preheat.engine.runner import Runner
from preheat.engine.scheduler import Scheduler, Step
from preheat_model.sampling.sampler import Samples


class StepLoop:
    def __init__(self, scheduler: Scheduler, runner: Runner) -> None:
        self._scheduler, self._runner = scheduler, runner
        self._in_flight: tuple[Step, Samples] | None = None
        self._started_at = 0.0

    @property
    def is_idle(self) -> bool:
        return not (self._in_flight or self._scheduler.running or self._scheduler.waiting)

    def serve(self, inbox: SimpleQueue[Submit | Cancel], send: Callable[[Report], None]) -> None:
        while True:
            if self.is_idle:
                self.obey(inbox.get())
            for _ in range(inbox.qsize()):
                self.obey(inbox.get())
            send(self.turn())

    def obey(self, command: Submit | Cancel) -> None:
        if isinstance(command, Submit):
            self._scheduler.submit(*command)
        else:
            self._scheduler.cancel(*command)

    def turn(self) -> Report:
        """Finish one step. A device that works by itself is first given the next, so it never waits for Python."""
        if self._in_flight is None:
            self._started_at = time.perf_counter()
        current, self._in_flight = self._in_flight or self._launch(), None
        if current:
            if self._runner.is_asynchronous and self._scheduler.can_plan_ahead():
                self._in_flight = self._launch()
            step, samples = current[0], current[1].read()
            now = time.perf_counter()
            self._scheduler.commit(step, samples, now - self._started_at)
            self._started_at = now
        return self._scheduler.take_report()

    def _launch(self) -> tuple[Step, Samples] | None:
        step = self._scheduler.plan()
        return (step, self._runner.launch(step)) if step else None
