"""Callers' names in a CSV file and in a table."""

import csv
import io
import itertools
import re

from preheat.billing import statements
from preheat.billing.keys import KeyRing
from preheat.billing.usage import UsageQuery
from tests.billing.test_ledger import entry, record
from tests.support.storage import Store

ORDINARY = [
    "山田\u3000太郎",
    "Jean\u00a0Dupont",
    "نیک\u200cبخت",
    "Ana 👩\u200d💻",
    "O'Brien, Pat",
    "Smith; Jo",
    "CORP\\nancy",
    "550e8400-e29b-41d4-a716-446655440000",
    "42@example.com",
    "_service",
]
NOT_TEXT = ["=1+1", "+1", "-1", "@A1", "\uff1d1", " =1", "007", "1e5", "1-Jan", "2027-01-04", "$5", "#N/A", "'a"]


def exported(folder, names):
    store = Store(folder)
    record(store, *(entry(f"{number:05}", user=name, at=1) for number, name in enumerate(names)))
    rows = sorted(store.usage("request"), key=lambda row: row["request"])
    statements.write_csv(UsageQuery(["request"]), rows, text := io.StringIO())
    return [row["user"] for row in csv.DictReader(io.StringIO(text.getvalue()))]


def test_only_what_a_spreadsheet_would_misread_is_marked(tmp_path):
    assert exported(tmp_path, ORDINARY + NOT_TEXT) == ORDINARY + [f"'{name}" for name in NOT_TEXT]
    table = statements.as_table(UsageQuery(["user"]), Store(tmp_path).usage("user"))
    assert all(name in table for name in ORDINARY)


def test_no_two_users_share_a_cell_and_no_cell_holds_a_formula(tmp_path):
    pieces = ["a", "'", ";", "=", "\\", "\n", "n", "\u3000", "u3000"]
    names = ["".join(name) for length in range(5) for name in itertools.product(pieces, repeat=length)]
    cells = exported(tmp_path, names)
    assert len(set(cells)) == len(names)
    assert not [cell for cell in cells if re.search(r"(^|;)\s*=|\n", cell)]


def test_a_key_can_have_an_ordinary_name(tmp_path):
    store = Store(tmp_path)
    for name in ORDINARY:
        store.add_key(name)
    assert {key.name for key in KeyRing(store.database).all()} == set(ORDINARY)
