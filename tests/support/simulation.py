"""The real scheduler, pool and loop around a stand-in for the model.

The stand-in keeps in each KV slot a digest of the scope and of all tokens up to there, and checks every slot
that a sequence reads. So a page that is wrongly shared, stale or overwritten shows at once.
"""

import math
import random
import threading
import time
from array import array
from collections import Counter, defaultdict
from itertools import accumulate
from queue import SimpleQueue
from types import SimpleNamespace

import numpy as np

from preheat.cache.index import PrefixIndex
from preheat.cache.keys import Scope
from preheat.cache.pool import PagePool
from preheat.cache.prefix_cache import PrefixCache
from preheat.cache.stores.disk import DiskStore
from preheat.cache.stores.ram import RamStore
from preheat.cache.tier import Tier
from preheat.engine.budget import PrefillBudget
from preheat.engine.drafts.costs import StepCosts
from preheat.engine.drafts.drafter import Drafter
from preheat.engine.loop import StepLoop
from preheat.engine.messages import Admitted, Answer, Ask, Cancel, Failed, Job, Scored, Submit, Token
from preheat.engine.scheduler import Limits, Scheduler
from preheat_model.batch import PAGE_SIZE
from preheat_model.sampling.params import Dry, Logprobs, Sample, SamplingParams

VOCAB, STOP, POISON = 4, 3, 99


def text(length, seed=0):
    return [100 + seed, *random.Random(seed).choices(range(10, 90), k=length - 1)]


def digests(scope, token_ids):
    return list(
        accumulate(token_ids, lambda state, token: hash((state, token)), initial=int.from_bytes(scope.owner.key[:4]))
    )[1:]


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
    def __init__(self, is_asynchronous, max_logit_rows):
        self.is_asynchronous, self.max_logit_rows = is_asynchronous, max_logit_rows
        self.kv = defaultdict(lambda: [0] * PAGE_SIZE)
        self.steps, self._last = [], []
        self.may_load = threading.Event()
        self.may_load.set()

    # The runner's part

    def copy_pages(self, copies):
        for source, target in copies:
            self.kv[target] = list(self.kv[source])

    def launch(self, step):
        self.steps.append(step)
        inputs, samples = [each if each >= 0 else self._last[~each].token_id for each in step.token_ids], []
        written = set()
        draws = iter(step.draws)
        for sequence, chunk in zip(step.sequences, step.chunks, strict=True):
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
            for digest in wanted[-chunk.num_logits :]:
                draw = next(draws)
                assert not draw.params.needs_history or len(draw.history) >= draw.position
                scores = None if draw.forced is None else Logprobs(digest, [(draw.forced, 0)])
                samples.append(Sample(next_token(digest, draw.choice), POISON not in token_ids, scores))
        assert len(samples) == len(step.draws) <= self.max_logit_rows
        self._last = samples
        return SimpleNamespace(read=lambda: samples)

    # The mover's part

    page_bytes = PAGE_SIZE * 8

    def host_buffers(self, count):
        return np.zeros((count, self.page_bytes), np.uint8)

    def read_page(self, page, num_tokens, target):
        slots = self.kv[page]
        time.sleep(0)  # lets the scheduler's thread evict the page halfway
        target.view(np.int64)[:] = slots[:num_tokens] + [0] * (PAGE_SIZE - num_tokens)

    def begin_load(self):
        self.may_load.wait()

    def write_pages(self, pages, sources):
        for page, source in zip(pages, sources, strict=True):
            self.kv[page] = source.view(np.int64).tolist()


class FixedRate(PrefillBudget):
    def observe(self, work, seconds):
        """Learns nothing, so that runs repeat."""


class FreeDrafts(StepCosts):
    """Checks every guess, whatever the clock says."""

    def least_chance(self, num_streams):
        return 0

    def best_count(self, num_streams, chances):
        return len(chances)


def eager_drafter():
    drafter = Drafter()
    drafter.costs = FreeDrafts()
    return drafter


