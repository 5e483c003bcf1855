import random
from array import array
from itertools import groupby
from types import SimpleNamespace

import pytest

from preheat.cache.keys import Scope, Selection, digest_fields, root_key
from preheat.cache.stores.disk import DiskSettings
from preheat.engine.budget import BUSY_STEP_SECONDS, PrefillBudget
from preheat.engine.messages import Erase, LookUp, Pin
from preheat_model.sampling.params import Logprobs
from tests.support.simulation import DRAFT_POISON, POISON, STOP, Simulation, digests, expected_output, text


@pytest.fixture(params=[False, True], ids=["in turn", "overlapped"])
def overlap(request):
    return request.param


@pytest.mark.parametrize("seed", [*range(15), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(15, 60))])
def test_random_traffic_leaks_no_page_and_changes_no_answer(seed, overlap, tmp_path):
    rng = random.Random(seed)
    tiers = {
        "ram_pages": rng.choice([0, 8, 64]),
        "disk": DiskSettings(tmp_path, 40 * 4608, 3600) if seed % 3 == 0 else None,
    }
    sizes = {"max_sequences": rng.choice([2, 8]), "max_tombstones": rng.choice([3, 1000])}
    drafts = {"drafts": seed % 2, "draft_model": seed % 5 < 2}
    simulation = Simulation(rng.choice([9, 12, 20, 60]), overlap=overlap, **drafts, **tiers, **sizes)
    draft_model = simulation.scheduler.draft_model
    stems, cancelled = [[0]], set()
    for _ in range(150):
        action = rng.random()
        if action < 0.3:
            stem = rng.choice(stems)
            prompt = (
                stem[: rng.choice([len(stem), rng.randint(1, len(stem))])]
                + rng.choices(range(3), k=rng.choice([0, 1, 20]))
            )[:100]
            if rng.random() < 0.08:
                prompt[rng.randrange(len(prompt))] = rng.choice([POISON, DRAFT_POISON])
            options = {"n": rng.choice([1, 1, 3]), "stops": rng.choice([(), (STOP,)]), "penalty": rng.random() < 0.1}
            job_id = simulation.submit(
                prompt,
                rng.randint(1, 44),
                scope=rng.choice([Scope(), Scope(), Scope(salt="x"), Scope("other")]),
                **options,
            )
            if POISON not in prompt:
                stems.append(prompt + expected_output(simulation.jobs[job_id], 0))
        elif action < 0.38 and simulation.jobs:
            job_id = rng.randrange(max(len(simulation.jobs) - 6, 0), len(simulation.jobs))
            simulation.cancel(job_id, rng.choice([None, 0]))
            cancelled.add(job_id)
        elif action < 0.39:
            simulation.ask(Erase(Selection.of("", rng.choice(["x", None]))))
        elif action < 0.42:
            simulation.tell(Pin(Scope(), array("i", rng.choice(stems)), simulation.now + rng.choice([0.01, 100])))
        elif action < 0.5:
            simulation.flush()
        elif action < 0.6 and draft_model:
            draft_model.use_idle_time()
        else:
            simulation.step()
    simulation.drain()
    if draft_model:
        simulation.idle()
        assert simulation.counts["draft_model_accepted_tokens"]
    simulation.close()

    assert all(cache.pool.num_available == cache.pool.num_pages for cache in simulation.scheduler.caches)
    for job_id, job in enumerate(simulation.jobs):
        assert job_id in cancelled or (job_id in simulation.failed) == (POISON in job.prompt)
        assert simulation.cached.get(job_id, 0) < len(job.prompt)
        for choice in range(job.num_choices):
            output, expected = simulation.outputs[job_id, choice], expected_output(job, choice)
            if job_id in cancelled or job_id in simulation.failed:
                assert output == expected[: len(output)]
            else:
                assert output == expected
                assert (job_id, choice) in simulation.finished


