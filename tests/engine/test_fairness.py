"""One tenant's flood, and what the others keep."""

import pytest

from preheat.cache.keys import Scope
from preheat.cache.stores.disk import DiskSettings
from tests.support.simulation import Simulation, expected_output, text

FLOODER, QUIET = Scope("flooder"), Scope("quiet")


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(("num_pages", "length"), [(400, 5), (30, 100)], ids=["places", "pages"])
def test_a_newcomer_gets_in_ahead_of_a_backlog_of_long_replies(overlap, num_pages, length):
    world = Simulation(num_pages, overlap=overlap)
    for seed in range(20):
        world.submit(text(length, seed), 60, scope=FLOODER)
    for _ in range(20):
        world.step()
    newcomer = world.submit(text(length, 99), 3, scope=QUIET)
    for _ in range(16):
        world.step()
    assert world.finished == {(newcomer, 0)}
    world.drain()
    assert all(world.outputs[job_id, 0] == expected_output(job, 0) for job_id, job in enumerate(world.jobs))


def test_a_document_is_not_starved_by_another_tenants_older_ones():
    world = Simulation(400)
    for seed in range(4):
        world.submit(text(300, seed), 1, scope=FLOODER)
    document = world.submit(text(301, 99), 1, scope=QUIET)
    while (document, 0) not in world.finished:
        world.step()
    assert len(world.finished) < 5


@pytest.mark.parametrize("tier", ["device", "ram", "disk"])
def test_a_flood_does_not_flush_an_active_tenant(tier, tmp_path):
    lower = {"ram": {"ram_pages": 40}, "disk": {"disk": DiskSettings(tmp_path, 40 * 4608, 86_400)}}
    world = Simulation(12 if tier in lower else 40, **lower.get(tier, {}))

    def flood(seeds):
        for seed in seeds:
            world.submit(text(150, seed), 1, scope=FLOODER)
            while tier in lower and world.step():
                world.flush()
        world.drain()
        world.flush()

    world.run(text(160), 1, scope=QUIET)
    world.flush()
    flood(range(1, 13))
    assert world.run(text(160), 1, scope=QUIET) == 159
    world.close()


def test_a_tenant_that_has_gone_quiet_gives_up_its_share():
    world = Simulation(40)
    world.run(text(160), 1, scope=QUIET)
    world.now += 4000
    for seed in range(1, 13):
        world.run(text(150, seed), 1, scope=FLOODER)
    assert world.run(text(160), 1, scope=QUIET) == 0


def test_a_prompt_that_must_spare_anothers_cache_does_not_hold_up_a_third_tenant():
    world, busy = Simulation(300, max_sequences=8), Scope("busy")
    world.run(text(1600), 1, scope=QUIET)
    world.submit(text(16, 1), 200, scope=FLOODER)
    for seed in range(2, 6):
        world.submit(text(16, seed), 100, scope=busy)
    world.step()
    large, small = world.submit(text(3200, 6), 1, scope=FLOODER), world.submit(text(4, 7), 1, scope=busy)
    for _ in range(20):
        world.step()
    assert world.finished & {(small, 0), (large, 0)} == {(small, 0)}
    world.drain()
    assert (large, 0) in world.finished
