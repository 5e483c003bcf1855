"""A draft model around the stand-in model: its cache, and the choice of when it runs."""

import time
from array import array

import pytest

from preheat.cache.keys import Retention, Scope, Selection
from preheat.cache.stores.disk import DiskSettings
from preheat.engine.drafts.costs import StepCosts
from preheat.engine.drafts.model_costs import PassCosts
from preheat.engine.messages import Erase, Job, Pause
from tests.support.simulation import DRAFT_POISON, Simulation, expected_output, text

PROMPT = text(100)


@pytest.fixture(params=[False, True], ids=["in turn", "overlapped"])
def overlap(request):
    return request.param


def world_with_draft_model(overlap, num_pages=64, **options):
    world = Simulation(num_pages, overlap=overlap, draft_model=True, **options)
    world.scheduler._drafter._look_up = lambda streams: {}  # so that every draft is the model's
    return world


def computed_for(world, prompt, max_tokens=40, **options):
    """The tokens of a job's prompt and reply whose KV the draft model computes, with the idle time after it."""
    before = world.counts["draft_model_computed_tokens"]
    world.run(prompt, max_tokens, **options)
    world.idle()
    job = world.jobs[-1]
    for choice in range(job.num_choices):
        assert world.outputs[len(world.jobs) - 1, choice] == expected_output(job, choice)
    return world.counts["draft_model_computed_tokens"] - before


def test_it_saves_steps_and_computes_each_token_once(overlap):
    world = world_with_draft_model(overlap)
    assert computed_for(world, PROMPT, 200) == len(PROMPT) + 199 == world.num_computed_tokens
    assert len(world.runner.steps) < 100
    assert world.counts["draft_model_accepted_tokens"] == world.counts["accepted_draft_tokens"] > 100
    assert world.counts["draft_model_drafted_tokens"] == world.counts["drafted_tokens"]


def test_the_first_token_does_not_wait_for_it(overlap):
    world = world_with_draft_model(overlap)
    world.submit(PROMPT, 40)
    while not world.outputs:
        world.step()
    assert world.draft_runner.num_tokens == 0


def test_a_repeat_a_next_turn_and_a_restart_are_hits(overlap, tmp_path):
    disk = DiskSettings(tmp_path, 1 << 20, 3600)
    world = world_with_draft_model(overlap, disk=disk)
    computed_for(world, PROMPT)
    assert computed_for(world, PROMPT) <= 39
    assert world.counts["draft_model_cached_tokens"] == len(PROMPT)
    history = PROMPT + world.outputs[0, 0] + text(10, 1)
    assert computed_for(world, history) == 11 + 39
    world.close()
    assert computed_for(world_with_draft_model(overlap, disk=disk), history) <= 39


def test_the_target_models_stored_kv_serves_with_or_without_it(overlap, tmp_path):
    for draft_model, cached in ((False, 0), (True, 99), (False, 99)):
        world = Simulation(overlap=overlap, draft_model=draft_model, disk=DiskSettings(tmp_path, 1 << 20, 3600))
        assert world.run(PROMPT, 20) == cached
        world.close()


def test_choices_share_its_prompt(overlap):
    assert computed_for(world_with_draft_model(overlap), PROMPT, n=3) < len(PROMPT) + 3 * 40


def test_scopes_erasure_and_expiry_hold_for_its_kv(overlap, tmp_path):
    world = world_with_draft_model(overlap, disk=DiskSettings(tmp_path, 1 << 20, 3600))
    cold = len(PROMPT) + 39
    for scope in (Scope(), Scope(salt="x"), Scope("other")):
        assert computed_for(world, PROMPT, scope=scope) == cold
    world.flush()
    world.run(text(50, 1), 1)  # This leaves work for idle time, which the erasure must drop.
    world.ask(Erase(Selection.of("", None)))
    world.idle()
    world.flush()
    draft_cache = world.scheduler.caches[1]
    assert [use.tenant for use in draft_cache.tiers[0].store.folder.catalog.use_by_tenant(0)] == ["other"]
    assert [owner.tenant for owner in draft_cache.index.roots] == ["other"]
    world.now += 8 * 24 * 3600
    assert computed_for(world, PROMPT, scope=Scope("other")) > len(PROMPT)


