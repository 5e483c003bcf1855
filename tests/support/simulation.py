"""The real scheduler, pool and loop around a stand-in for the model.

The stand-in keeps in each KV slot a digest of the scope and of all tokens up to there, and checks every slot
that a sequence reads. So a page that is wrongly shared, stale or overwritten shows at once.
"""

from array import array
from collections import defaultdict
from itertools import accumulate
from types import SimpleNamespace

from preheat.cache.keys import Scope
from preheat.cache.pool import PagePool
from preheat.engine.budget import PrefillBudget
from preheat.engine.loop import StepLoop
from preheat.engine.messages import Admitted, Cancel, Failed, Job, Submit, Token
from preheat.engine.scheduler import Limits, Scheduler
from preheat_model.batch import PAGE_SIZE
from preheat_model.sampling.params import Sample, SamplingParams

VOCAB, STOP, POISON = 4, 3, 99


def digests(scope, token_ids):
    return list(accumulate(token_ids, lambda state, token: hash((state, token)), initial=len(repr(scope))))[1:]


def next_token(digest, choice):
    """Mostly the same for all choices, so that they also compute equal pages side by side."""
    value = hash((digest, choice * (digest % 8 == 0))) % 61
    return STOP if value == 0 else value % STOP


def expected_output(job, choice):
    token_ids = list(job.prompt)
    for _ in range(job.max_tokens):
        token_ids.append(next_token(digests(job.scope, token_ids)[-1], choice))
        if token_ids[-1] in job.stop_token_ids:
            break
    return token_ids[len(job.prompt) :]


class CheckingRunner:
    def __init__(self, is_asynchronous):
        self.is_asynchronous = is_asynchronous
        self.kv = defaultdict(lambda: [None] * PAGE_SIZE)
        self.steps, self._last = [], []

    def launch(self, step):
        self.steps.append(step)
        for source, target in step.copies:
            self.kv[target] = list(self.kv[source])
        inputs, samples = list(step.token_ids), []
        for place, row in step.carried:
            inputs[place] = self._last[row].token_id
        written = set()
        for sequence, chunk, draw in zip(step.sequences, step.chunks, step.draws, strict=True):
            assert not draw.params.needs_history or len(draw.history) == draw.position
            token_ids = [*sequence.token_ids[: chunk.start], *inputs[: chunk.stop - chunk.start]]
            del inputs[: chunk.stop - chunk.start]
            wanted = digests(sequence.job.scope, token_ids)
            for position, digest in enumerate(wanted):
                page, offset = chunk.pages[position // PAGE_SIZE], position % PAGE_SIZE
                if position < chunk.start:
                    assert self.kv[page][offset] == digest
                else:
                    assert (page, offset) not in written
                    written.add((page, offset))
                    self.kv[page][offset] = digest
            samples.append(Sample(next_token(wanted[-1], draw.choice), is_finite=POISON not in token_ids))
        self._last = samples
        return SimpleNamespace(read=lambda: samples)


class FixedRate(PrefillBudget):
    def observe(self, work, seconds):
        """Learns nothing, so that runs repeat."""


class Simulation:
    def __init__(self, num_pages=64, *, overlap=False, max_sequences=8):
        self.pool, self.runner = PagePool(num_pages), CheckingRunner(overlap)
        self.scheduler = Scheduler(self.pool, FixedRate(1e6), Limits(max_sequences, 64), b"model")
        self.loop = StepLoop(self.scheduler, self.runner)
        self.jobs, self.cached, self.outputs = [], {}, defaultdict(list)
        self.finished, self.failed = set(), set()
        self.num_computed_tokens = self.num_preemptions = 0

    def submit(self, prompt, max_tokens=4, *, n=1, scope=Scope(), stops=(), penalty=0):
        sampling = SamplingParams(presence_penalty=penalty)
        fields = {"num_choices": n, "scope": scope, "stop_token_ids": frozenset(stops)}
        self.jobs.append(Job(prompt=array("i", prompt), max_tokens=max_tokens, sampling=sampling, **fields))
        self.loop.obey(Submit(len(self.jobs) - 1, self.jobs[-1]))
        return len(self.jobs) - 1

    def cancel(self, job_id, choice=None):
        self.loop.obey(Cancel(job_id, choice))

    def step(self):
        report = self.loop.turn()
        self.num_computed_tokens += report.num_computed_tokens
        self.num_preemptions += report.num_preemptions
        for event in report.events:
            match event:
                case Admitted(job_id, cached_tokens):
                    assert job_id not in self.cached
                    self.cached[job_id] = cached_tokens
                case Token(job_id, choice, token_id, _, finish_reason):
                    assert job_id in self.cached
                    assert (job_id, choice) not in self.finished
                    self.outputs[job_id, choice].append(token_id)
                    if finish_reason:
                        self.finished.add((job_id, choice))
                case Failed(job_id):
                    self.failed.add(job_id)
        self.pool.check_integrity([sequence.lease for sequence in self.scheduler.running])

    def drain(self):
        for _ in range(20_000):
            if self.loop.is_idle:
                return
            self.step()
        raise AssertionError("the scheduler is stuck")

    def run(self, prompt, max_tokens=4, **options):
        """The cached tokens of a job that runs alone."""
        job_id = self.submit(prompt, max_tokens, **options)
        self.drain()
        return self.cached[job_id]
