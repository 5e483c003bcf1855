"""Decides which path the next worker takes: with dependent launch, without it, and at last plain torch."""

import time
from dataclasses import replace
from typing import NamedTuple

from preheat.engine.messages import Starting, WorkerConfig
from preheat.engine.process import Ending

CAUSES = ("mismatch", "crash", "hang", "deaths")

_MAX_DEATHS = 3
_DEATHS_WITHIN_SECONDS = 600


class StepDown(NamedTuple):
    config: WorkerConfig
    """The config of the path that was given up."""
    cause: str
    reason: str
    had_served: bool


class Fallback:
    def __init__(self, config: WorkerConfig) -> None:
        self.config = config
        """The config for the next worker."""
        self.steps: list[StepDown] = []
        self._deaths: list[float] = []

    def after(self, ending: Ending, started: Starting | None, *, had_served: bool) -> StepDown | None:
        """Steps down if the ending speaks against the path and a lower one exists.

        `started` is None if the worker ended before it had chosen its path.
        """
        cause: str = ending.kind
        description = ending.description
        if ending.kind == "exit" and started and not had_served:
            cause = "crash"  # A compiler may end the process without a signal.
        elif ending.kind in ("killed", "exit"):
            if not had_served or self._count_death() < _MAX_DEATHS:
                return None
            cause = "deaths"
            description = f"died {_MAX_DEATHS} times within {_DEATHS_WITHIN_SECONDS // 60} minutes"
        if self.config.plain_torch or (started and started.path == "torch"):
            return None
        subject = f"the {started.path} path" if started else "the tuned path"
        self.steps.append(StepDown(self.config, cause, f"{subject} {description}", had_served))
        self._deaths.clear()
        if started and started.uses_dependent_launch:
            self.config = replace(self.config, dependent_launch=False)
        else:
            self.config = replace(self.config, plain_torch=True)
        return self.steps[-1]

    def step_back_up(self) -> bool:
        """Return to the previous path when the slower one cannot load, as when plain torch does not fit in memory."""
        if not (self.steps and self.steps[-1].had_served):
            return False
        self.config = self.steps.pop().config
        return True

    def _count_death(self) -> int:
        now = time.monotonic()
        self._deaths = [*(at for at in self._deaths if now - at < _DEATHS_WITHIN_SECONDS), now]
        return len(self._deaths)