class Simulation:
    def __init__(self, num_pages=64, *, overlap=False, max_sequences=8, ram_pages=0, disk=None, **options):
        """`disk` is the `DiskSettings`, if there is to be a disk tier."""
        self.now, self.inbox, self.runner = time.time(), SimpleQueue(), CheckingRunner(overlap, max_sequences)
        index = PrefixIndex(options.get("model_key", b"model"), max_tombstones=options.get("max_tombstones", 1000))
        self.pool = PagePool(num_pages, index, self._tick)
        stores = [RamStore(ram_pages * self.runner.page_bytes, self.runner)] if ram_pages else []
        stores += [DiskStore(disk, index.model_key, self.runner)] if disk else []
        self.cache = PrefixCache(self.pool, tiers := [])
        if disk:
            self.cache.adopt(stores[-1].take_rows(), "disk")
        tiers += (
            Tier(store, index, self.runner, self.inbox.put, options.get("write_rate", math.inf)) for store in stores
        )
        limits = Limits(max_sequences, 64, options.get("min_tokens", 0))
        self.scheduler = Scheduler(
            self.cache, FixedRate(1e6), limits, eager_drafter() if options.get("drafts") else None
        )
        self.loop = StepLoop(self.scheduler, self.runner, self.inbox, self._receive)
        self.reuses, self.answers = {}, {}
        self.jobs, self.cached, self.outputs = [], {}, defaultdict(list)
        self.scores, self.counts = defaultdict(list), Counter()
        self.finished, self.failed = set(), set()
        self.num_computed_tokens = self.num_preemptions = 0

    def submit(self, prompt, max_tokens=4, *, n=1, scope=Scope(), stops=(), penalty=0, **fields):
        sampling = SamplingParams(dry=Dry(1) if penalty else None)
        fields |= {"num_choices": n, "scope": scope, "stop_token_ids": frozenset(stops)}
        self.jobs.append(Job(prompt=array("i", prompt), max_tokens=max_tokens, sampling=sampling, **fields))
        self.tell(Submit({len(self.jobs) - 1: self.jobs[-1]}))
        return len(self.jobs) - 1

    def cancel(self, job_id, choice=None):
        self.tell(Cancel(job_id, choice))

    def tell(self, message):
        self.inbox.put(message)
        self.loop.take_messages(wait_seconds=0)

    def ask(self, question):
        self.tell(Ask(question_id := len(self.answers), question))
        while question_id not in self.answers:
            self.loop.take_messages(wait_seconds=1)
        return self.answers[question_id]

    def flush(self):
        """Wait until the tiers have dealt with all that they were offered."""
        for tier in self.cache.tiers:
            tier.flush().result()
        self.loop.take_messages(wait_seconds=0)

    def close(self):
        self.inbox.put(None)
        self.loop.serve()

    def step(self):
        self.loop.take_messages(wait_seconds=0)
        did_work = self.loop.turn()
        self.pool.check_integrity([*(s.lease for s in self.scheduler.running), *self.scheduler.admission.abandoned])
        return did_work

    def _tick(self):
        self.now += 1e-4
        return self.now

    def _receive(self, report):
        if isinstance(report, Answer):
            self.answers[report.question_id] = report.value
            return
        self.num_computed_tokens += report.counts["computed_tokens"]
        self.num_preemptions += report.counts["preemptions"]
        self.counts.update(report.counts)
        for event in report.events:
            match event:
                case Admitted(job_id, reuse):
                    assert job_id not in self.cached
                    self.cached[job_id], self.reuses[job_id] = reuse.cached_tokens, reuse
                case Token(job_id, choice, token_id, _, finish_reason):
                    assert job_id in self.cached
                    assert (job_id, choice) not in self.finished
                    self.outputs[job_id, choice].append(token_id)
                    if finish_reason:
                        self.finished.add((job_id, choice))
                case Scored(job_id, logprobs):
                    assert not any(key[0] == job_id for key in self.outputs)
                    self.scores[job_id] += logprobs
                case Failed(job_id):
                    self.failed.add(job_id)

    def drain(self):
        for _ in range(5000):
            if not self.step():
                if not (
                    self.scheduler.running or self.scheduler.queue.num_waiting or self.scheduler.admission.abandoned
                ):
                    return
                self.loop.take_messages(wait_seconds=0.01)
        raise AssertionError("the scheduler is stuck")

    def run(self, prompt, max_tokens=4, **options):
        """The cached tokens of a job that runs alone."""
        job_id = self.submit(prompt, max_tokens, **options)
        self.drain()
        return self.cached[job_id]
