"""Reads the ledger, summed or row by row."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import date
from typing import Any, NamedTuple

import sqlalchemy as sa

from preheat.billing.database import Database
from preheat.billing.keys import Key
from preheat.billing.ledger import Spending, join_sum, spending, split_sum
from preheat.billing.tables import PRICED, SUMMED, key_days, ledger, user_days
from preheat.errors import RequestError

GROUPS = ("key", "user", "day", "model", "tenant", "request")
COUNTS = ("requests", *SUMMED[:-2])
AMOUNTS = SUMMED[-2:]
_OF_A_REQUEST = ("request", "ended_at", "key", "tenant", "user", "model", "outcome")
PRICES = tuple(f"{name}_price" for name in PRICED)

Row = dict[str, Any]


class UsageQuery(NamedTuple):
    groups: Sequence[str] = ("key",)
    first_day: date | None = None
    last_day: date | None = None
    filters: Mapping[str, str] = {}
    """The values that rows must have for key, user, model or tenant."""

    @property
    def labels(self) -> Sequence[str]:
        if "request" in self.groups:
            return _OF_A_REQUEST
        return self.groups

    @property
    def columns(self) -> list[str]:
        details = ("long_written_tokens", "credited_tokens", *PRICES) if "request" in self.groups else ()
        return [*self.labels, *COUNTS, "hit_rate", *AMOUNTS, *details]


def parse_groups(text: str, field: str) -> list[str]:
    groups = list(dict.fromkeys(text.lower().replace(",", " ").split()))
    if unknown := [group for group in groups if group not in GROUPS]:
        raise RequestError(f"{field}: cannot group by {unknown[0][:40]!r}, only by {', '.join(GROUPS)}.", param=field)
    return groups


def read_usage(database: Database, query: UsageQuery, limit: int | None = None) -> Iterator[Row]:
    """Amounts and prices are in pico-dollars."""
    if not database.exists:
        return
    if "request" in query.groups:
        table = ledger
    elif "user" in (*query.groups, *query.filters):
        table = user_days
    else:
        table = key_days
    conditions = [table.c[name] == value for name, value in query.filters.items()]
    conditions += [table.c.day >= query.first_day.isoformat()] if query.first_day else []
    conditions += [table.c.day <= query.last_day.isoformat()] if query.last_day else []
    with database.transaction() as connection:
        if table is ledger:
            select = ledger.select().where(*conditions).order_by(ledger.c.ended_at).limit(limit)
            for entry in connection.execute(select.execution_options(yield_per=1000)).mappings():
                yield with_hit_rate({**entry, "requests": 1})
            return
        groups = [table.c[name] for name in query.groups]
        sums = [*(sa.func.sum(table.c[name]) for name in COUNTS), *split_sum(table.c.cost), *split_sum(table.c.saved)]
        summed = sa.select(*groups, *sums).where(*conditions).group_by(*groups).order_by(*groups).limit(limit)
        for row in connection.execute(summed):
            labels = row[: len(groups)]
            counts = [int(count or 0) for count in row[len(groups) : -4]]
            values = [*labels, *counts, join_sum(row[-4:-2]), join_sum(row[-2:])]
            yield with_hit_rate(dict(zip([*query.groups, *COUNTS, *AMOUNTS], values, strict=True)))


def total_of(rows: Sequence[Row]) -> Row:
    return with_hit_rate({name: sum(row[name] for row in rows) for name in (*COUNTS, *AMOUNTS)})


def with_hit_rate(row: Row) -> Row:
    prompt_tokens = row["plain_tokens"] + row["cached_tokens"] + row["written_tokens"]
    row["hit_rate"] = round(row["cached_tokens"] / max(prompt_tokens, 1), 4)
    return row


def spending_of(database: Database, keys: Sequence[Key]) -> list[Spending]:
    if not keys:
        return []
    with database.transaction() as connection:
        return [spending(connection, key.name) for key in keys]