@pytest.mark.parametrize("seed", range(20))
def test_hits_are_exact_to_the_token(seed, overlap):
    rng, simulation, stored = random.Random(seed), Simulation(400, overlap=overlap), [[]]
    for _ in range(25):
        stem = rng.choice(stored)
        prompt = stem[: rng.randint(0, len(stem))] + rng.choices(range(3), k=rng.randint(1, 20))
        longest = max(next(n for n in range(len(prompt), -1, -1) if old[:n] == prompt[:n]) for old in stored)
        before = simulation.num_computed_tokens
        cached = simulation.run(prompt, 5)
        assert cached == min(longest, len(prompt) - 1)
        assert simulation.num_computed_tokens - before == len(prompt) - cached + 4
        stored.append(prompt + expected_output(simulation.jobs[-1], 0)[:-1])  # the last token never runs


@pytest.mark.parametrize("shared", [1, 16, 75])
def test_requests_that_arrive_together_compute_their_prefix_once(shared, overlap):
    simulation = Simulation(overlap=overlap)
    for seed in range(1, 5):
        simulation.submit(text(shared) + text(10, seed), 1)
    simulation.drain()
    assert list(simulation.cached.values()) == [0, shared, shared, shared]
    assert simulation.num_computed_tokens == shared + 4 * 10


def test_a_waiter_takes_over_from_a_cancelled_leader():
    simulation = Simulation()
    leader, *waiters = (simulation.submit(text(200), 1) for _ in range(3))
    simulation.step()
    done = simulation.num_computed_tokens
    assert list(simulation.cached) == [leader]
    simulation.cancel(leader)
    simulation.drain()
    assert [simulation.cached[waiter] for waiter in waiters] == [done, 199]
    assert simulation.num_computed_tokens == 201


def test_choices_share_one_prompt(overlap):
    simulation = Simulation(overlap=overlap)
    assert simulation.run(text(70), 1, n=12) == 0
    assert simulation.num_computed_tokens == 70 + 11
    assert simulation.pool.num_pages - simulation.pool.num_free == 5


def test_many_choices_leave_room_for_other_requests(overlap):
    simulation = Simulation(400, overlap=overlap)
    simulation.submit(text(5), 100, n=20)
    other = simulation.submit(text(5, 1), 1)
    late = [simulation.step() and simulation.submit(text(5, seed), 1) for seed in range(2, 6)][-1]
    for _ in range(4):
        simulation.step()
    assert {(other, 0), (late, 0)} <= simulation.finished


def test_two_chats_store_their_opening_once():
    simulation = Simulation(14)
    chats = [text(96) + text(20, seed) for seed in (1, 2)]
    assert [simulation.run(chat, 1) for chat in chats * 2] == [0, 96, 115, 115]
    assert simulation.pool.num_pages - simulation.pool.num_free == 6 + 2 * 2


def test_the_longest_idle_prompt_is_evicted_from_its_end():
    simulation = Simulation(10)
    for seed in (1, 2, 1):
        simulation.run(text(64, seed), 1)
    simulation.run(text(64, 3), 1)
    stored = [simulation.ask(LookUp(Scope(), array("i", text(65, seed)))) for seed in (1, 2, 3)]
    assert [reuse.cached_tokens for reuse in stored] == [64, 32, 64]


def test_preemption_changes_neither_the_answer_nor_the_cached_count(overlap):
    simulation = Simulation(8, overlap=overlap)
    jobs = [simulation.submit(text(20, seed), 100) for seed in range(3)]
    simulation.drain()
    assert simulation.num_preemptions > 0
    assert simulation.cached == dict.fromkeys(jobs, 0)
    assert [simulation.outputs[job, 0] for job in jobs] == [expected_output(job, 0) for job in simulation.jobs]


def test_a_job_may_fill_the_whole_pool(overlap):
    simulation = Simulation(4, overlap=overlap)
    assert [simulation.run(text(length), 64 - length) for length in (40, 63, 63)] == [0, 40, 62]


def test_scopes_share_nothing():
    simulation = Simulation()
    scopes = [Scope(), Scope("a", ""), Scope("", "a"), Scope("ab", "c"), Scope("a", "bc")]
    assert [simulation.run(text(40), scope=scope) for scope in scopes * 2] == [0] * 5 + [39] * 5
    assert digest_fields(a="b", c="") != digest_fields(a="", c="b") != digest_fields(a="bc")
    assert root_key(b"one model", Scope().owner) != root_key(b"another", Scope().owner)


