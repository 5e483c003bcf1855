"""Drafts, around the stand-in model, and the choice of how many to check."""

import random
from array import array

import pytest
from hypothesis import given
from hypothesis import strategies as st

from preheat.cache.keys import Scope, Selection
from preheat.engine.drafts.corpus import longest_match
from preheat.engine.drafts.costs import Observed, StepCosts
from preheat.engine.messages import Erase, Job
from tests.support.simulation import POISON, Simulation, expected_output, text

PROMPT = text(40)
OUTPUT = expected_output(Job(prompt=PROMPT, max_tokens=60), 0)


def count_steps(world, **options):
    before, job_id = len(world.runner.steps), world.submit(PROMPT, 60, **options)
    world.drain()
    assert world.outputs[job_id, 0] == expected_output(world.jobs[job_id], 0)
    return len(world.runner.steps) - before


@pytest.mark.parametrize("overlap", [False, True])
def test_a_prediction_saves_steps_and_survives_an_edit(overlap):
    plain = count_steps(Simulation(overlap=overlap))
    edited = array("i", [*OUTPUT[:20], 50, 51, *OUTPUT[21:]])
    assert count_steps(Simulation(overlap=overlap, drafts=True), prediction=edited) < plain / 2


def test_earlier_outputs_serve_their_own_scope_until_erased():
    world = Simulation(drafts=True)
    first = count_steps(world)
    assert count_steps(world) < first / 3
    assert world.scheduler._drafter.earlier_outputs.of(Scope(salt="other").owner) == ""
    world.ask(Erase(Selection.of("", None)))
    assert count_steps(world) > first / 2


def test_only_accepted_tokens_are_counted_and_cached():
    world = Simulation(drafts=True)
    count_steps(world)
    assert world.counts["drafted_tokens"] > world.counts["accepted_draft_tokens"] > 0
    assert world.num_computed_tokens == len(PROMPT) + 59
    assert world.run(PROMPT + OUTPUT + [1]) == len(PROMPT) + 59


def test_a_draft_that_yields_nan_fails_nothing():
    world = Simulation(drafts=True)
    count_steps(world, prediction=array("i", [*OUTPUT[:3], POISON]))
    assert any(POISON in step.token_ids for step in world.runner.steps)


@given(st.text("ab", max_size=30), st.text("ab", min_size=1, max_size=8))
def test_the_longest_and_then_the_latest_match_is_found(corpus, ending):
    matches = [
        (n, stop)
        for n in range(1, len(ending) + 1)
        for stop in range(len(corpus))
        if corpus[:stop].endswith(ending[-n:])
    ]
    assert longest_match(corpus, ending) == max(matches, default=(0, len(corpus)))


DEVICES = {
    "bound by memory": lambda streams, drafted: 6 + 0.8 * (streams + drafted),
    "bound by arithmetic": lambda streams, drafted: 0.2 + streams + drafted,
    "thrown by any draft": lambda streams, drafted: 1 + 6 * bool(drafted),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("num_streams", [1, 4, 16])
@pytest.mark.parametrize("chance", [0.05, 0.3, 0.6, 0.95])
def test_drafts_come_near_the_best_fixed_length_and_never_cost_much(device, num_streams, chance):
    cost, costs, rng = DEVICES[device], StepCosts(), random.Random(0)
    chances = [chance**depth for depth in range(1, 9) for _ in range(num_streams)][: 64 - num_streams]
    tokens = seconds = 0
    for _ in range(2000):
        offered = chances * (rng.random() < 0.8)
        count = costs.best_count(num_streams, [each for each in offered if each >= costs.least_chance(num_streams)])
        costs.observe(
            Observed(
                num_streams, count, cost(num_streams, count) * rng.uniform(0.9, 1.1) * (5 if rng.random() < 0.01 else 1)
            )
        )
        tokens, seconds = tokens + num_streams + sum(chances[:count]), seconds + cost(num_streams, count)
    rates = [
        (num_streams + 0.8 * sum(chances[:count])) / (0.8 * cost(num_streams, count) + 0.2 * cost(num_streams, 0))
        for count in range(len(chances) + 1)
    ]
    assert tokens / seconds > max(0.97 * rates[0], 0.85 * max(rates))
