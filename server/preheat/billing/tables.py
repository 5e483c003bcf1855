"""The database's tables. Amounts are pico-dollars, and times are seconds since 1970. Any change needs a migration."""

from typing import Any

import sqlalchemy as sa

from preheat.cache.keys import Selection

metadata = sa.MetaData()

SUMMED = ("plain_tokens", "cached_tokens", "written_tokens", "output_tokens", "reasoning_tokens", "cost", "saved")
PRICED = ("input", "cached", "output", "short_pin", "long_pin")


def _numbers(*names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, sa.BigInteger, nullable=False) for name in names]


def _texts(*names: str, primary_key: bool = False) -> list[sa.Column[Any]]:
    return [sa.Column(name, sa.Text, nullable=False, primary_key=primary_key) for name in names]


pins = sa.Table(
    "pins",
    metadata,
    sa.Column("digest", sa.LargeBinary, primary_key=True),
    sa.Column("tenant", sa.Text, nullable=False),
    sa.Column("owner", sa.LargeBinary, nullable=False),
    sa.Column("model", sa.Text, nullable=False),
    sa.Column("num_tokens", sa.Integer, nullable=False),
    sa.Column("ttl_seconds", sa.Integer, nullable=False),
    sa.Column("created_at", sa.Double, nullable=False),
    sa.Column("expires_at", sa.Double, nullable=False),
    sa.Column("blocks", sa.LargeBinary, nullable=False),
    sa.Index("pins_by_owner", "owner", "expires_at"),
    sa.Index("pins_by_expiry", "expires_at"),
)

keys = sa.Table(
    "keys",
    metadata,
    *_texts("name", primary_key=True),
    *_texts("digest", "hint", "tenant", "role"),
    *(
        sa.Column(name, sa.BigInteger)
        for name in ("budget", "monthly_budget", "requests_per_minute", "tokens_per_minute")
    ),
    sa.Column("created_at", sa.Double, nullable=False),
    sa.Column("revoked_at", sa.Double),
    sa.Index("keys_by_digest", "digest", unique=True),
)

ledger = sa.Table(
    "ledger",
    metadata,
    *_texts("request", primary_key=True),
    sa.Column("ended_at", sa.Double, nullable=False),
    *_texts("day", "key", "tenant", "user", "model", "outcome"),
    *_numbers(*SUMMED, "long_written_tokens", "credited_tokens", *(f"{name}_price" for name in PRICED)),
    sa.Index("ledger_by_day", "day"),
)


def _sums(name: str, *groups: str) -> sa.Table:
    """A table of the ledger's sums by these groups. It is updated in the same transaction as the ledger."""
    columns = [*_texts(*groups, primary_key=True), *_numbers("requests", *SUMMED)]
    return sa.Table(name, metadata, *columns, sqlite_with_rowid=False)


key_days = _sums("key_days", "key", "day", "tenant", "model")
user_days = _sums("user_days", "user", "key", "day", "tenant", "model")

reservations = sa.Table(
    "reservations",
    metadata,
    *_texts("request", primary_key=True),
    *_texts("key", "server"),
    *_numbers("amount"),
    sa.Column("expires_at", sa.Double, nullable=False),
    sa.Index("reservations_by_key", "key"),
)

histories = sa.Table(
    "histories",
    metadata,
    *_texts("id", primary_key=True),
    *_texts("tenant"),
    sa.Column("owner", sa.LargeBinary, nullable=False),
    sa.Column("stored_at", sa.Double, nullable=False),
    sa.Column("data", sa.LargeBinary, nullable=False),
    sa.Index("histories_by_tenant", "tenant", "stored_at"),
)

erasures = sa.Table(
    "erasures",
    metadata,
    *_texts("tenant", primary_key=True),
    sa.Column("owner", sa.LargeBinary, primary_key=True),  # An empty owner stands for all of the tenant's entries.
    *_numbers("number"),
    *_texts("server"),
    sa.Index("erasures_by_number", "number"),
)


def matching(table: sa.Table, selection: Selection) -> list[sa.ColumnElement[bool]]:
    wanted = ((table.c.tenant, selection.tenant), (table.c.owner, selection.owner_key))
    return [column == value for column, value in wanted if value is not None]
