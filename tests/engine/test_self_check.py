"""What the check before serving catches, and what it remembers."""

import itertools
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from preheat.engine import loading
from preheat.engine.budget import PrefillBudget
from preheat.engine.fallback import Fallback
from preheat.engine.heartbeat import LEAST_SECONDS, StepDeadline
from preheat.engine.memory_claims import claim_memory
from preheat.engine.messages import CacheConfig, Starting, WorkerConfig
from preheat.engine.process import Ending
from preheat.engine.step import Step
from preheat_model import host
from preheat_model.backends.cpu.backend import CpuBackend
from preheat_model.backends.mover import KvMover
from preheat_model.backends.reference import TorchBackend
from preheat_model.batch import Chunk
from preheat_model.check.comparison import Comparison
from preheat_model.checkpoint import Checkpoint
from preheat_model.errors import MismatchError
from preheat_model.families.registry import read_spec
from tests.support.checkpoints import random_model

GIB = 1 << 30


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    checkpoint = Checkpoint(tmp_path_factory.mktemp("model"))
    random_model("qwen3", head_dim=16).save_pretrained(checkpoint.folder)
    model = read_spec(checkpoint.read_json("config.json"))
    cache = CacheConfig(device_bytes=1 << 20)
    return WorkerConfig(checkpoint=checkpoint, model=model, max_context=1024, device="cpu", threads=1, cache=cache)


@pytest.fixture(autouse=True)
def _own_cache_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "cache_folder", lambda: tmp_path)


def comparisons_of(config):
    told = []
    try:
        loading.load(config, print, told.append)
    except MismatchError:
        assert not all(each.passed for each in told if isinstance(each, Comparison))
    return [each for each in told if isinstance(each, Comparison)]


def failures_of(config):
    return [each.name for each in comparisons_of(config) if not each.passed]


def test_a_pass_is_remembered_for_one_model_path_and_stack(config, monkeypatch):
    assert len(comparisons_of(config)) == 6
    assert comparisons_of(config) == []
    for changes in ({"quantize": "int8"}, {"plain_torch": True}, {"random_weights": True}, {"always_checks": True}):
        assert [each.passed for each in comparisons_of(replace(config, **changes))] == [True] * 6
    monkeypatch.setattr(torch, "__version__", "2.99.0")
    assert len(comparisons_of(config)) == 6


def test_int8_kv_passes_unless_it_is_read_wrongly(config, monkeypatch):
    config = replace(config, quantize_kv="int8", plain_torch=True, always_checks=True)
    assert [each.passed for each in comparisons_of(config)] == [True] * 6
    backend = loading.backend_for(config)
    monkeypatch.setattr(backend, "_change_basis", lambda heads: heads)
    monkeypatch.setattr(loading, "backend_for", lambda _: backend)
    assert failures_of(config)


@pytest.mark.parametrize(("max_context", "num_pages"), [(1, 100), (17, 100), (1024, 4), (1024, 11)])
def test_a_small_pool_or_context_gets_a_smaller_check(config, max_context, num_pages):
    cache = CacheConfig(device_bytes=num_pages * 16 * config.model.kv_bytes_per_token(2))
    assert all(each.passed for each in comparisons_of(replace(config, max_context=max_context, cache=cache)))
    assert len(comparisons_of(config)) == 6


def shares_a_prefix(batch):
    return len(batch.page_table) > 1 and (batch.page_table[:, 0] == batch.page_table[0, 0]).all()


@pytest.mark.parametrize(
    ("strikes", "error", "caught_by"),
    [
        (lambda batch, _: len(batch.positions) > 100, 1, "Prefill"),
        (lambda batch, _: len(batch.page_table) == 5, 1, "Decoding"),
        (lambda batch, _: len(batch.page_table) == 5, torch.nan, "Decoding"),
        (lambda batch, _: shares_a_prefix(batch), 1, "A shared prefix"),
        (lambda batch, _: len(batch.positions) == 3 > len(batch.page_table), 1, "Prompts"),
        (lambda _, call: call == 5, 1e-5, "Decoding"),
    ],
    ids=["long steps", "five streams", "NaN", "sharing", "three tokens", "a small race"],
)
def test_one_wrong_logit_in_one_kind_of_step_is_caught_at_every_start(config, monkeypatch, strikes, error, caught_by):
    run = CpuBackend.run

    def faulty_run(backend, compute, batch, token_ids):
        logits = run(backend, compute, batch, token_ids)
        if strikes(batch, next(calls)):
            logits[-1, -1] += error
        return logits

    monkeypatch.setattr(CpuBackend, "run", faulty_run)
    for _ in range(2):
        calls = itertools.count()
        (failure,) = failures_of(config)
        assert failure.startswith(caught_by)


def test_a_page_that_changes_on_its_trip_is_caught(config, monkeypatch):
    write = KvMover.write_pages
    monkeypatch.setattr(KvMover, "write_pages", lambda mover, pages, kv: write(mover, pages, [each ^ 1 for each in kv]))
    assert failures_of(config) == ["Pages through the ram tier", "Pages through the disk tier"]


def test_only_the_cpu_kernels_keep_their_kv_through_an_upgrade(config, monkeypatch):
    backends = [CpuBackend(config.model, 1), TorchBackend(config.model, torch.device("cpu"), torch.float32)]
    before = [loading.model_key(backend, b"") for backend in backends]
    monkeypatch.setattr(torch, "__version__", "2.99.0")
    assert [loading.model_key(backend, b"") == key for backend, key in zip(backends, before, strict=True)] == [
        True,
        False,
    ]


def test_a_path_that_has_served_is_taken_again_if_the_next_cannot_load(config):
    started = Starting("cpu", False, {}, [])
    for had_served in (True, False):
        fallback = Fallback(config)
        assert not fallback.after(Ending("killed", ""), started, had_served=had_served)
        assert fallback.after(Ending("hang", "hung"), started, had_served=had_served)
        assert not fallback.after(Ending("hang", "hung"), started._replace(path="torch"), had_served=had_served)
        assert fallback.step_back_up() == had_served
        assert fallback.config.plain_torch != had_served


def test_the_deadline_follows_the_measured_rate():
    deadlines, budget = [], PrefillBudget(attention_break_even=1e9)
    deadline = StepDeadline(deadlines.append, budget, least_step_seconds=0.01)
    budget.observe(work=100, seconds=1)
    for num_tokens in (10, 1000, 1000, 10, 10):
        deadline.expect(Step(chunks=[Chunk(0, num_tokens, [])]))
    assert [each.seconds for each in deadlines] == pytest.approx([LEAST_SECONDS, 400, LEAST_SECONDS], rel=1e-3)


def test_workers_of_one_host_do_not_claim_the_same_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "cache_folder", lambda: tmp_path / "preheat")
    monkeypatch.setattr(host, "free_memory", lambda: 64 * GIB)
    code = f"from preheat.engine.memory_claims import *; print(claim_memory({32 * GIB}), flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], env={"XDG_CACHE_HOME": str(tmp_path)}, **pipes) as other:
        other.stdout.readline()
        assert claim_memory(None) == pytest.approx(8 * GIB, rel=0.01)
        other.communicate(b"\n")
    assert claim_memory(None) == 16 * GIB
    assert claim_memory(None, num_gpus=8) == 4 * GIB
