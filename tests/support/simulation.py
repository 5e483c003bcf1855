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
from itertools import accumulate, islice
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
from preheat.engine.drafts.draft_model import DraftModel
from preheat.engine.drafts.drafter import Drafter
from preheat.engine.drafts.model_cache import DraftCache
from preheat.engine.drafts.model_costs import Forecast, PassCosts
from preheat.engine.loop import StepLoop
from preheat.engine.messages import Admitted, Answer, Ask, Cancel, Failed, Job, Scored, Submit, Token
from preheat.engine.scheduler import Limits, Scheduler
from preheat_model.batch import PAGE_SIZE
from preheat_model.sampling.params import Dry, Guessed, Logprobs, Sample, SamplingParams

VOCAB, STOP, POISON = 4, 3, 99
DRAFT_POISON = 98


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
            self.check_and_store(chunk, wanted, written)
            for digest in wanted[-chunk.num_logits :]:
                draw = next(draws)
                assert not draw.params.needs_history or len(draw.history) >= draw.position
                scores = None if draw.forced is None else Logprobs(digest, [(draw.forced, 0)])
                samples.append(Sample(next_token(digest, draw.choice), POISON not in token_ids, scores))
        assert len(samples) == len(step.draws) <= self.max_logit_rows
        self._last = samples
        return SimpleNamespace(read=lambda: samples)

    def check_and_store(self, chunk, wanted, written):
        for position, digest in enumerate(wanted):
            page, offset = chunk.pages[position // PAGE_SIZE], position % PAGE_SIZE
            if position < chunk.start:
                assert self.kv[page][offset] == digest
            else:
                assert (page, offset) not in written
                written.add((page, offset))
                self.kv[page][offset] = digest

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


class CheckingDraftRunner(CheckingRunner):
    """A draft model that agrees with the stand-in four times in five, and whose KV is checked in the same way."""

    max_step_tokens, max_rows, max_context = 64, 6, 1000

    def __init__(self, is_asynchronous):
        super().__init__(is_asynchronous, self.max_rows)
        self.sequences = []
        self.num_tokens = 0

    def prefill(self, chunks, token_ids):
        return [is_finite for _, is_finite in self._forward(chunks, token_ids)]

    def guess(self, chunks, token_ids, draws):
        inputs = [each if each >= 0 else self._last[~each].token_id for each in token_ids]
        self._last = guesses = []
        for (digest, is_finite), chunk, draw in zip(self._forward(chunks, inputs), chunks, draws, strict=True):
            assert draw.position == chunk.stop == draw.num_accepted + len(draw.draft) + (draw.pending_row is not None)
            assert not draw.params.needs_history or draw.pending_row is None
            is_wrong = digest % 5 == 0
            confidence = (0.9, 0.3)[is_wrong] if is_finite else math.nan
            guesses.append(Guessed((next_token(digest, draw.choice) + is_wrong) % VOCAB, confidence))
        return lambda: guesses

    def _forward(self, chunks, inputs):
        assert 0 < len(chunks) <= self.max_rows
        assert len(inputs) == sum(chunk.stop - chunk.start for chunk in chunks) <= self.max_step_tokens
        self.num_tokens += len(inputs)
        inputs, written, results = iter(inputs), set(), []
        for chunk in chunks:
            assert chunk.start < chunk.stop <= self.max_context
            (sequence,) = (each for each in self.sequences if each.lease.pages is chunk.pages)
            token_ids = [*(sequence.token_ids + sequence.guesses)[: chunk.start]]
            token_ids += islice(inputs, chunk.stop - chunk.start)
            assert DRAFT_POISON not in token_ids[: min(chunk.start, sequence.num_computed_tokens)]
            wanted = [~digest for digest in digests(sequence.job.scope, token_ids)]  # unlike the target's KV
            self.check_and_store(chunk, wanted, written)
            results.append((~wanted[-1], DRAFT_POISON not in token_ids))
        return results


class FixedRate(PrefillBudget):
    def observe(self, work, seconds):
        """Learns nothing, so that runs repeat."""


class FreeDrafts(StepCosts):
    """Checks every guess, whatever the clock says."""

    def least_chance(self, num_streams):
        return 0

    def best_count(self, num_streams, chances):
        return len(chances)


class FreePasses(PassCosts):
    """Drafts for as long as a token has one chance in three, whatever the clock says."""

    def observe(self, num_streams, pass_seconds):
        pass

    def forecast(self, num_streams, num_drafting, acceptance, max_tokens):
        return Forecast(1, 2, 1 / 6, [0] * (max_tokens + 1))


def eager_drafter():
    drafter = Drafter()
    drafter.costs = FreeDrafts()
    return drafter


class Simulation:
    def __init__(self, num_pages=64, *, overlap=False, max_sequences=8, ram_pages=0, disk=None, **options):
        """`disk` is the `DiskSettings`, if there is to be a disk tier."""
        self.now, self.inbox, self.runner = time.time(), SimpleQueue(), CheckingRunner(overlap, max_sequences)
        tiers = {"ram_pages": ram_pages, "disk": disk} | options
        self.cache = self._open_cache(self.runner, num_pages, options.get("model_key", b"model"), tiers)
        self.pool = self.cache.pool
        drafter = eager_drafter() if options.get("drafts") or options.get("draft_model") else None
        if options.get("draft_model"):
            self.draft_runner = runner = CheckingDraftRunner(overlap)
            kv = DraftCache(self._open_cache(runner, num_pages, b"draft", tiers), FixedRate(1e6), runner.copy_pages)
            runner.sequences = kv.running
            drafter.model = DraftModel(runner, kv, FreePasses(drafter.costs, 0.1), uses_idle_time=True)
        limits = Limits(max_sequences, 64, options.get("min_tokens", 0))
        self.scheduler = Scheduler(self.cache, FixedRate(1e6), limits, drafter)
        self.loop = StepLoop(self.scheduler, self.runner, self.inbox, self._receive)
        self.reuses, self.answers = {}, {}
        self.jobs, self.cached, self.outputs = [], {}, defaultdict(list)
        self.scores, self.counts = defaultdict(list), Counter()
        self.finished, self.failed = set(), set()
        self.num_computed_tokens = self.num_preemptions = 0

    def _open_cache(self, mover, num_pages, model_key, options):
        index = PrefixIndex(model_key, max_tombstones=options.get("max_tombstones", 1000))
        stores = [RamStore(options["ram_pages"] * mover.page_bytes, mover)] if options["ram_pages"] else []
        cache = PrefixCache(PagePool(num_pages, index, self._tick), tiers := [])
        if options["disk"]:
            stores.append(DiskStore(options["disk"], model_key, mover))
            cache.adopt(stores[-1].take_rows(), "disk")
        tiers += (Tier(store, index, mover, self.inbox.put, options.get("write_rate", math.inf)) for store in stores)
        return cache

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
        for cache in self.scheduler.caches:
            for tier in cache.tiers:
                tier.flush().result()
        self.loop.take_messages(wait_seconds=0)

    def close(self):
        self.inbox.put(None)
        self.loop.serve()

    def step(self):
        self.loop.take_messages(wait_seconds=0)
        did_work = self.loop.turn()
        self.pool.check_integrity([*(s.lease for s in self.scheduler.running), *self.scheduler.admission.abandoned])
        if model := self.scheduler.draft_model:
            model.kv.cache.pool.check_integrity([*(s.lease for s in model.kv.running), *model.kv.admission.abandoned])
        return did_work

    def idle(self):
        """Give the draft model all the idle time that it wants."""
        model = self.scheduler.draft_model
        while model.backlog or model.kv.admission.abandoned:
            self.loop.take_messages(wait_seconds=0 if model.use_idle_time() else 0.01)
        self.step()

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
