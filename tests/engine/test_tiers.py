"""RAM and disk under the scheduler, with the stand-in model that checks every KV slot it reads."""

import errno
import math
import shutil
import sqlite3
import time
from array import array
from contextlib import closing
from pathlib import Path

import pytest

from preheat.cache.keys import Scope, Selection
from preheat.cache.stores.disk import DiskSettings
from preheat.cache.stores.folder import erase_stored
from preheat.engine.messages import Erase, LookUp, MeasureUse, Pin
from tests.support.live import wait_for
from tests.support.simulation import Simulation, expected_output, text

ENTRY_BYTES, DAY = 4608, 24 * 3600


@pytest.fixture
def start(tmp_path):
    simulations = []

    def make(num_pages=8, *, disk_pages=1000, expiry=7 * DAY, **options):
        simulations.append(
            Simulation(num_pages, disk=DiskSettings(tmp_path, disk_pages * ENTRY_BYTES, expiry), **options)
        )
        return simulations[-1]

    yield make
    for simulation in simulations:
        simulation.close()


def store(simulation, *prompts, **options):
    for prompt in prompts:
        simulation.run(prompt, 0, **options)
        simulation.flush()


def tiers(simulation, prompt, **options):
    simulation.run(prompt, 3, **options)
    job_id = len(simulation.jobs) - 1
    assert simulation.outputs[job_id, 0] == expected_output(simulation.jobs[job_id], 0)
    return tuple(simulation.reuses[job_id].tokens_by_tier.values())


def cached(simulation, prompt, scope=Scope()):
    return simulation.ask(LookUp(scope, array("i", prompt))).cached_tokens


def files(folder):
    return sorted((folder / "cache/pages").iterdir())


def test_a_prompt_comes_back_from_all_three_tiers_at_once(start):
    simulation = start(8, ram_pages=10)
    store(simulation, text(120), text(100, 1))
    assert tiers(simulation, text(120)) == (16, 32, 71)
    assert tiers(simulation, text(120)) == (119, 0, 0)


def test_a_restart_reads_no_kv_until_it_is_needed_and_hits_to_the_token(start, monkeypatch):
    first = start()
    first.run(text(70), 0)
    first.close()
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", None)
        second = start()
        assert cached(second, text(70)) == 69
    assert tiers(second, text(37) + text(9, 1)) == (0, 0, 37)
    assert tiers(second, text(70) + text(9, 1)) == (32, 0, 38)


def test_requests_at_once_load_their_prefix_once(start):
    store(start(), text(64))
    simulation = start(20)
    jobs = [simulation.submit(text(64) + text(5, seed), 1, n=2) for seed in (1, 2, 3)]
    simulation.drain()
    assert [tuple(simulation.reuses[job].tokens_by_tier.values()) for job in jobs] == [
        (0, 0, 64),
        (64, 0, 0),
        (64, 0, 0),
    ]


def test_a_slow_load_stalls_nobody_and_can_be_cancelled(start):
    store(start(), text(64))
    simulation = start(12)
    simulation.runner.may_load.clear()
    loading, other = simulation.submit(text(70)), simulation.submit(text(20, 1))
    while (other, 0) not in simulation.finished:
        simulation.step()
    simulation.cancel(loading)
    simulation.step()
    assert simulation.pool.num_available == 12 - 5  # still being written to
    simulation.runner.may_load.set()
    simulation.drain()
    assert (simulation.pool.num_available, loading in simulation.cached) == (12, False)


def test_other_tenants_and_models_miss_and_learn_nothing(start):
    store(start(), text(100), scope=Scope("a"))
    for simulation, scope in ((start(), Scope("b")), (start(), Scope("", "a")), (start(model_key=b"new"), Scope("a"))):
        reuse = simulation.ask(LookUp(scope, array("i", [*text(20), 1, *text(100)[21:]])))
        assert (reuse.cached_tokens, reuse.evidence.num_known, reuse.evidence.continuations) == (0, 0, ())
    assert start().ask(MeasureUse("b"))["disk"].num_tokens == 0
    assert start().ask(MeasureUse("a"))["disk"].num_tokens == 100


