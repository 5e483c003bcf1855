"""Pins, keys, the ledger with its daily sums, reservations, and what replicas share."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "2"
down_revision = None

_SUMMED = "plain_tokens cached_tokens written_tokens output_tokens reasoning_tokens cost saved"


def _columns(names: str, kind: Any, *, nullable: bool = False, primary_key: bool = False) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=nullable, primary_key=primary_key) for name in names.split()]


def upgrade() -> None:
    op.create_table(
        "pins",
        *_columns("digest", sa.LargeBinary, primary_key=True),
        *_columns("tenant", sa.Text),
        *_columns("owner", sa.LargeBinary),
        *_columns("model", sa.Text),
        *_columns("num_tokens ttl_seconds", sa.Integer),
        *_columns("created_at expires_at", sa.Double),
        *_columns("blocks", sa.LargeBinary),
    )
    op.create_index("pins_by_owner", "pins", ["owner", "expires_at"])
    op.create_index("pins_by_expiry", "pins", ["expires_at"])
    op.create_table(
        "keys",
        *_columns("name", sa.Text, primary_key=True),
        *_columns("digest hint tenant role", sa.Text),
        *_columns("budget monthly_budget requests_per_minute tokens_per_minute", sa.BigInteger, nullable=True),
        *_columns("created_at", sa.Double),
        *_columns("revoked_at", sa.Double, nullable=True),
    )
    op.create_index("keys_by_digest", "keys", ["digest"], unique=True)
    op.create_table(
        "ledger",
        *_columns("request", sa.Text, primary_key=True),
        *_columns("ended_at", sa.Double),
        *_columns("day key tenant user model outcome", sa.Text),
        *_columns(f"{_SUMMED} long_written_tokens credited_tokens", sa.BigInteger),
        *_columns("input_price cached_price output_price short_pin_price long_pin_price", sa.BigInteger),
    )
    op.create_index("ledger_by_day", "ledger", ["day"])
    for name, groups in (("key_days", "key day tenant model"), ("user_days", "user key day tenant model")):
        sums = _columns(f"requests {_SUMMED}", sa.BigInteger)
        op.create_table(name, *_columns(groups, sa.Text, primary_key=True), *sums, sqlite_with_rowid=False)
    op.create_table(
        "reservations",
        *_columns("request", sa.Text, primary_key=True),
        *_columns("key server", sa.Text),
        *_columns("amount", sa.BigInteger),
        *_columns("expires_at", sa.Double),
    )
    op.create_index("reservations_by_key", "reservations", ["key"])
    op.create_table(
        "histories",
        *_columns("id", sa.Text, primary_key=True),
        *_columns("tenant", sa.Text),
        *_columns("owner data", sa.LargeBinary),
        *_columns("stored_at", sa.Double),
    )
    op.create_index("histories_by_tenant", "histories", ["tenant", "stored_at"])
    op.create_table(
        "erasures",
        *_columns("tenant", sa.Text, primary_key=True),
        *_columns("owner", sa.LargeBinary, primary_key=True),
        *_columns("number", sa.BigInteger),
        *_columns("server", sa.Text),
    )
    op.create_index("erasures_by_number", "erasures", ["number"])
