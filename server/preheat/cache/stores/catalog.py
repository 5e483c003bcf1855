"""The list of the pages on disk, in SQLite. All servers on one data folder share it, and so share one cap."""

import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from preheat.cache.eviction import fair_shares
from preheat.cache.keys import Selection
from preheat.cache.nodes import TOKEN_BYTES, PageNode
from preheat.cache.stores.base import Row
from preheat.cache.stores.damage import DamageError, check_contents

FORMAT_VERSION = 1

_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS pages (
    key BLOB PRIMARY KEY, parent BLOB NOT NULL, depth INTEGER NOT NULL, tokens BLOB NOT NULL,
    tenant TEXT NOT NULL, owner BLOB NOT NULL, used_at REAL NOT NULL, rank REAL NOT NULL, pinned_until REAL NOT NULL,
    model BLOB NOT NULL, size INTEGER NOT NULL
);
CREATE INDEX IF NOT EXISTS pages_by_rank ON pages (rank, depth DESC);
CREATE TABLE IF NOT EXISTS total AS SELECT 0 AS size;
CREATE TRIGGER IF NOT EXISTS added AFTER INSERT ON pages BEGIN UPDATE total SET size = size + new.size; END;
CREATE TRIGGER IF NOT EXISTS removed AFTER DELETE ON pages BEGIN UPDATE total SET size = size - old.size; END;
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


class NewerFormatError(Exception):
    pass


class TenantUse(NamedTuple):
    tenant: str
    models: int
    tokens: int
    pinned_tokens: int
    bytes: int


