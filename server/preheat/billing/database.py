"""The SQLite file that holds what users were promised. Alembic brings an older one up to date."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Lock
from typing import Any

import sqlalchemy as sa

from preheat.errors import StorageError
from preheat_model.errors import first_line

metadata = sa.MetaData()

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


class Database:
    """Made at the first write, so a server whose users pin nothing has none. Any thread may use it."""

    def __init__(self, data_dir: Path) -> None:
        self.file = data_dir / "preheat.sqlite"
        self._engine: sa.Engine | None = None
        self._opening = Lock()

    @property
    def exists(self) -> bool:
        return self._engine is not None or self.file.exists()

    @contextmanager
    def transaction(self, *, writes: bool) -> Iterator[sa.Connection]:
        """One that writes excludes all other writers from its start, and is on disk at its end."""
        try:
            with self._open().begin() as connection:
                connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")
                yield connection
        except (OSError, sa.exc.SQLAlchemyError) as error:
            raise StorageError(f"Cannot use {self.file}: {first_line(getattr(error, 'orig', error))}.") from None

    def _open(self) -> sa.Engine:
        with self._opening:
            if self._engine is None:
                self.file.parent.mkdir(0o700, parents=True, exist_ok=True)
                if not self.file.exists():
                    self.file.touch(0o600)
                url = sa.URL.create("sqlite", database=str(self.file))
                engine = sa.create_engine(url, connect_args={"timeout": 10, "isolation_level": None}, max_overflow=-1)
                sa.event.listen(engine, "connect", _configure)
                self._migrate(engine)
                self._engine = engine
            return self._engine

    def _migrate(self, engine: sa.Engine) -> None:
        from alembic import command, config, util  # slow to import

        settings = config.Config()
        settings.set_main_option("script_location", "preheat.billing:migrations")
        with engine.begin() as connection:
            connection.exec_driver_sql("BEGIN IMMEDIATE")
            settings.attributes["connection"] = connection
            try:
                command.upgrade(settings, "head")
            except util.CommandError:
                raise StorageError(f"{self.file} was written by a newer release of Preheat.") from None


def _configure(connection: Any, _: Any) -> None:
    connection.execute("PRAGMA journal_mode = WAL")
    connection.execute("PRAGMA synchronous = FULL")
