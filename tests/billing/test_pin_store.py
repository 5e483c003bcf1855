"""Pins in a real database."""

import time
from array import array
from concurrent.futures import ThreadPoolExecutor

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from preheat.billing.database import REVISION, Database
from preheat.billing.pins import PinRequest, PinStore, Prefixes
from preheat.billing.tables import metadata
from preheat.cache.keys import Scope
from preheat.errors import StorageError


@pytest.fixture
def clock(monkeypatch):
    now = [time.time()]
    monkeypatch.setattr(time, "time", lambda: now[0])
    return now


def settle(folder, *pin_requests, first=0, scope=Scope(), model="m", max_tokens=10**6, **options):
    prompt = Prefixes(scope.owner, model, array("i", range(first, first + 2000)))
    book = PinStore(Database(folder, options.pop("url", None)), min_tokens=options.pop("min_tokens", 0))
    return book.settle(
        prompt,
        [PinRequest(*pin_request) for pin_request in pin_requests],
        arrived_at=time.time(),
        max_tokens=max_tokens,
        **options,
    )


def test_hits_renew_a_pin_until_it_lapses(tmp_path, clock):
    settle(tmp_path, (100, 3600), (500, 300))
    covered = []
    for seconds in (299, 299, 301, 3599, 3601):
        clock[0] += seconds
        covered.append(settle(tmp_path).covered_tokens)
    assert covered == [500, 500, 100, 100, 0]


def test_a_pin_made_while_a_request_waited_does_not_cover_it(tmp_path, clock):
    arrived_at = clock[0]
    clock[0] += 1
    settle(tmp_path, (100, 300))
    prompt = Prefixes(Scope().owner, "m", array("i", range(2000)))
    assert PinStore(Database(tmp_path)).settle(prompt, [], arrived_at=arrived_at, max_tokens=1000).covered_tokens == 0


def test_a_quote_neither_makes_nor_renews(tmp_path, clock):
    settle(tmp_path, (100, 300))
    clock[0] += 200
    assert settle(tmp_path, (500, 300), is_quote=True).statuses == ["pinned"]
    clock[0] += 200
    assert settle(tmp_path).covered_tokens == 0


@pytest.mark.parametrize(
    "other", [{"first": 1}, {"scope": Scope("b")}, {"scope": Scope("", "s")}, {"model": "n"}], ids=str
)
def test_a_pin_covers_only_its_own_prefix_scope_and_model(tmp_path, other):
    settle(tmp_path, (100, 300))
    assert settle(tmp_path, **other).covered_tokens == 0


def test_the_quota_counts_overlaps_once_and_is_divided_among_tenants(tmp_path):
    def statuses(*lengths, **options):
        return settle(tmp_path, *((length, 300) for length in lengths), max_tokens=1280, **options).statuses

    assert statuses(320, 448, 576, 1281) == ["pinned", "pinned", "pinned", "no_room"]
    assert statuses(641, scope=Scope("b")) == ["no_room"]
    assert statuses(640, scope=Scope("b")) == ["pinned"]
    assert statuses(640, 704) == ["pinned", "no_room"]
    assert statuses(426, 427, scope=Scope("c")) == ["pinned", "no_room"]
    assert statuses(9, min_tokens=10) == ["too_short"]


def test_a_newcomer_gets_its_share_and_the_excess_of_others_runs_out(store, clock):
    def pin(first, *lengths, tenant="a"):
        pin_requests = [(length, 1000) for length in lengths]
        return settle(store.data_dir, *pin_requests, url=store.url, first=first, scope=Scope(tenant), max_tokens=1280)

    for first in range(4):
        clock[0] += 1
        assert pin(first, 320).statuses == ["pinned"]
    assert pin(0, 224, tenant="b").statuses == ["pinned"]

    clock[0] += 900
    hits = [pin(first, 320) for first in (3, 2, 1, 0)]
    assert [hit.covered_tokens for hit in hits] == [320] * 4
    assert [hit.statuses[0] for hit in hits] == ["no_room", "no_room", "pinned", "pinned"]
    assert pin(0, tenant="b").covered_tokens == 224

    clock[0] += 200
    assert [pin(first).covered_tokens for first in range(4)] == [320, 320, 0, 0]


def test_a_pin_that_is_larger_than_the_share_does_not_end_the_younger_ones(tmp_path, clock):
    for first, length, tenant in [(0, 1000, "a"), (1, 200, "a"), (0, 640, "b")]:
        clock[0] += 1
        assert settle(tmp_path, (length, 300), first=first, scope=Scope(tenant), max_tokens=1280).statuses == ["pinned"]
    for _ in range(2):
        clock[0] += 200
        covered = [settle(tmp_path, first=first, scope=Scope("a"), max_tokens=1280).covered_tokens for first in (0, 1)]
    assert covered == [0, 200]


def test_servers_that_race_cannot_pass_the_quota(store):
    with ThreadPoolExecutor(8) as pool:
        outcomes = pool.map(
            lambda first: settle(store.data_dir, (640, 300), url=store.url, first=first, max_tokens=2000), range(8)
        )
        assert sorted(outcome.statuses[0] for outcome in outcomes) == ["no_room"] * 5 + ["pinned"] * 3


def test_a_pin_that_cannot_be_recorded_is_not_promised(tmp_path):
    (tmp_path / "file").touch()
    pinning = settle(tmp_path / "file", (100, 300))
    assert (pinning.statuses, pinning.live) == (["not_recorded"], [])


def test_the_migrations_build_the_declared_schema_and_refuse_a_newer_one(store):
    with store.database.transaction(writes="schema") as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []
        assert connection.exec_driver_sql("SELECT version_num FROM alembic_version").scalar() == REVISION
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '99'")
    with pytest.raises(StorageError, match="newer release"):
        PinStore(Database(store.data_dir, store.url)).list_live()
