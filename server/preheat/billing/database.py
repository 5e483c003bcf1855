"""Where keys, pins and the ledger live: a SQLite file, or PostgreSQL. Alembic makes its tables."""

import sqlite3
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Lock
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from preheat.billing.checkpoints import Checkpointer
from preheat.errors import SettingsError, StorageError
from preheat_model.errors import first_line

REVISION = "2"

# A server that hangs or vanishes must not hold up the others for long.
_POSTGRES_TIMEOUTS = {"connect_timeout": 5, "tcp_user_timeout": 10_000}
_POSTGRES_LOCKING = "SET LOCAL lock_timeout = '15s'; SET LOCAL idle_in_transaction_session_timeout = '10s'"


class Database:
    """Any thread may use it. A SQLite file is made when it is first needed."""

    def __init__(self, data_dir: Path, url: str | None = None) -> None:
        self.data_dir = data_dir
        self.file = data_dir / "preheat.sqlite"
        self.is_remote = bool(url)
        if url:
            self._url = _postgres_url(url)
        else:
            self._url = sa.URL.create("sqlite", database=str(self.file))
        self._engine: sa.Engine | None = None
        self._checkpointer: Checkpointer | None = None
        self._opening = Lock()

    def __str__(self) -> str:
        """The database's location, without its password."""
        if self.is_remote:
            return f"the PostgreSQL database {self._url.database}"
        return str(self.file)

    @property
    def exists(self) -> bool:
        return self._engine is not None or self.is_remote or self.file.exists()

    @contextmanager
    def transaction(self, *, writes: str | None = None) -> Iterator[sa.Connection]:
        """Open a transaction.

        One that writes names a topic in `writes`: it locks out that topic's other writers, and is on disk when it ends.
        """
        with self._naming_failures(), self._begin(self._open(), writes) as connection:
            yield connection
        if writes and self._checkpointer:
            self._checkpointer.note_write()

    @contextmanager
    def snapshot(self) -> Iterator[sa.Connection]:
        """A transaction in which every table is read as it was at one moment. SQLite's always are."""
        with self.transaction() as connection:
            if self.is_remote:
                connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
            yield connection

    def is_sound(self) -> bool:
        """Whether the SQLite file is an undamaged database of ours."""
        with suppress(sa.exc.DatabaseError), sa.create_engine(self._url, poolclass=sa.NullPool).connect() as connection:
            is_intact = connection.exec_driver_sql("PRAGMA integrity_check").scalar() == "ok"
            return is_intact and _revision(connection) is not None
        return False

    def close(self) -> None:
        if self._checkpointer:
            self._checkpointer.wait()
        if self._engine:
            self._engine.dispose()

    @contextmanager
    def _naming_failures(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error, sa.exc.SQLAlchemyError) as error:
            raise StorageError(f"Cannot use {self}: {first_line(getattr(error, 'orig', error))}.") from None

    @contextmanager
    def _begin(self, engine: sa.Engine, topic: str | None) -> Iterator[sa.Connection]:
        with engine.begin() as connection:
            if not self.is_remote:
                connection.exec_driver_sql("BEGIN IMMEDIATE" if topic else "BEGIN")
            elif topic:
                lock = zlib.crc32(f"preheat {topic}".encode())
                connection.exec_driver_sql(f"{_POSTGRES_LOCKING}; SELECT pg_advisory_xact_lock({lock})")
            yield connection

    def _open(self) -> sa.Engine:
        with self._opening:
            if self._engine is None:
                engine = self._postgres_engine() if self.is_remote else self._sqlite_engine()
                with self._begin(engine, None) as connection:
                    is_current = _revision(connection) == REVISION
                if not is_current:
                    self._migrate(engine)
                if not self.is_remote:
                    self._checkpointer = Checkpointer(engine)
                    self._checkpointer.note_write()  # A migration, or a server that was killed, may have left a log.
                self._engine = engine
            return self._engine

    def _postgres_engine(self) -> sa.Engine:
        arguments = _POSTGRES_TIMEOUTS | {"client_encoding": "utf8"}
        try:
            engine = sa.create_engine(self._url, connect_args=arguments, pool_pre_ping=True, hide_parameters=True)
        except ImportError:
            raise SettingsError('PostgreSQL needs its driver: pip install ".[postgres]"') from None
        with engine.connect() as connection:
            encoding = connection.exec_driver_sql("SHOW server_encoding").scalar()
        if encoding != "UTF8":  # A row that cannot be encoded would hold up the ledger.
            raise StorageError(f"The encoding of {self} is {encoding}. It must be UTF8.")
        return engine

    def _sqlite_engine(self) -> sa.Engine:
        self.data_dir.mkdir(0o700, parents=True, exist_ok=True)
        if not self.file.exists():
            self.file.touch(0o600)
        arguments = {"timeout": 10, "isolation_level": None}
        engine = sa.create_engine(self._url, connect_args=arguments, max_overflow=-1, hide_parameters=True)
        sa.event.listen(engine, "connect", _configure)
        return engine

    def _migrate(self, engine: sa.Engine) -> None:
        from alembic import command, config  # Alembic is slow to import.

        settings = config.Config()
        settings.set_main_option("script_location", "preheat.billing:migrations")
        with self._begin(engine, "schema") as connection:
            revision = _revision(connection)
            if revision not in (None, REVISION):
                raise StorageError(f"{self} has version {revision}, not {REVISION}. Is it from a newer release?")
            settings.attributes["connection"] = connection
            command.upgrade(settings, "head")


def upsert(connection: sa.Connection, table: sa.Table) -> postgresql.Insert | sqlite.Insert:
    """An insert that can say what to do on a conflict."""
    if connection.dialect.name == "sqlite":
        return sqlite.insert(table)
    return postgresql.insert(table)


def _revision(connection: sa.Connection) -> str | None:
    is_versioned = sa.inspect(connection).has_table("alembic_version")
    if is_versioned:
        return connection.exec_driver_sql("SELECT version_num FROM alembic_version").scalar()
    return None


def _postgres_url(text: str) -> sa.URL:
    try:
        url = sa.make_url(text)
    except (ValueError, sa.exc.ArgumentError):
        url = None
    if url is None or url.get_backend_name() not in ("postgres", "postgresql"):
        raise SettingsError("--database-url must look like postgresql://user:password@host/database.")
    return url.set(drivername="postgresql+psycopg")


def _configure(connection: Any, _: Any) -> None:
    connection.execute("PRAGMA journal_mode = WAL")
    connection.execute("PRAGMA synchronous = FULL")
