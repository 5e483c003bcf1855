"""Requests that keep their prompts off the disk, or out of the cache altogether."""

import random
import sqlite3
import time
from array import array
from contextlib import closing

import pytest

from preheat.cache.keys import Retention, Scope, Selection
from preheat.cache.stores.disk import DiskSettings
from preheat.cache.stores.folder import erase_stored
from preheat.engine.messages import Pin
from tests.engine.test_tiers import DAY, cached, files, store, tiers
from tests.support.simulation import Simulation, expected_output, text

IN_MEMORY = Scope(retention=Retention.MEMORY)
UNCACHED = Scope(retention=Retention.NONE)


def start(folder, num_pages=20, **options):
    return closing(Simulation(num_pages, disk=DiskSettings(folder, 1 << 30, DAY), **options))


def texts_on_disk(folder):
    """For each stored page, its tokens after those of the pages before it."""
    texts = {}
    with closing(sqlite3.connect(folder / "cache/catalog.sqlite")) as catalog:
        for key, parent, tokens in catalog.execute("SELECT key, parent, tokens FROM pages ORDER BY depth"):
            texts[key] = texts.get(parent, []) + array("i", tokens).tolist()
    return sorted(texts.values())


def test_a_prompt_in_memory_is_hit_from_ram_and_not_stored_even_when_pinned(tmp_path):
    with start(tmp_path, 8, ram_pages=20) as simulation:
        store(simulation, text(64), scope=IN_MEMORY)
        store(simulation, text(128, 1), scope=IN_MEMORY)
        assert tiers(simulation, text(64), scope=IN_MEMORY) == (0, 63, 0)
        simulation.tell(Pin(IN_MEMORY, array("i", text(64)), time.time() + 100))
    assert files(tmp_path) == texts_on_disk(tmp_path) == []


def test_a_shared_prefix_is_stored_without_what_followed_it_in_memory(tmp_path):
    with start(tmp_path) as simulation:
        store(simulation, text(30), scope=IN_MEMORY)
        store(simulation, text(20))
        store(simulation, text(20) + text(30, 1), scope=IN_MEMORY)
    assert texts_on_disk(tmp_path) == [text(16), text(20)]


def test_a_request_in_memory_does_not_bring_back_what_was_erased_from_disk(tmp_path):
    with start(tmp_path) as simulation:
        store(simulation, text(64))
        erase_stored(tmp_path, Selection())
        store(simulation, text(64), text(64), text(64), scope=IN_MEMORY)
    assert files(tmp_path) == []


def test_with_no_cache_nothing_is_read_or_kept_but_choices_share_the_prompt(tmp_path):
    with start(tmp_path, 40, ram_pages=20, drafts=True) as simulation:
        store(simulation, text(32))
        num_free = simulation.pool.num_free
        before = simulation.num_computed_tokens
        jobs = [simulation.submit(text(100), 4, n=3, scope=UNCACHED) for _ in range(2)]
        simulation.drain()
        simulation.flush()
        assert [simulation.cached[job] for job in jobs] == [0, 0]
        assert 200 < simulation.num_computed_tokens - before < 250
        assert (cached(simulation, text(100)), simulation.pool.num_free) == (32, num_free)
        assert len(simulation.pool.index.nodes) == simulation.cache.use_of("")["ram"].num_pages == 2
        assert not simulation.scheduler._drafter.earlier_outputs._texts
    assert texts_on_disk(tmp_path) == [text(16), text(32)]


@pytest.mark.parametrize("seed", range(12))
def test_in_mixed_traffic_only_what_may_be_stored_is_stored(tmp_path, seed):
    chance = random.Random(seed)
    stems = [[0]]
    storable = []
    with start(tmp_path, chance.choice([12, 60]), ram_pages=chance.choice([0, 8]), overlap=seed % 2) as simulation:
        for _ in range(40):
            stem = chance.choice(stems)
            prompt = (stem[: chance.randint(1, len(stem))] + chance.choices(range(3), k=chance.choice([0, 20])))[:100]
            scope = chance.choice([Scope(), IN_MEMORY, UNCACHED])
            job = simulation.jobs[simulation.submit(prompt, chance.randint(1, 30), n=2, scope=scope)]
            wholes = [prompt + expected_output(job, choice) for choice in range(2)]
            stems += wholes
            if scope.retention == Retention.DISK:
                storable += wholes
            for _ in range(chance.randrange(25)):
                simulation.step()
            simulation.flush()
        simulation.drain()
        assert set(simulation.pool.index.roots) == {Scope().owner}
    for (job_id, choice), output in simulation.outputs.items():
        assert output == expected_output(simulation.jobs[job_id], choice)
    stored = texts_on_disk(tmp_path)
    assert stored
    for tokens in stored:
        # A page whose predecessor was never written starts in the middle of its text.
        assert any(bytes(tokens) in bytes(whole) for whole in storable)