@pytest.mark.parametrize("damage", ["cut", "flip", "delete", "swap"])
def test_a_damaged_page_is_a_miss_and_is_stored_anew(start, tmp_path, caplog, damage):
    first = start()
    store(first, text(100))
    path = first.pool.index.match(Scope().owner, array("i", text(100))).whole
    file, other = (tmp_path / "cache/pages" / path[place].key.hex() for place in (3, 4))
    data = file.read_bytes()
    file.write_bytes({"cut": data[:-1], "flip": data[:-1] + bytes([data[-1] ^ 1])}.get(damage, other.read_bytes()))
    if damage == "delete":
        file.unlink()
    second = start()
    assert tiers(second, text(100)) == (0, 0, 48)
    assert "will be computed again" in caplog.text
    second.flush()
    assert tiers(start(), text(100)) == (0, 0, 99)


def test_a_damaged_catalog_starts_the_cache_afresh(start, tmp_path, caplog):
    first = start()
    store(first, text(100))
    (tmp_path / "cache/catalog.sqlite").write_bytes(b"rubbish" * 1000)
    second = start()
    second.flush()
    assert (files(tmp_path), "damaged" in caplog.text) == ([], True)
    store(second, text(100))
    assert cached(start(), text(100)) == 99


def test_tokens_that_were_altered_in_the_catalog_match_nothing(start, tmp_path):
    store(start(), text(32))
    with closing(sqlite3.connect(tmp_path / "cache/catalog.sqlite")) as catalog, catalog:
        catalog.execute("UPDATE pages SET tokens = ? WHERE depth = 1", [array("i", text(16, 1)).tobytes()])
    assert cached(start(), text(17, 1)) == 0


