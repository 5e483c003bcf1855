"""A job whose reader has fallen behind."""

import random

import pytest

from preheat.engine.messages import Pause
from tests.support.simulation import Simulation, expected_output, text


def run_until_idle(world):
    while world.step():
        pass


def assert_all_outputs_right(world):
    for job_id, job in enumerate(world.jobs):
        for choice in range(job.num_choices):
            assert world.outputs[job_id, choice] == expected_output(job, choice)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(("num_pages", "length"), [(400, 5), (16, 100)], ids=["places", "pages"])
def test_paused_jobs_compute_nothing_and_make_room_even_for_their_own_tenant(overlap, num_pages, length):
    world = Simulation(num_pages, overlap=overlap)
    stalled = [world.submit(text(length, seed), 60, n=4) for seed in range(3)]
    for _ in range(10):
        world.step()
    for job_id in stalled:
        world.tell(Pause(job_id, True))
    run_until_idle(world)
    assert world.scheduler.running
    lengths = {key: len(output) for key, output in world.outputs.items()}

    newcomer = world.submit(text(length, 99), 40, n=2)
    run_until_idle(world)
    assert world.finished == {(newcomer, 0), (newcomer, 1)}
    assert lengths == {key: len(output) for key, output in world.outputs.items() if key[0] != newcomer}

    for job_id in stalled:
        world.tell(Pause(job_id, False))
    world.drain()
    assert_all_outputs_right(world)


def test_nobody_waits_for_the_prefix_of_a_paused_job():
    world = Simulation(400)
    leader = world.submit(text(500))
    follower = world.submit(text(500))
    world.step()
    world.tell(Pause(leader, True))
    run_until_idle(world)
    assert world.finished == {(follower, 0)}
    world.cancel(leader)
    world.drain()


@pytest.mark.parametrize("options", [{}, {"overlap": True}, {"drafts": True}, {"overlap": True, "ram_pages": 20}])
@pytest.mark.parametrize("seed", range(4))
def test_pauses_at_any_moment_change_no_output(options, seed):
    chance = random.Random(seed)
    world = Simulation(24, **options)
    for _ in range(200):
        if len(world.jobs) < 12:
            world.submit(text(chance.randrange(1, 150), chance.randrange(3)), 30, n=chance.choice([1, 3]))
        world.tell(Pause(chance.randrange(len(world.jobs)), chance.random() < 0.5))
        world.step()
    for job_id in range(len(world.jobs)):
        world.tell(Pause(job_id, False))
    world.drain()
    assert_all_outputs_right(world)
