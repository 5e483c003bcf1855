"""The worker's loop: take commands, plan a step, run it, report."""

import contextlib
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import Empty, SimpleQueue

from preheat.engine.heartbeat import IDLE_REPORT_SECONDS
from preheat.engine.messages import (
    EXIT_SECONDS,
    Answer,
    Ask,
    Cancel,
    Command,
    Erase,
    Failed,
    Job,
    LookUp,
    MeasureMemory,
    MeasureUse,
    Pause,
    Pin,
    Report,
    Submit,
    Withdraw,
)
from preheat.engine.runner import Runner
from preheat.engine.scheduler import Scheduler
from preheat.engine.step import Step
from preheat_model.errors import first_line
from preheat_model.sampling.grammar import Matcher
from preheat_model.sampling.sampler import Samples

Inbox = SimpleQueue[Command | Callable[[], None] | None]
"""Commands from the API process, results from the tiers' threads, and None to stop."""

_EXPIRE_SECONDS = 3600
_MOST_HELD_STEPS = 3  # More would save little, and a reply would arrive in lumps.
_QUIET_SECONDS = 0.25  # The worker counts as idle after this long. Many clients send their next request sooner.


class StepLoop:
    def __init__(
        self,
        scheduler: Scheduler,
        runner: Runner,
        inbox: Inbox,
        send: Callable[[Report | Answer], None],
        before_step: Callable[[Step], None] = lambda _: None,
        report_seconds: float = 0,
    ) -> None:
        """Steps that only decode share a report, for as long as that delays no token by `report_seconds`."""
        self._report_seconds = report_seconds
        self._reported_at = 0.0
        self._num_held_steps = 0
        self._before_step = before_step
        self._scheduler = scheduler
        self._cache = scheduler.cache
        self._draft_model = scheduler.draft_model
        self._runner = runner
        self._inbox = inbox
        self._send = send
        self._in_flight: tuple[Step, Samples] | None = None
        self._started_at = 0.0
        self._stepped_at = 0.0

    def serve(self) -> None:
        wait_seconds = IDLE_REPORT_SECONDS
        expire_at = time.monotonic() + _EXPIRE_SECONDS
        while self.take_messages(wait_seconds=wait_seconds):
            wait_seconds = 0 if self.turn() else self._use_idle_time()
            if time.monotonic() > expire_at:
                for cache in self._scheduler.caches:
                    cache.expire()
                expire_at = time.monotonic() + _EXPIRE_SECONDS
        self._scheduler.cancel_all()
        if self._draft_model:
            self._draft_model.close()
        exit_at = time.monotonic() + EXIT_SECONDS
        for cache in self._scheduler.caches:
            cache.close(max(exit_at - time.monotonic(), 0))

    def take_messages(self, *, wait_seconds: float) -> bool:
        """Handle what is in the inbox. Returns False when told to stop."""
        with contextlib.suppress(Empty):
            for index in range(max(self._inbox.qsize(), bool(wait_seconds))):
                if (message := self._inbox.get(timeout=0 if index else wait_seconds)) is None:
                    return False
                self._obey(message)
        return True

    def turn(self) -> bool:
        """Finish one step, if there is one. An asynchronous device first gets the next step, so that it never waits."""
        if self._in_flight is None:
            self._started_at = time.perf_counter()
        current = self._in_flight or self._launch()
        self._in_flight = None
        is_held = False
        if current:
            if self._runner.is_asynchronous and self._scheduler.can_plan_ahead(current[0]):
                self._in_flight = self._launch()
            step = current[0]
            samples = current[1].read()
            now = time.perf_counter()
            seconds = now - self._started_at
            self._scheduler.commit(step, samples, seconds)
            if step.only_decodes and now + seconds < self._reported_at + self._report_seconds:
                is_held = self._num_held_steps < _MOST_HELD_STEPS and self._scheduler.has_only_ongoing_tokens
            self._started_at = now
            self._stepped_at = now
        if is_held:
            self._num_held_steps += 1
        else:
            self._report()
        self._scheduler.publish()
        self._cache.write_behind(self._scheduler.budget.seconds)
        if self._draft_model:
            self._draft_model.kv.cache.write_behind(self._draft_model.kv.budget.seconds)
        return current is not None

    def _report(self) -> None:
        self._send(self._scheduler.take_report())
        self._reported_at = time.perf_counter()
        self._num_held_steps = 0

    def _use_idle_time(self) -> float:
        """Let the draft model compute KV that it lacks, and return how long to wait for a message."""
        if not (self._draft_model and self._draft_model.backlog):
            return IDLE_REPORT_SECONDS
        if time.perf_counter() - self._stepped_at >= _QUIET_SECONDS and self._draft_model.use_idle_time():
            return 0
        return _QUIET_SECONDS

    def _launch(self) -> tuple[Step, Samples] | None:
        step = self._scheduler.plan()
        self._runner.copy_pages(self._cache.pool.take_copies())
        self._scheduler.admission.start_loads()
        if step is None:
            return None
        if self._num_held_steps and not step.only_decodes:
            self._report()
        self._before_step(step)
        return step, self._runner.launch(step)

    def _obey(self, message: Command | Callable[[], None]) -> None:
        match message:
            case Submit(jobs):
                for job_id, job in jobs.items():
                    self._submit(job_id, job)
            case Cancel(job_id, choice):
                self._scheduler.cancel(job_id, choice)
            case Pause(job_id, is_paused):
                self._scheduler.pause(job_id, is_paused)
            case Pin(scope, token_ids, until):
                for cache in self._scheduler.caches:
                    cache.pin(scope.owner, token_ids, until)
            case Ask(question_id, LookUp(scope, prompt)):
                self._send(Answer(question_id, self._scheduler.admission.preview(scope.owner, prompt)))
            case Ask(question_id, MeasureUse(tenant, of_draft_model)):
                self._send(Answer(question_id, self._scheduler.caches[of_draft_model].use_of(tenant)))
            case Ask(question_id, MeasureMemory(num_threads)):
                self._send(Answer(question_id, self._runner.measure_memory(num_threads)))
            case Ask(question_id, Withdraw(job_id)):
                answer = Answer(question_id, self._scheduler.withdraw(job_id))
                self._report()
                self._send(answer)
            case Ask(question_id, Erase(selection)):
                erasures = self._scheduler.erase(selection)
                threading.Thread(target=self._answer_when_erased, args=(question_id, erasures), daemon=True).start()
            case _ if callable(message):
                message()

    def _submit(self, job_id: int, job: Job) -> None:
        grammar = self._runner.compile_grammar(job) if job.grammar else None
        self._scheduler.submit(job_id, job, grammar)
        if grammar:
            grammar.add_done_callback(lambda done: self._inbox.put(partial(self._check_grammar, job_id, done)))

    def _check_grammar(self, job_id: int, grammar: Future[Matcher]) -> None:
        if error := grammar.exception():
            self._scheduler.fail(Failed(job_id, "grammar", first_line(error)))

    def _answer_when_erased(self, question_id: int, erasures: list[Future[None]]) -> None:
        failures = [first_line(error) for erasure in erasures if (error := erasure.exception())]
        self._inbox.put(lambda: self._send(Answer(question_id, failures[0] if failures else None)))
