"""What servers on one PostgreSQL share besides the ledger: stored replies, and a log of erasures."""

import contextlib
import secrets
import time
from collections import Counter
from pathlib import Path

import sqlalchemy as sa

from preheat.billing.database import Database, upsert
from preheat.billing.tables import erasures, histories, matching
from preheat.cache.keys import Scope, Selection
from preheat.chat.history import MAX_BYTES_PER_TENANT, History

_TRIMS_PER_FILL = 16


class SharedHistoryStore:
    """Each tenant's oldest go first."""

    def __init__(self, database: Database, max_bytes: int = MAX_BYTES_PER_TENANT) -> None:
        self._database = database
        self._max_bytes = max_bytes
        self._bytes_until_trim = Counter[str]()

    def put(self, scope: Scope, reply_id: str, history: History) -> None:
        data = history.encode()
        tenant = scope.tenant
        row = {"id": reply_id, "tenant": tenant, "owner": scope.owner.key, "stored_at": time.time(), "data": data}
        self._bytes_until_trim[tenant] -= len(data)
        with self._database.transaction(writes=f"histories of {tenant}") as connection:
            connection.execute(histories.insert(), row)
            if self._bytes_until_trim[tenant] < 0:
                self._bytes_until_trim[tenant] = self._max_bytes // _TRIMS_PER_FILL
                running = sa.func.sum(sa.func.length(histories.c.data)).over(order_by=histories.c.stored_at.desc())
                newer = sa.select(histories.c.id, running.label("size")).where(histories.c.tenant == tenant).subquery()
                connection.execute(
                    histories.delete().where(
                        histories.c.id.in_(sa.select(newer.c.id).where(newer.c.size > self._max_bytes))
                    )
                )

    def get(self, tenant: str, reply_id: str) -> History | None:
        with self._database.transaction() as connection:
            data = connection.scalar(sa.select(histories.c.data).where(*_named(tenant, reply_id)))
        return History.decode(data) if data else None

    def delete(self, tenant: str, reply_id: str) -> bool:
        with self._database.transaction(writes=f"histories of {tenant}") as connection:
            return bool(connection.execute(histories.delete().where(*_named(tenant, reply_id))).rowcount)

    def erase(self, selection: Selection) -> None:
        with self._database.transaction(writes=f"histories of {selection.tenant}") as connection:
            connection.execute(histories.delete().where(*matching(histories, selection)))


def _named(tenant: str, reply_id: str) -> list[sa.ColumnElement[bool]]:
    return [histories.c.tenant == tenant, histories.c.id == reply_id.replace("\0", "")]


class ErasureLog:
    """KV is local, so each server must erase its own. A file notes how far it got, in case it was down meanwhile."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._server_id = secrets.token_hex(8)
        self._file: Path = database.data_dir / "erasures-done"
        self._num_done = 0
        with contextlib.suppress(OSError, ValueError):
            self._num_done = int(self._file.read_text())

    def post(self, selection: Selection) -> None:
        with self._database.transaction(writes="erasures") as connection:
            number = (connection.scalar(sa.select(sa.func.max(erasures.c.number))) or 0) + 1
            news = {"number": number, "server": self._server_id}
            insert = upsert(connection, erasures).values(
                tenant=selection.tenant, owner=selection.owner_key or b"", **news
            )
            connection.execute(insert.on_conflict_do_update(index_elements=["tenant", "owner"], set_=news))

    def pending(self) -> list[tuple[int, Selection | None]]:
        """None for this server's own. Those must be noted too, or the next start would take them for another's."""
        query = erasures.select().where(erasures.c.number > self._num_done).order_by(erasures.c.number)
        with self._database.transaction() as connection:
            return [
                (row.number, None if row.server == self._server_id else Selection(row.tenant, row.owner or None))
                for row in connection.execute(query)
            ]

    def note_done(self, number: int) -> None:
        self._num_done = number
        with contextlib.suppress(OSError):
            self._file.parent.mkdir(0o700, parents=True, exist_ok=True)
            self._file.write_text(str(number))
