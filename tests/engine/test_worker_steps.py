"""Loading and stepping with a real decoder, in this process."""

import asyncio
from array import array
from dataclasses import replace

import psutil
import pytest

from preheat.engine import loading
from preheat.engine.client import Engine
from preheat.engine.loop import StepLoop
from preheat.engine.messages import Job, Submit, Token, WorkerConfig
from preheat.errors import UnavailableError
from preheat_model import host
from preheat_model.checkpoint import Checkpoint
from preheat_model.config import ModelConfig
from preheat_model.errors import LoadError
from preheat_model.sampling.params import SamplingParams
from tests.support.checkpoints import random_model


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    checkpoint = Checkpoint(tmp_path_factory.mktemp("model"))
    random_model("llama").save_pretrained(checkpoint.folder)
    model = ModelConfig.parse(checkpoint.read_json("config.json"))
    return WorkerConfig(checkpoint=checkpoint, model=model, max_context=1024, device="cpu", pool_bytes=1 << 20)


def generate(config, *, overlap):
    runner, scheduler, _ = loading.load(config)
    assert not scheduler.pool.index.nodes  # the warm-up publishes nothing
    runner.is_asynchronous = overlap
    loop, outputs = StepLoop(scheduler, runner), {}
    for job_id in range(5):
        sampling = SamplingParams(seed=job_id, top_p=0.9, top_logprobs=2)
        fields = {"num_choices": 2, "stop_token_ids": frozenset(range(6)), "sampling": sampling}
        loop.obey(Submit(job_id, Job(prompt=array("i", range(10, 20 + 17 * job_id)), max_tokens=40, **fields)))
    while not loop.is_idle:
        for event in loop.turn().events:
            if isinstance(event, Token):
                outputs.setdefault(event[:2], []).append(event)
    return outputs


def test_overlap_and_preemption_change_no_bit(config):
    expected = generate(config, overlap=False)
    assert {tokens[-1].finish_reason for tokens in expected.values()} == {"stop", "length"}
    assert generate(config, overlap=True) == expected
    assert generate(replace(config, pool_bytes=10 * 4096), overlap=True) == expected


def test_the_pool_is_a_quarter_of_free_memory_and_committed_lazily(config, monkeypatch):
    monkeypatch.setattr(host, "free_memory", lambda: 8 << 30)
    before = psutil.Process().memory_info().rss
    runner, _, ready = loading.load(replace(config, pool_bytes=None))
    assert ready.pool_tokens * ready.bytes_per_token == 2 << 30
    assert psutil.Process().memory_info().rss - before < 1 << 30
    del runner


def test_too_little_memory(config, monkeypatch):
    monkeypatch.setattr(host, "free_memory", lambda: 50_000)
    with pytest.raises(LoadError, match=r"for the model's weights: [\d.]+ KiB needed, 48.8 KiB free"):
        loading.load(config)


def test_an_exception_in_the_loop_fails_its_jobs_and_the_engine_recovers(config):
    def job(token_id):
        return Job(prompt=array("i", [token_id]), max_tokens=1, sampling=SamplingParams())

    async def scenario():
        engine = Engine(config, max_jobs=4)
        await engine.spawn()
        await engine.wait_until_ready()
        supervisor = asyncio.create_task(engine.supervise())
        try:
            with pytest.raises(UnavailableError):
                await engine.submit(job(10**6)).next_events()
            assert engine.state == "restarting"
            while engine.state != "ready":  # noqa: ASYNC110
                await asyncio.sleep(0.05)
            assert (await engine.submit(job(1)).next_events())[-1].finish_reason == "length"
        finally:
            supervisor.cancel()
            await engine.stop()

    asyncio.run(asyncio.wait_for(scenario(), 120))
