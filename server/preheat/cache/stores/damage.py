"""Tells a damaged catalog from a sound one. SQLite checks its own structure, but has no checksums over values."""

import sqlite3
from typing import get_type_hints

from preheat.cache.keys import Owner, page_key, root_key
from preheat.cache.stores.base import Row

_END_OF_TIME = 1e10  # This is in the year 2286.

# These errors come from the machine or from another process, and may pass. A flipped bit can cause any other.
_PASSING_ERRORS = (
    "SQLITE_BUSY",
    "SQLITE_LOCKED",
    "SQLITE_FULL",
    "SQLITE_IOERR",
    "SQLITE_CANTOPEN",
    "SQLITE_PERM",
    "SQLITE_PROTOCOL",
    "SQLITE_READONLY_DIRECTORY",
    "SQLITE_READONLY_ROLLBACK",
)


class DamageError(sqlite3.DatabaseError):
    pass


_COLUMN_TYPES = tuple(get_type_hints(Row).values())


def may_be_damage(error: Exception) -> bool:
    """SQLite's message can quote the damaged text, and then the error is one of decoding that message."""
    if isinstance(error, sqlite3.DatabaseError):
        return not getattr(error, "sqlite_errorname", "").startswith(_PASSING_ERRORS)
    return isinstance(error, UnicodeDecodeError)


def check_contents(db: sqlite3.Connection) -> None:
    """A row that names the wrong owner would escape erasure, and one with a wrong time would never expire."""
    if db.execute("PRAGMA integrity_check(1)").fetchone() != ("ok",):
        raise DamageError("it fails SQLite's integrity check")
    rows = list(map(Row._make, db.execute(f"SELECT {', '.join(Row._fields)} FROM pages")))
    if any(tuple(map(type, row)) != _COLUMN_TYPES for row in rows):
        raise DamageError("a value has the wrong type")
    if db.execute("SELECT size FROM total").fetchall() != [(sum(row.size for row in rows),)]:
        raise DamageError("its sizes do not add up")
    by_key = {row.key: row for row in rows}
    for row in rows:
        if not _follows_its_parent(row, by_key.get(row.parent)):
            raise DamageError("a page does not match its name")
        if max(abs(row.used_at), abs(row.rank), row.pinned_until) > _END_OF_TIME:
            raise DamageError("a page has an impossible time")


def _follows_its_parent(row: Row, parent: Row | None) -> bool:
    if row.key != page_key(row.parent, row.tokens):
        return False
    if row.depth == 1:
        return row.parent == root_key(row.model, Owner(row.tenant, row.owner))
    if parent is None:  # It was evicted or dropped first.
        return True
    return (row.tenant, row.owner, row.model) == (parent.tenant, parent.owner, parent.model)
