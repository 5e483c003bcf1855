"""Flipped bits in the disk cache's catalog cost hits, and nothing else."""

import random
import shutil
import sqlite3
import time
from contextlib import closing

import pytest

from preheat.cache.keys import Scope, Selection
from preheat.cache.stores.catalog import NewerFormatError
from preheat.cache.stores.disk import DiskSettings
from preheat.cache.stores.folder import CacheFolder, erase_stored
from preheat.engine.messages import Erase
from tests.engine.test_tiers import DAY, files, store, tiers
from tests.support.simulation import Simulation, text

SCOPES = (Scope("acme", "salt"), Scope("globex"))
PROMPT = text(40)
PAGES_EACH = 3
SQLITE_HEADER_BYTES = 100


def start(folder, expiry=7 * DAY):
    return closing(Simulation(20, disk=DiskSettings(folder, 1 << 20, expiry)))


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound")
    with start(folder) as simulation:
        for scope in SCOPES:
            store(simulation, PROMPT, scope=scope)
    return folder


def flip(folder, place, bit):
    with (folder / "cache/catalog.sqlite").open("r+b") as file:
        file.seek(place)
        (byte,) = file.read(1)
        file.seek(place)
        file.write(bytes([byte ^ 1 << bit]))


def flips(folder, count, seed):
    """Most of the file is empty, so the places are drawn from the header and from the bytes that are in use."""
    data = (folder / "cache/catalog.sqlite").read_bytes()
    places = [place for place, byte in enumerate(data) if byte or place < SQLITE_HEADER_BYTES]
    chance = random.Random(seed)
    return [(chance.choice(places), chance.randrange(8)) for _ in range(count)]


def check_it_serves_and_erases(simulation, folder, caplog):
    assert tiers(simulation, PROMPT, scope=SCOPES[1])[2] in (0, len(PROMPT) - 1)
    assert simulation.ask(Erase(Selection.of("acme", "salt"))) is None
    assert simulation.ask(Erase(Selection(SCOPES[1].tenant))) is None
    assert files(folder) == []
    store(simulation, PROMPT)
    assert len(files(folder)) == PAGES_EACH
    assert ["is damaged" in message for message in caplog.messages] in ([], [True])


@pytest.mark.parametrize("flips_at_once", [1, 8])
def test_a_server_starts_serves_and_erases(sound, tmp_path, caplog, flips_at_once):
    num_emptied = 0
    for seed in range(40):
        folder = shutil.copytree(sound, tmp_path / str(seed))
        for place, bit in flips(sound, flips_at_once, seed):
            flip(folder, place, bit)
        caplog.clear()
        with start(folder) as simulation:
            check_it_serves_and_erases(simulation, folder, caplog)
        num_emptied += len(caplog.messages)
    assert num_emptied > 20


def test_damage_under_a_running_server(sound, tmp_path, caplog):
    for seed, (place, bit) in enumerate(flips(sound, 30, 0)):
        folder = shutil.copytree(sound, tmp_path / str(seed))
        caplog.clear()
        with start(folder) as simulation:
            simulation.flush()
            flip(folder, place, bit)
            check_it_serves_and_erases(simulation, folder, caplog)


def test_no_page_escapes_erasure_or_expiry(sound, tmp_path):
    data = (sound / "cache/catalog.sqlite").read_bytes()
    write_version, user_version = (18, 1), (63, 1)
    names = [(data.index(b"acme"), 7), (data.index(b"acme"), 1), (data.rindex(b"acme"), 1)]
    for number, (place, bit) in enumerate([write_version, user_version, *names, *flips(sound, 150, 1)]):
        folder = shutil.copytree(sound, tmp_path / str(number))
        flip(folder, place, bit)
        erase_stored(folder, Selection.of("acme", "salt"))
        assert len(files(folder)) in (0, PAGES_EACH), (place, bit)
        for days in (0, 8):
            CacheFolder(folder).expire(time.time() + days * DAY, 7 * DAY)
        assert files(folder) == [], (place, bit)


def test_a_last_use_in_the_future_costs_no_page_and_delays_no_expiry(sound, tmp_path):
    folder = CacheFolder(shutil.copytree(sound, tmp_path / "data"))
    long_ago = time.time() - 400 * DAY
    folder.expire(long_ago, 7 * DAY)
    assert len(folder.catalog.keys()) == 2 * PAGES_EACH
    folder.expire(long_ago + 8 * DAY, 7 * DAY)
    assert not folder.catalog.keys()


def test_a_newer_catalog_is_left_alone(sound, tmp_path):
    folder = shutil.copytree(sound, tmp_path / "data")
    with closing(sqlite3.connect(folder / "cache/catalog.sqlite")) as catalog:
        catalog.execute("PRAGMA user_version = 2")
    with pytest.raises(NewerFormatError):
        CacheFolder(folder)
    assert len(files(folder)) == 2 * PAGES_EACH


def test_a_server_follows_a_catalog_that_another_has_replaced(tmp_path, caplog):
    with start(tmp_path) as simulation:
        store(simulation, text(64, 1))
        (tmp_path / "cache/catalog.sqlite").write_bytes(b"rubbish" * 1000)
        erase_stored(tmp_path, Selection())
        store(simulation, PROMPT)
    with start(tmp_path) as simulation:
        assert tiers(simulation, PROMPT) == (0, 0, len(PROMPT) - 1)
    assert len(caplog.messages) == 1