@pytest.mark.parametrize("num_steps", [1, 12])
def test_it_keeps_nothing_of_a_job_that_opted_out_or_was_erased(overlap, num_steps):
    world = world_with_draft_model(overlap)
    world.submit(PROMPT, 60, scope=Scope("private", retention=Retention.NONE))
    world.submit(PROMPT, 60)
    for _ in range(num_steps):
        world.step()
    world.ask(Erase(Selection.of("", None)))
    world.drain()
    world.idle()
    assert world.counts["draft_model_accepted_tokens"]
    assert not world.scheduler.caches[1].index.nodes


def test_a_paused_job_holds_up_no_other(overlap):
    world = world_with_draft_model(overlap)
    paused = world.submit(PROMPT, 60)
    while not world.draft_runner.num_tokens:
        world.step()
    world.tell(Pause(paused, True))
    other = world.submit(PROMPT, 60)
    while (other, 0) not in world.finished:
        world.step()
    assert world.counts["draft_model_accepted_tokens"] > 20


def test_output_that_is_not_finite_and_a_short_context_only_end_the_drafts(overlap):
    world = world_with_draft_model(overlap)
    assert computed_for(world, [*text(50), DRAFT_POISON, *text(50)]) <= 50
    assert not world.counts["drafted_tokens"]
    world = world_with_draft_model(overlap)
    world.draft_runner.max_context = 120
    computed_for(world, PROMPT, 60)
    assert 0 < world.counts["accepted_draft_tokens"] <= 20


def test_a_prediction_comes_before_it(overlap):
    world = Simulation(overlap=overlap, draft_model=True)
    world.run(PROMPT, 60, prediction=array("i", expected_output(Job(prompt=PROMPT, max_tokens=60), 0)))
    assert world.counts["accepted_draft_tokens"] > 40 > 4 * world.counts["draft_model_accepted_tokens"]


# Seconds for a step of the target model, and for a pass of the draft model, by their tokens.
DEVICES = {
    "cpu": (lambda count: max(0.026 + 0.002 * count, 0.007 * count), lambda count: 0.003 + 0.0008 * count),
    "gpu": (lambda count: 0.0055 + 0.00001 * count, lambda count: 0.0007 + 0.000003 * count),
    "too large a draft model": (lambda count: 0.004 + 0.001 * count, lambda count: 0.008 + 0.002 * count),
}


def seconds_on(device, monkeypatch, world, prompts, max_tokens):
    """The time that the jobs take, with the real rule of costs, on a clock that only the models move."""
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def charge(owner, name, seconds_for):
        original = getattr(owner, name)

        def timed(*arguments):
            clock[0] += seconds_for(*arguments)
            return original(*arguments)

        setattr(owner, name, timed)

    step_seconds, pass_seconds = DEVICES[device]
    charge(world.runner, "launch", lambda step: step_seconds(len(step.token_ids)))
    if model := world.scheduler.draft_model:
        world.scheduler._drafter.costs = StepCosts()
        model.costs = PassCosts(world.scheduler._drafter.costs, 0.1)
        model.kv.budget.observe = super(type(model.kv.budget), model.kv.budget).observe
        world.draft_runner.max_rows = 64
        charge(world.draft_runner, "_forward", lambda _, inputs: pass_seconds(len(inputs)))
    for prompt in prompts:
        world.submit(prompt, max_tokens)
    while world.loop.turn():
        pass
    return clock[0]


@pytest.mark.parametrize(
    ("device", "num_streams", "prompt_length", "max_tokens", "least_speedup"),
    [
        ("cpu", 1, 30, 200, 1.6),
        ("cpu", 16, 10, 60, 0.97),
        ("cpu", 1, 900, 20, 0.99),
        ("gpu", 1, 30, 200, 2),
        ("gpu", 12, 10, 120, 1.5),
        ("too large a draft model", 4, 30, 300, 0.96),
    ],
)
def test_it_runs_where_it_pays(monkeypatch, device, num_streams, prompt_length, max_tokens, least_speedup):
    prompts = [text(prompt_length, seed) for seed in range(num_streams)]
    plain = seconds_on(device, monkeypatch, Simulation(400, max_sequences=60), prompts, max_tokens)
    world = world_with_draft_model(False, 400, max_sequences=60)
    assert plain / seconds_on(device, monkeypatch, world, prompts, max_tokens) > least_speedup
