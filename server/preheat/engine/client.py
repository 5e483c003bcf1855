"""The API process's handle on the worker: it submits jobs, routes their events, and replaces a failed worker."""

import asyncio
import contextlib
import itertools
import logging
from collections import Counter
from collections.abc import Callable
from typing import Any, Literal

from preheat.engine.fallback import Fallback
from preheat.engine.messages import (
    Answer,
    Ask,
    Cancel,
    Counted,
    Failed,
    Job,
    Load,
    Pause,
    Pin,
    Question,
    Ready,
    Report,
    Starting,
    Submit,
    WorkerConfig,
)
from preheat.engine.process import Ending, WorkerProcess
from preheat.engine.submission import Submission
from preheat.errors import ComputeError, RateLimitError, RequestError, UnavailableError
from preheat_model.check.comparison import Comparison
from preheat_model.errors import LoadError, MismatchError

logger = logging.getLogger(__name__)

State = Literal["starting", "ready", "restarting", "stopping"]
_MAX_RESTART_DELAY_SECONDS = 30


class Engine:
    def __init__(self, config: WorkerConfig, *, max_jobs: int) -> None:
        self.config = config
        self._max_jobs = max_jobs
        self.fallback = Fallback(config)
        self._worker: WorkerProcess | None = None
        self._started: Starting | None = None
        self._submissions: dict[int, Submission] = {}
        self._questions: dict[int, asyncio.Future[Any]] = {}
        self._ids = itertools.count()
        self._background: Submission | None = None
        self.state: State = "starting"
        self.info: Ready | None = None
        self.load = Load()
        self.counts = Counter[Counted]()
        self.num_restarts = 0

    @property
    def num_jobs(self) -> int:
        """The number of jobs from clients, which leaves out a background job."""
        return len(self._submissions) - bool(self._background)

    def require_info(self) -> Ready:
        if self.state != "ready" or self.info is None:
            raise UnavailableError(f"The model is {self.state}. Try again shortly.", code="model_not_ready")
        return self.info

    def check_accepting(self, tenant: str) -> Ready:
        """A full queue still takes a tenant that has less than an equal share of it."""
        info = self.require_info()
        if self.num_jobs < self._max_jobs:
            return info
        counts = Counter(
            submission.tenant for submission in self._submissions.values() if submission is not self._background
        )
        if counts[tenant] >= self._max_jobs // len({tenant, *counts}):
            message = f"The queue is full ({self._max_jobs} requests). Try again shortly."
            raise RateLimitError(message, code="rate_limit_exceeded")
        return info

    def submit(self, *jobs: Job) -> Submission:
        """Any job interrupts a background job."""
        info = self.check_accepting(tenant := jobs[0].scope.tenant)
        if any(len(job.prompt) + job.max_tokens > info.max_context for job in jobs):
            raise UnavailableError("The worker has restarted with a shorter context. Try again.", code="worker_stopped")
        self.interrupt_background()
        submission = Submission(self, [next(self._ids) for _ in jobs], tenant, sum(job.num_choices for job in jobs))
        if jobs[0].is_background:
            self._background = submission
        self._submissions |= dict.fromkeys(submission.job_ids, submission)
        self._send(Submit(dict(zip(submission.job_ids, jobs, strict=True))))
        return submission

    def cancel(self, command: Cancel) -> None:
        if command.job_id in self._submissions:
            self._send(command)
            if command.choice is None and self._submissions.pop(command.job_id) is self._background:
                self._background = None

    def pause(self, command: Pause) -> None:
        if command.job_id in self._submissions:
            self._send(command)

    def interrupt_background(self) -> None:
        if submission := self._background:
            submission.deliver(UnavailableError("Interrupted."))
            submission.close()

    def pin(self, command: Pin) -> None:
        if self.state == "ready":
            self._send(command)

    async def ask(self, question: Question) -> Any:
        self.require_info()
        question_id = next(self._ids)
        self._questions[question_id] = asyncio.get_running_loop().create_future()
        self._send(Ask(question_id, question))
        try:
            return await self._questions[question_id]
        finally:
            del self._questions[question_id]

    async def spawn(self, waiting: WorkerProcess | None = None) -> None:
        """Start a worker, or take one that waits for its config. It loads the model while the caller goes on."""
        self._started = None
        self._worker = waiting or await WorkerProcess.spawn()
        self._worker.send(self.fallback.config)

    async def wait_until_ready(self, on_progress: Callable[[Starting | Comparison], None] = lambda _: None) -> Ready:
        """Wait for the model to load.

        A worker that fails its check, crashes or hangs is replaced on the next slower path.
        """
        while not isinstance(message := await self._receive_start(on_progress), Ready):
            ending = await self._end_worker()
            if isinstance(message, MismatchError):
                ending = Ending("mismatch", str(message))
            elif message:
                raise message
            if not self._step_down(ending, had_served=False):
                hint = " It may have run out of memory." if ending.kind == "killed" else ""
                raise LoadError(f"The worker {ending.description} while loading the model.{hint}")
            await self.spawn()
        self.info = message
        self.state = "ready"
        return message

    async def supervise(self) -> None:
        """Route events and replace a worker that dies or hangs, until cancelled."""
        while True:
            assert self._worker
            while (message := await self._worker.receive()) is not None:
                if isinstance(message, Report):
                    self._route(message)
                else:
                    self._answer(message)
            self.state = "restarting"
            self.load = Load()
            self.fail_all("The worker stopped and is being restarted. Try again.")
            ending = await self._end_worker()
            logger.error("The worker %s. Restarting it.", ending.description)
            self.num_restarts += 1
            if self._step_down(ending, had_served=True) and self.info:
                with contextlib.suppress(OSError):  # Without the record, this path is checked again at its next start.
                    self.info.record_of_pass.unlink()
            await self._restart()

    @property
    def reasons_for_path(self) -> list[str]:
        """Why no faster path is in use. There are none on the fastest that was asked for."""
        return [*(step.reason for step in self.fallback.steps), *(self.info.obstacles if self.info else ())]

    def fail_all(self, reason: str) -> None:
        for submission in list(self._submissions.values()):
            submission.deliver(UnavailableError(reason, code="worker_stopped"))
            submission.close()
        for answer in self._questions.values():
            if not answer.done():
                answer.set_exception(UnavailableError(reason, code="worker_stopped"))

    async def stop(self) -> None:
        self.state = "stopping"
        if self._worker:
            await self._end_worker()

    async def _receive_start(self, on_progress: Callable[[Starting | Comparison], None]) -> Any:
        assert self._worker
        while isinstance(message := await self._worker.receive(), Starting | Comparison):
            if isinstance(message, Starting):
                self._started = message
            on_progress(message)
        return message

    async def _end_worker(self) -> Ending:
        assert self._worker
        ending = await self._worker.end()
        self._worker = None
        return ending

    def _step_down(self, ending: Ending, *, had_served: bool) -> bool:
        if step := self.fallback.after(ending, self._started, had_served=had_served):
            if self.fallback.config.plain_torch:
                lower = "on plain torch"
            else:
                lower = "without dependent launch"
            logger.error("Going on %s, since %s. `preheat check` prints a report.", lower, step.reason)
        return step is not None

    async def _restart(self) -> None:
        for attempt in itertools.count():
            try:
                await self.spawn()
                await self.wait_until_ready()
            except (LoadError, OSError) as error:
                logger.error("The restart failed: %s", error)
                if self.fallback.step_back_up():
                    logger.error("Returning to the path that served before.")
                await asyncio.sleep(min(2**attempt, _MAX_RESTART_DELAY_SECONDS))
            else:
                logger.info("The worker is back, on the %s path.", self.require_info().path)
                return

    def _route(self, report: Report) -> None:
        self.load = report.load
        self.counts.update(report.counts)
        for event in report.events:
            if submission := self._submissions.get(event.job_id):
                submission.deliver(_error_of(event) if isinstance(event, Failed) else event)

    def _answer(self, message: Answer) -> None:
        if (answer := self._questions.get(message.question_id)) and not answer.done():
            answer.set_result(message.value)

    def _send(self, message: object) -> None:
        if self._worker:
            self._worker.send(message)


def _error_of(failure: Failed) -> RequestError:
    if failure.cause == "grammar":
        return RequestError(f"The schema or pattern cannot be enforced: {failure.reason}", code="invalid_schema")
    return ComputeError(failure.reason, code=failure.cause)
