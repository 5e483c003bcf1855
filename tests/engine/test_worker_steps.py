"""Loading and stepping with a real decoder, in this process."""

import asyncio
import signal
from array import array
from dataclasses import replace
from queue import SimpleQueue

import numpy as np
import psutil
import pytest

from preheat.engine import loading
from preheat.engine.client import Engine
from preheat.engine.messages import CacheConfig, Job, Submit, Token, WorkerConfig
from preheat.errors import UnavailableError
from preheat_model import host
from preheat_model.checkpoint import Checkpoint
from preheat_model.errors import LoadError
from preheat_model.families.registry import read_spec
from preheat_model.sampling.params import SamplingParams
from tests.support.checkpoints import random_model
from tests.support.worker import events_in, run_until_idle


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    checkpoint = Checkpoint(tmp_path_factory.mktemp("model"))
    random_model("llama").save_pretrained(checkpoint.folder)
    model = read_spec(checkpoint.read_json("config.json"))
    return WorkerConfig(
        checkpoint=checkpoint, model=model, max_context=1024, device="cpu", cache=CacheConfig(device_bytes=1 << 20)
    )


def generate(config, *, overlap):
    inbox, outputs = SimpleQueue(), {}
    runner, scheduler, _ = loading.load(config, inbox.put)
    assert not scheduler.pool.index.nodes  # the warm-up publishes nothing
    if overlap:  # the CPU back end then takes its inputs as an asynchronous one does
        backend, run = runner._decoder.backend, runner._decoder.backend.run
        backend.run = lambda compute, batch, ids: run(
            compute, batch, np.array([backend.drawn[~i] if i < 0 else i for i in ids])
        )
        runner.is_asynchronous = True
    for job_id in range(5):
        sampling = SamplingParams(
            seed=job_id, top_p=0.9, top_logprobs=2, repetition_penalty=1 + job_id % 2, frequency_penalty=job_id % 3
        )
        fields = {"num_choices": 2, "stop_token_ids": frozenset(range(6)), "sampling": sampling}
        inbox.put(Submit({job_id: Job(prompt=array("i", range(10, 20 + 17 * job_id)), max_tokens=40, **fields)}))
    reports = run_until_idle(runner, scheduler, inbox)
    for event in events_in(reports, Token):
        outputs.setdefault(event[:2], []).append(event)
    return outputs


def test_overlap_and_preemption_change_no_bit(config):
    expected = generate(config, overlap=False)
    assert {tokens[-1].finish_reason for tokens in expected.values()} == {"stop", "length"}
    assert generate(config, overlap=True) == expected
    for ram_bytes in (0, 1 << 20):
        small = CacheConfig(device_bytes=10 * 4096, ram_bytes=ram_bytes)
        assert generate(replace(config, cache=small), overlap=True) == expected


def test_the_pool_is_a_quarter_of_free_memory_and_committed_lazily(config, monkeypatch, tmp_path):
    monkeypatch.setattr(host, "cache_folder", lambda: tmp_path)  # where no other worker has claimed memory
    monkeypatch.setattr(host, "free_memory", lambda: 8 << 30)
    before = psutil.Process().memory_info().rss
    runner, _, ready = loading.load(replace(config, cache=CacheConfig()), print)
    assert ready.capacity_tokens["device"] * ready.bytes_per_token == 2 << 30
    assert psutil.Process().memory_info().rss - before < 1 << 30
    del runner


def test_too_little_memory(config, monkeypatch):
    monkeypatch.setattr(host, "free_memory", lambda: 50_000)
    with pytest.raises(LoadError, match=r"for the model's weights: [\d.]+ KiB needed, 48.8 KiB free"):
        loading.load(config, print)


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


def test_a_real_job_interrupts_a_background_job(config):
    async def scenario():
        engine = Engine(config, max_jobs=1)
        await engine.spawn()
        await engine.wait_until_ready()
        supervisor = asyncio.create_task(engine.supervise())
        engine._worker._process.send_signal(signal.SIGSTOP)  # so that it cannot finish the first before the second
        background = engine.submit(Job(prompt=array("i", [1] * 1000), max_tokens=0, is_background=True))
        real = engine.submit(Job(prompt=array("i", [2]), max_tokens=1))
        engine._worker._process.send_signal(signal.SIGCONT)
        with pytest.raises(UnavailableError):
            await background.next_events()
        await real.next_events()
        supervisor.cancel()
        await engine.stop()
        return engine.counts["preheated_tokens"]

    assert asyncio.run(asyncio.wait_for(scenario(), 120)) < 100