def test_evicted_scopes_are_forgotten():
    simulation = Simulation(4, max_tombstones=10)
    for salt in range(50):
        simulation.run(text(20), scope=Scope(salt=str(salt)))
    assert len(simulation.pool.index.roots) <= 4 + 10


def test_kv_that_is_not_finite_is_never_served(overlap):
    simulation = Simulation(overlap=overlap)
    prompt = [*text(50), POISON, *text(50, 1)]
    jobs = {simulation.submit(prompt), simulation.submit(prompt)}
    simulation.drain()
    assert simulation.failed == jobs
    assert simulation.run(prompt) <= 50


def test_a_stream_and_a_question_get_past_long_prompts(overlap):
    simulation = Simulation(400, overlap=overlap)
    stream = simulation.submit(text(5), 200)
    simulation.step()
    documents = [simulation.submit(text(900, seed), 1) for seed in (1, 2, 3)]
    question = simulation.submit(text(20, 4), 1)
    for _ in range(5):
        simulation.step()
    assert (question, 0) in simulation.finished
    assert len(simulation.outputs[stream, 0]) == 6
    assert max(len(step.token_ids) for step in simulation.runner.steps) <= 25
    for seed in range(5, 105):  # and a flood of questions does not starve the oldest document
        simulation.submit(text(24, seed), 1)
        simulation.step()
    assert (documents[0], 0) in simulation.finished


@pytest.mark.parametrize(("rate", "position", "expected"), [(1000, 0, 97), (1000, 6000, 24), (50_000, 0, 2898)])
def test_the_budget_is_a_time(rate, position, expected):
    budget = PrefillBudget(attention_break_even=2000)
    budget.observe(rate, 1.0)
    document = SimpleNamespace(
        owner=Scope().owner,
        num_scheduled_tokens=position,
        num_tokens_behind=10**5,
        job=SimpleNamespace(is_background=False),
    )
    assert list(budget.share([document], max_tokens=8192, busy=True)) == [(document, expected)]
    assert budget.work(position, expected) <= rate * BUSY_STEP_SECONDS < budget.work(position, expected + 1)


@pytest.mark.parametrize("num_pages", [14, 64])
def test_each_prompt_token_is_scored_once_whatever_is_cached_or_preempted(overlap, num_pages):
    world, prompt = Simulation(num_pages, overlap=overlap), text(150)
    world.run(prompt)
    for seed in (1, 2):
        world.submit(text(14, seed), 40)
    scorers = [world.submit(prompt, max_tokens, n=2, prompt_logprobs=0) for max_tokens in (3, 0)]
    world.drain()
    expected = [
        Logprobs(digest, [(token, 0)]) for digest, token in zip(digests(Scope(), prompt), prompt[1:], strict=False)
    ]
    assert [(world.cached[job_id], world.scores[job_id]) for job_id in scorers] == [(0, expected)] * 2
    assert world.outputs[scorers[0], 1] == expected_output(world.jobs[scorers[0]], 1)
    assert bool(world.num_preemptions) == (num_pages == 14)


def test_streams_that_share_pages_are_neighbours(overlap):
    simulation = Simulation(overlap=overlap)
    for index, stem in enumerate([1, 2, 1, 3, 2, 1]):
        simulation.submit([stem] * 20 + [index], 30)
    simulation.drain()
    first_pages = [[chunk.pages[0] for chunk in step.chunks] for step in simulation.runner.steps if step.only_decodes]
    assert {len(list(groupby(pages))) for pages in first_pages if len(pages) == 6} == {3}


def test_a_quick_device_takes_a_whole_step_of_tokens_however_late_they_are():
    budget = PrefillBudget(attention_break_even=100)
    budget.observe(1e12, 1)
    owner, job = SimpleNamespace(tenant=""), SimpleNamespace(is_background=False)
    long, short = (
        SimpleNamespace(job=job, owner=owner, num_scheduled_tokens=5000, num_tokens_behind=count)
        for count in (9000, 7000)
    )
    assert list(budget.share([long], max_tokens=8192, busy=False)) == [(long, 8192)]
    assert list(budget.share([long, short], max_tokens=8192, busy=False)) == [(short, 4096), (long, 4096)]
