"""Writes the ledger and holds budgets. Each function needs the ledger's lock, and is safe to repeat."""

import time
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import asdict
from typing import Any, Literal, NamedTuple

import sqlalchemy as sa

from preheat.billing.database import upsert
from preheat.billing.keys import Key, read_key
from preheat.billing.receipt import Receipt
from preheat.billing.tables import SUMMED, key_days, ledger, reservations, user_days

Outcome = Literal["completed", "cancelled", "failed"]

LEASE_SECONDS = 60
"""A reservation lapses this long after its server last renewed it."""
_SPLIT = 10**9


class Entry(NamedTuple):
    request_id: str
    key: Key
    user: str
    model: str
    outcome: Outcome
    receipt: Receipt
    ended_at: float

    def row(self) -> dict[str, Any]:
        receipt = self.receipt
        prompt = self.receipt.prompt
        return {
            "request": self.request_id,
            "ended_at": self.ended_at,
            "day": day_of(self.ended_at),
            "key": self.key.name,
            "tenant": self.key.tenant,
            "user": self.user,
            "model": self.model,
            "outcome": self.outcome,
            "plain_tokens": prompt.plain,
            "cached_tokens": prompt.cached,
            "written_tokens": prompt.written,
            "long_written_tokens": prompt.written_long,
            "credited_tokens": prompt.credited,
            "output_tokens": receipt.output_tokens,
            "reasoning_tokens": receipt.reasoning_tokens,
            "cost": receipt.total_cost,
            "saved": receipt.saved,
        } | {f"{name}_price": price for name, price in asdict(receipt.prices).items()}


class ReservationRequest(NamedTuple):
    """The whole amount that a request wants held, and the least that would be of use to it."""

    request_id: str
    key_name: str
    least: int
    wanted: int


class Spending(NamedTuple):
    total: int = 0
    this_month: int = 0

    def left_of(self, key: Key) -> int | None:
        limits = ((key.budget, self.total), (key.monthly_budget, self.this_month))
        return min((max(limit - spent, 0) for limit, spent in limits if limit is not None), default=None)


class Grant(NamedTuple):
    amount: int | None
    """The amount that is reserved, or None if the budget does not cover the least that was asked for."""
    left: int = 0
    held_by_others: int = 0


def day_of(seconds: float) -> str:
    return time.strftime("%Y-%m-%d", time.gmtime(seconds))


def split_sum(amounts: sa.ColumnElement[int]) -> list[sa.ColumnElement[int]]:
    """SQLite's sums overflow at nine million dollars, so amounts are summed in two parts. See `join_sum`."""
    return [sa.func.sum(amounts // _SPLIT), sa.func.sum(amounts % _SPLIT)]


def join_sum(parts: Sequence[Any]) -> int:
    high, low = parts
    return int(high or 0) * _SPLIT + int(low or 0)


_FIRST_DAY = sa.bindparam("first_day", type_=sa.Text)
_SPENDING = sa.select(
    *split_sum(key_days.c.cost), *split_sum(sa.case((key_days.c.day >= _FIRST_DAY, key_days.c.cost), else_=0))
).where(key_days.c.key == sa.bindparam("name"))


def spending(connection: sa.Connection, key_name: str) -> Spending:
    sums = connection.execute(_SPENDING, {"name": key_name, "first_day": day_of(time.time())[:-2] + "01"}).one()
    return Spending(join_sum(sums[:2]), join_sum(sums[2:]))


def reserve(connection: sa.Connection, request: ReservationRequest, server_id: str) -> Grant:
    key = read_key(connection, request.key_name)
    now = time.time()
    if key is None or key.revoked_at:
        return Grant(None)
    if (left := spending(connection, key.name).left_of(key)) is None:
        return Grant(request.wanted)
    others = (
        reservations.c.key == key.name,
        reservations.c.request != request.request_id,
        reservations.c.expires_at > now,
    )
    held = int(connection.scalar(sa.select(sa.func.sum(reservations.c.amount)).where(*others)) or 0)
    amount = min(request.wanted, max(left - held, 0))
    if amount < request.least:
        return Grant(None, left, held)
    hold = {"amount": amount, "expires_at": now + LEASE_SECONDS}
    insert = upsert(connection, reservations).values(request=request.request_id, key=key.name, server=server_id, **hold)
    connection.execute(insert.on_conflict_do_update(index_elements=["request"], set_=hold))
    return Grant(amount, left, held)


def release(connection: sa.Connection, request_ids: Collection[str]) -> None:
    if request_ids:
        is_named = reservations.c.request == sa.bindparam("id")
        connection.execute(reservations.delete().where(is_named), [{"id": each} for each in request_ids])


def maintain_reservations(connection: sa.Connection, server_id: str, dead_server_ids: Collection[str]) -> None:
    now = time.time()
    connection.execute(
        reservations.update().where(reservations.c.server == server_id).values(expires_at=now + LEASE_SECONDS)
    )
    connection.execute(
        reservations.delete().where(reservations.c.server.in_(dead_server_ids) | (reservations.c.expires_at < now))
    )


def record(connection: sa.Connection, entries: Sequence[Entry]) -> None:
    if not entries:
        return
    rows = [entry.row() for entry in entries]
    new = set(connection.scalars(upsert(connection, ledger).on_conflict_do_nothing().returning(ledger.c.request), rows))
    if new:
        _add_to_sums(connection, [row for row in rows if row["request"] in new])
    release(connection, [entry.request_id for entry in entries if entry.key.has_budget])


def _add_to_sums(connection: sa.Connection, rows: list[dict[str, Any]]) -> None:
    for table in (key_days, user_days):
        groups = table.primary_key.columns.keys()
        sums = defaultdict[tuple[str, ...], Counter[str]](Counter)
        for row in rows:
            sums[tuple(row[name] for name in groups)].update({name: row[name] for name in SUMMED}, requests=1)
        insert = upsert(connection, table)
        additions = {name: table.c[name] + insert.excluded[name] for name in ("requests", *SUMMED)}
        connection.execute(
            insert.on_conflict_do_update(index_elements=groups, set_=additions),
            [dict(zip(groups, group, strict=True), **amounts) for group, amounts in sums.items()],
        )
