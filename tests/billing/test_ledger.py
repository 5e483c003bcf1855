"""The ledger and its commands, in SQLite and in PostgreSQL."""

import csv
import io
import json
import time
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

from preheat.billing import ledger
from preheat.billing.database import Database
from preheat.billing.keys import Key, KeyRing, digest_key
from preheat.billing.ledger import Entry, ReservationRequest
from preheat.billing.prices import Prices
from preheat.billing.receipt import PromptUse, Receipt
from tests.support.storage import Store

DAY = 86_400
RECEIPT = Receipt(prices=Prices(), prompt=PromptUse(1200, 1000), output_tokens=50)  # $0.00055
COST = RECEIPT.total_cost


def entry(number, key="app", user="", at=None, receipt=RECEIPT):
    return Entry(f"request-{number}", Key(key, key, budget=1), user, "model", "completed", receipt, at or time.time())


def record(store, *entries):
    with store.database.transaction(writes="ledger") as connection:
        ledger.record(connection, entries)


def reserve(database, number, least, wanted):
    with database.transaction(writes="ledger") as connection:
        return ledger.reserve(
            connection, ReservationRequest(f"request-{number}", "app", least, wanted), "server"
        ).amount


def test_an_entry_that_is_written_twice_counts_once(store):
    record(store, entry(1), entry(2))
    record(store, entry(2), entry(3))
    assert len(store.usage("request")) == 3
    assert [(row["requests"], row["cost"]) for group in ("key", "user") for row in store.usage(group)] == [
        (3, 3 * COST)
    ] * 2


def test_sums_stay_exact_past_64_bits(store):
    dear = Receipt(prices=Prices(output=10**11 - 1), output_tokens=10**7 + 1)
    record(store, *(entry(day, at=day * DAY, receipt=dear) for day in range(1, 21)))
    assert store.usage()[0]["cost"] == 20 * dear.total_cost > 2**64


def test_servers_that_race_cannot_reserve_more_than_is_left(store):
    store.add_key("app", budget=10 * COST)
    record(store, entry(100))
    with ThreadPoolExecutor(8) as pool:
        amounts = pool.map(
            lambda number: reserve(Database(store.data_dir, store.url), number, COST, 2 * COST), range(8)
        )
    assert sorted(filter(None, amounts)) == [COST, *[2 * COST] * 4]


def test_a_reservation_grows_settles_and_lapses(store, monkeypatch):
    store.add_key("app", budget=4 * COST)
    assert [reserve(store.database, 1, COST, wanted * COST) for wanted in (2, 9)] == [2 * COST, 4 * COST]
    assert reserve(store.database, 2, 1, 1) is None
    record(store, entry(1))
    assert reserve(store.database, 2, 1, 9 * COST) == 3 * COST
    later = time.time() + ledger.LEASE_SECONDS + 1
    monkeypatch.setattr(time, "time", lambda: later)
    assert reserve(store.database, 3, 1, 9 * COST) == 3 * COST


def test_a_monthly_budget_starts_afresh(store):
    store.add_key("app", monthly_budget=2 * COST)
    record(store, entry(1, at=time.time() - 32 * DAY), entry(2))
    assert reserve(store.database, 3, 1, 9 * COST) == COST


def test_the_usage_command(store):
    users = ["=cmd|' /C calc'!A0", "007", "a;=1+1", "\x1b[2J", "Zoë", ""]
    record(
        store, *(entry(number, user=user, at=DAY) for number, user in enumerate(users)), entry(9, "other", at=3 * DAY)
    )
    report = json.loads(store.run("usage", "--by", "day,key", "--until", "1970-01-03", "--json"))
    assert [(row["day"], row["key"], row["requests"], row["hit_rate"]) for row in report["data"]] == [
        ("1970-01-02", "app", 6, 0.8333)
    ]
    assert (report["total"]["cost"], report["total"]["saved"]) == (0.0033, 0.0054)

    rows = list(csv.DictReader(io.StringIO(store.run("usage", "--by", "request", "--key", "app", "--csv"))))
    assert {row["user"] for row in rows} == {"'=cmd|' /C calc'!A0", "'007", "a;'=1+1", "'\\x1b[2J", "Zoë", ""}
    assert {(Decimal(row["cost"]), row["output_price"]) for row in rows} == {(Decimal("0.00055"), "5.00")}

    table = store.run("usage", "--by", "user")
    assert "\x1b" not in table
    assert table.splitlines()[-1].split()[:2] == ["total", "7"]


def test_the_key_commands(tmp_path):
    store = Store(tmp_path)
    assert "no keys" in store.run("keys", "list")
    (secret,) = store.run("keys", "create", "app", "--budget", "2.50", "--rpm", 60).splitlines()
    assert all(secret.encode() not in file.read_bytes() for file in store.data_dir.iterdir())
    store.run("keys", "update", "app", "--rpm", "none", "--tenant", "acme", "--role", "admin", "--monthly-budget", "$1")
    (listed,) = json.loads(store.run("keys", "list", "--json"))
    fields = ("tenant", "role", "budget", "monthly_budget", "requests_per_minute", "spent")
    assert [listed[field] for field in fields] == ["acme", "admin", 2.5, 1, None, 0]
    store.run("keys", "revoke", "app")
    assert KeyRing(store.database).look_up([digest_key(secret)]) == (None, True)
    assert "revoked" in store.run("keys", "list")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["keys", "create", "app"], "exists already"),
        (["keys", "create", "a\nb"], "printable"),
        (["keys", "create", "b", "--budget", "1,5"], "--budget: must be a number"),
        (["keys", "update", "app", "--tpm", "0"], "--tpm: must be a whole number"),
        (["keys", "revoke", "absent"], "There is no key 'absent'"),
        (["keys", "revoke", "\udcff"], "There is no key '?'"),
        (["usage", "--by", "colour"], "--by: cannot group by 'colour'"),
        (["usage", "--database-url", "mysql://a:s3cret@b/c"], "--database-url must look like"),
    ],
    ids=str,
)
def test_mistakes_are_named(tmp_path, arguments, message):
    store = Store(tmp_path)
    store.add_key("app")
    assert message in store.run(*arguments, status=1)


def test_a_database_that_cannot_hold_every_name_is_refused(postgres, tmp_path):
    store = Store(tmp_path, postgres.new_database("ENCODING 'LATIN1' TEMPLATE template0"))
    assert "It must be UTF8" in store.run("keys", "create", "app", status=1)