class Catalog:
    """Use it from one thread at a time."""

    def __init__(self, file: Path) -> None:
        """Check the whole file, and raise an error if it is damaged."""
        if not file.exists():
            file.touch(0o600)
        self._db = sqlite3.connect(file, timeout=20, isolation_level=None, check_same_thread=False)
        try:
            self._prepare(file)
        except Exception:
            self.close()
            raise

    def close(self) -> None:
        self._db.close()

    def _prepare(self, file: Path) -> None:
        (version,) = self._db.execute("PRAGMA user_version").fetchone()
        if version > FORMAT_VERSION:
            is_one_bit_off = (version ^ FORMAT_VERSION).bit_count() == 1
            if is_one_bit_off and self._has_our_schema():
                raise DamageError("its version does not match its tables")
            raise NewerFormatError(f"{file} was written by a newer release")
        self._db.execute("PRAGMA secure_delete = ON")  # The tokens are users' text.
        self._db.execute("PRAGMA synchronous = NORMAL")
        if not version:
            self._db.executescript(_SCHEMA)
        if os.access(file, os.W_OK):
            self._db.execute("DELETE FROM total WHERE 0")  # It fails if the header has come to forbid writing.
        self._db.execute("BEGIN")
        with self._db:
            if not self._has_our_schema():
                raise DamageError("its tables are not as they were made")
            check_contents(self._db)
        with suppress(sqlite3.OperationalError):  # This only saves time, and the disk may be full.
            self._db.execute("CREATE INDEX IF NOT EXISTS pages_by_tenant ON pages (tenant)")

    def _has_our_schema(self) -> bool:
        query = "SELECT type, name, tbl_name, sql FROM sqlite_master"
        with closing(sqlite3.connect(":memory:")) as fresh:
            fresh.executescript(_SCHEMA)
            return set(fresh.execute(query)) <= set(self._db.execute(query))

    @contextmanager
    def transaction(self) -> Iterator[None]:
        self._db.execute("BEGIN IMMEDIATE")
        with self._db:
            yield

    @property
    def total_bytes(self) -> int:
        return int(self._db.execute("SELECT size FROM total").fetchone()[0])

    def rows(self, model_key: bytes) -> list[Row]:
        """The model's pages, parents before their children."""
        query = f"SELECT {', '.join(Row._fields)} FROM pages WHERE model = ? ORDER BY depth"
        return list(map(Row._make, self._db.execute(query, [model_key])))

    def keys(self) -> set[bytes]:
        return {key for (key,) in self._db.execute("SELECT key FROM pages")}

    def has(self, key: bytes) -> bool:
        return self._db.execute("SELECT 1 FROM pages WHERE key = ?", [key]).fetchone() is not None

    def add(self, nodes: Sequence[PageNode], model_key: bytes, size: int) -> None:
        rows = [(n.key, n.parent.key, n.depth, n.tokens, *n.root.owner, 0, 0, 0, model_key, size) for n in nodes]
        self._db.executemany("INSERT OR IGNORE INTO pages VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", rows)
        self.touch(nodes)

    def touch(self, nodes: Sequence[PageNode]) -> int:
        """Update the rows of these nodes, and return how many of them exist."""
        changes = "used_at = max(used_at, ?), rank = max(rank, ?), pinned_until = max(pinned_until, ?)"
        rows = [(node.used_at, node.rank, node.pinned_until, node.key) for node in nodes]
        return self._db.executemany(f"UPDATE pages SET {changes} WHERE key = ?", rows).rowcount

    def remove(self, keys: Sequence[bytes]) -> None:
        self._db.executemany("DELETE FROM pages WHERE key = ?", [(key,) for key in keys])

    def over(self, max_bytes: int, now: float) -> list[bytes]:
        """The pages to evict so that the rest fit.

        They go by rank, those within a fair share later, and pinned ones last.
        """
        excess = self.total_bytes - max_bytes
        keys = dict[bytes, None]()
        by_rank = "pinned_until <= ? ORDER BY rank"
        by_expiry = "pinned_until > ? ORDER BY pinned_until"
        surpluses = self._surpluses(max_bytes, now) if excess > 0 else {}
        for condition, spares_shares in ((by_rank, bool(surpluses)), (by_rank, False), (by_expiry, False)):
            if excess <= 0:
                break
            query = f"SELECT key, size, tenant FROM pages WHERE {condition}, depth DESC"
            with closing(self._db.cursor()) as cursor:
                for key, size, tenant in cursor.execute(query, [now]):
                    if key in keys or (spares_shares and surpluses[tenant] <= 0):
                        continue
                    keys[key] = None
                    excess -= size
                    surpluses[tenant] = surpluses.get(tenant, 0) - size
                    if excess <= 0:
                        break
        return list(keys)

    def _surpluses(self, max_bytes: int, now: float) -> dict[str, int]:
        """Each tenant's bytes above its fair share. Empty for a lone tenant, which spares reading every row."""
        if self._db.execute("SELECT (SELECT min(tenant) FROM pages) = (SELECT max(tenant) FROM pages)").fetchone()[0]:
            return {}
        rows = self._db.execute("SELECT tenant, sum(size), max(used_at) FROM pages GROUP BY tenant").fetchall()
        shares = fair_shares({tenant: used_at for tenant, _, used_at in rows}, max_bytes, now)
        return {tenant: size - shares[tenant] for tenant, size, _ in rows}

    def cap_last_use(self, now: float) -> None:
        """A time in the future, from a wrong clock or a flipped bit, would put off the page's expiry."""
        self._db.execute("UPDATE pages SET used_at = :now WHERE used_at > :now", {"now": now})

    def unused_since(self, cutoff: float, now: float) -> list[bytes]:
        query = "SELECT key FROM pages WHERE used_at < ? AND pinned_until <= ?"
        return [key for (key,) in self._db.execute(query, [cutoff, now])]

    def selected(self, selection: Selection) -> list[bytes]:
        query = "SELECT key FROM pages WHERE coalesce(tenant = ?, 1) AND coalesce(owner = ?, 1)"
        return [key for (key,) in self._db.execute(query, selection)]

    def use_by_tenant(self, now: float) -> list[TenantUse]:
        tokens = f"length(tokens) / {TOKEN_BYTES}"
        sums = f"count(DISTINCT model), sum({tokens}), sum({tokens} * (pinned_until > ?)), sum(size)"
        return list(map(TenantUse._make, self._db.execute(f"SELECT tenant, {sums} FROM pages GROUP BY tenant", [now])))