def test_a_failing_disk_costs_only_hits(start, tmp_path, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    simulation = start()
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", full)
        store(simulation, text(100))
    assert "No space left" in caplog.text
    assert (files(tmp_path), cached(start(), text(100))) == ([], 0)
    store(simulation, text(100))
    assert cached(start(), text(100)) == 99


def test_the_cap_yields_to_free_space(start, tmp_path, monkeypatch, caplog):
    simulation, usage = start(), shutil.disk_usage(tmp_path)
    store(simulation, text(96))
    monkeypatch.setattr(
        shutil, "disk_usage", lambda _: usage._replace(total=100 << 30, free=(2 << 30) - 2 * ENTRY_BYTES)
    )
    store(simulation, text(16, 1))
    assert (len(files(tmp_path)), "nearly full" in caplog.text) == (4, True)


def test_two_servers_share_one_cap_and_pins_go_last(start, tmp_path):
    one, two = start(disk_pages=12), start(disk_pages=12, model_key=b"other")
    store(one, text(64))
    one.tell(Pin(Scope(), array("i", text(48)), time.time() + 100))
    one.step()
    one.flush()
    for seed in range(1, 7):
        for simulation in (one, two):
            simulation.now = time.time() + seed
            store(simulation, text(64, seed))
            assert len(files(tmp_path)) <= 12
    assert tiers(one, text(64, 4)) < (63, 0, 0)  # the other server evicted it, and the answer is still right
    assert cached(start(), text(64)) == 48


def test_pins_outlast_other_traffic_on_the_device_until_they_lapse():
    simulation = Simulation(10)
    simulation.run(text(64), 0)
    simulation.tell(Pin(Scope(), array("i", text(40)), simulation.now + 100))
    for seconds, expected in ((0, 48), (200, 0)):
        simulation.now += seconds
        for seed in range(1, 5):
            simulation.run(text(64, seed + seconds), 0)
        assert cached(simulation, text(64)) == expected


def test_unused_entries_expire_unless_pinned(start, tmp_path):
    simulation = start(20)
    simulation.now -= 8 * DAY
    store(simulation, text(64), text(64, 1))
    simulation.tell(Pin(Scope(), array("i", text(64, 1)), time.time() + 100))
    simulation.step()
    simulation.flush()
    simulation.now += 8 * DAY
    reuse = simulation.ask(LookUp(Scope(), array("i", text(64))))
    assert (reuse.cached_tokens, reuse.evidence[:2]) == (0, (63, "expired"))
    simulation.cache.expire()
    assert simulation.pool.num_free == 16
    start(model_key=b"any model clears them out").flush()
    assert (len(files(tmp_path)), cached(simulation, text(64, 1))) == (4, 63)


def test_erasing_reaches_every_tier_every_model_and_running_requests(start, tmp_path):
    store(start(model_key=b"earlier"), text(64), scope=Scope("a", "x"))
    simulation = start(20, ram_pages=20)
    for scope in (Scope("a", "x"), Scope("a", "y"), Scope("b", "x")):
        store(simulation, text(64), scope=scope)
    running = simulation.submit(text(64), 40, scope=Scope("a", "x"))
    simulation.step()
    assert simulation.ask(Erase(Selection.of("a", "x"))) is None
    simulation.drain()
    simulation.flush()
    assert simulation.outputs[running, 0] == expected_output(simulation.jobs[running], 0)
    assert [cached(simulation, text(64), Scope(*scope)) for scope in ("ax", "ay", "bx")] == [0, 63, 63]
    simulation.ask(Erase(Selection.of("a", None)))
    assert [cached(simulation, text(64), Scope(*scope)) for scope in ("ay", "bx")] == [0, 63]
    assert len(files(tmp_path)) == 4


def test_the_write_rate_is_bounded_until_shutdown(start, tmp_path):
    simulation = start(20, write_rate=1e-3)
    store(simulation, text(64), text(64, 1))
    assert len(files(tmp_path)) == 4
    simulation.close()
    assert len(files(tmp_path)) == 8


@pytest.mark.parametrize(("compute_seconds", "expected"), [(math.inf, 299), (1e-6, 0)])
def test_a_tier_is_used_only_if_it_beats_computing(start, compute_seconds, expected):
    store(start(40), text(300), text(300, 1))
    simulation = start(40)
    write_pages = simulation.runner.write_pages
    simulation.runner.write_pages = lambda *arguments: (time.sleep(0.01), write_pages(*arguments))
    assert tiers(simulation, text(300)) == (0, 0, 299)
    hit = simulation.cache.look_up(Scope().owner, array("i", text(299, 1)), lambda *_: compute_seconds)
    assert hit.num_tokens == expected


def test_prefixes_below_the_minimum_are_not_reused():
    simulation = Simulation(min_tokens=50)
    assert [simulation.run(text(length), n=2) for length in (40, 40, 80, 80)] == [0, 0, 0, 79]
    assert simulation.reuses[1].evidence.loss is None


@pytest.mark.parametrize("options", [{"n": 3}, {"max_tokens": 60, "n": 2}], ids=["waiting", "preempted"])
def test_no_choice_of_an_erased_job_brings_its_prompt_back(start, tmp_path, options):
    simulation = start(12)
    job = simulation.submit(text(100), **options)
    simulation.step()
    simulation.ask(Erase(Selection()))
    simulation.drain()
    simulation.flush()
    assert simulation.outputs[job, 1] == expected_output(simulation.jobs[job], 1)
    assert (cached(simulation, text(100)), files(tmp_path)) == (0, [])


def test_one_run_restores_all_missing_files(start, tmp_path):
    store(start(), text(100))
    for file in files(tmp_path):
        file.unlink()
    store(start(), text(100))
    assert tiers(start(), text(100)) == (0, 0, 99)


def test_tidying_forgets_what_another_server_removed(start, tmp_path):
    simulation = start(expiry=100)
    store(simulation, text(100))
    erase_stored(tmp_path, Selection())
    wait_for(lambda: simulation.ask(MeasureUse(""))["disk"].num_pages == 0, 10)
