"""Tiny pairs of a target and a draft model, and a worker in which every draft is the draft model's."""

from collections import Counter, defaultdict
from queue import SimpleQueue

import numpy as np
import torch

from preheat.engine import loading
from preheat.engine.messages import CacheConfig, DraftModelConfig, Job, Scored, Submit, Token, WorkerConfig
from preheat_model.checkpoint import Checkpoint
from preheat_model.families.registry import read_spec
from tests.support.checkpoints import random_model
from tests.support.simulation import FreeDrafts, FreePasses
from tests.support.worker import events_in, run_until_idle


def tiny_pair(folder, vocab_size, draft_vocab_size, **overrides):
    """The draft model is the target, with its vocabulary cut or padded."""
    model = random_model("llama", vocab_size=vocab_size, **overrides)
    model.save_pretrained(folder / "target")
    model.resize_token_embeddings(draft_vocab_size, mean_resizing=False)
    model.save_pretrained(folder / "draft")
    target, draft = (Checkpoint(folder / name) for name in ("target", "draft"))
    return WorkerConfig(
        checkpoint=target,
        model=read_spec(target.read_json("config.json")),
        draft_model=DraftModelConfig(draft, read_spec(draft.read_json("config.json"))),
        max_context=128,
        device="cpu",
        threads=1,
        cache=CacheConfig(device_bytes=1 << 20),
    )


class EagerWorker:
    """It drafts whatever the clock says."""

    def __init__(self, config):
        self.inbox = SimpleQueue()
        self.runner, self.scheduler, self.ready = loading.load(config, self.inbox.put)
        if model := self.scheduler.draft_model:
            drafter = self.scheduler._drafter
            drafter.costs = FreeDrafts()
            drafter._look_up = lambda streams: {}
            model.costs = FreePasses(drafter.costs, 0.1)

    def generate(self, jobs):
        """The tokens of each choice. `counts` then has what these jobs added."""
        self.inbox.put(Submit(dict(enumerate(jobs))))
        reports = run_until_idle(self.runner, self.scheduler, self.inbox)
        self.counts = sum((Counter(report.counts) for report in reports), Counter())
        outputs = defaultdict(list)
        for event in events_in(reports, Token):
            outputs[event.job_id, event.choice].append(event)
        return outputs

    def score(self, token_ids):
        """The logprobs of all tokens but the first."""
        self.inbox.put(Submit({0: Job(prompt=token_ids, max_tokens=0, prompt_logprobs=0)}))
        reports = run_until_idle(self.runner, self.scheduler, self.inbox)
        return [logprobs for event in events_in(reports, Scored) for logprobs in event.logprobs]


def overlapped(worker):
    """Makes the CPU back ends take their inputs as an asynchronous one does."""
    draft_runner = worker.scheduler.draft_model._runner
    draft_runner._decoder.backend.drawn = torch.zeros_like(worker.runner.sampler.drawn)
    for runner in (worker.runner, draft_runner):
        runner.is_asynchronous = True
        _read_drawn_tokens(runner._decoder.backend)
    return worker


def _read_drawn_tokens(backend):
    run = backend.run
    backend.run = lambda compute, batch, ids: run(
        compute, batch, np.array([backend.drawn[~each] if each < 0 else each for each in ids])
    )
