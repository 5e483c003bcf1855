"""Every family passes the check before serving, and keeps the cache's promise across a restart."""

from array import array
from queue import SimpleQueue

import pytest

from preheat.engine import loading
from preheat.engine.messages import Admitted, CacheConfig, Job, Submit, Token, WorkerConfig
from preheat_model.checkpoint import Checkpoint
from preheat_model.families.registry import read_spec
from preheat_model.sampling.params import SamplingParams
from tests.support.families import FAMILIES, save_family
from tests.support.steps import random_sequences
from tests.support.worker import events_in, run_until_idle

PROMPT = array("i", random_sequences([203])[0].tolist())


@pytest.mark.parametrize("family", FAMILIES)
def test_the_same_bits_cold_warm_and_from_disk(family, tmp_path):
    save_family(family, tmp_path)
    checkpoint = Checkpoint(tmp_path)
    spec = read_spec(checkpoint.read_json("config.json"))
    cache = CacheConfig(device_bytes=4 << 20, data_dir=tmp_path / "data")
    config = WorkerConfig(checkpoint=checkpoint, model=spec, max_context=1024, device="cpu", threads=1, cache=cache)
    job = Job(prompt=PROMPT, max_tokens=20, sampling=SamplingParams(top_logprobs=3))
    hits, answers = [], []
    for num_requests in (2, 1):
        inbox = SimpleQueue()
        runner, scheduler, _ = loading.load(config, inbox.put)
        for _ in range(num_requests):
            inbox.put(Submit({0: job}))
            reports = run_until_idle(runner, scheduler, inbox)
            hits.append(events_in(reports, Admitted)[0].reuse.cached_tokens)
            answers.append([(token.token_id, token.logprobs) for token in events_in(reports, Token)])
        scheduler.cache.close(5)
    assert hits == [0, len(PROMPT) - 1, len(PROMPT) - 1]
    assert answers[0] == answers[1] == answers[2]
