"""A backup is a SQLite database of the usual schema, whichever kind of database it was taken from."""

import shutil
import tempfile
from contextlib import closing
from pathlib import Path

import sqlalchemy as sa

from preheat.billing import tables
from preheat.billing.database import Database
from preheat.billing.key_file import read_key_digest, write_key_digest
from preheat.errors import SettingsError, StorageError

# Reservations end with their servers, and stored responses are users' text, which a backup would keep past an erasure.
_TABLES = [table for table in tables.metadata.sorted_tables if table not in (tables.reservations, tables.histories)]
_GENERATED_KEY = sa.Table("generated_key", sa.MetaData(), sa.Column("digest", sa.Text, nullable=False))
_ROWS_PER_BATCH = 10_000

RowCounts = dict[str, int]
"""The number of rows in each table."""


def back_up(database: Database, file: Path) -> RowCounts:
    """Servers may go on writing. The file appears only once it is whole."""
    if file.exists():
        raise SettingsError(f"{file} exists. Remove it, or choose another name.")
    if not database.exists:
        raise SettingsError(f"There is no database in {database.data_dir}.")
    try:
        with tempfile.TemporaryDirectory(dir=file.parent) as scratch:
            with closing(Database(Path(scratch))) as copy:
                counts = _copy_rows(database, copy)
                if digest := read_key_digest(database.data_dir):
                    _add_generated_key(copy, digest)
            copy.file.replace(file)
    except OSError as error:
        raise SettingsError(f"Cannot write {file}: {error.strerror}.") from None
    return counts


def restore(file: Path, database: Database) -> RowCounts:
    """It works on a copy, since opening a database may migrate it."""
    with tempfile.TemporaryDirectory() as scratch, closing(Database(Path(scratch))) as copy:
        try:
            shutil.copyfile(file, copy.file)
        except OSError as error:
            raise SettingsError(f"Cannot read {file}: {error.strerror}.") from None
        if not copy.is_sound():
            raise SettingsError(f"{file} is damaged, or is not a backup of Preheat.")
        counts = _copy_rows(copy, database)
        digest = _generated_key(copy)
    if digest and not read_key_digest(database.data_dir):
        write_key_digest(database.data_dir, digest)
    return counts


def _copy_rows(source: Database, target: Database) -> RowCounts:
    """Copy every row as it was at one moment. A failure copies nothing."""
    counts = {}
    with source.snapshot() as reader, target.transaction(writes="ledger") as writer:
        if any(writer.execute(table.select().limit(1)).first() for table in _TABLES):
            raise StorageError(f"{target} is in use. Restore into a new data folder, or a new PostgreSQL database.")
        for table in _TABLES:
            counts[table.name] = 0
            rows = reader.execute(table.select().execution_options(yield_per=_ROWS_PER_BATCH))
            for batch in rows.partitions():
                writer.execute(table.insert(), [row._asdict() for row in batch])
                counts[table.name] += len(batch)
    return counts


def _add_generated_key(backup: Database, digest: str) -> None:
    with backup.transaction(writes="keys") as connection:
        _GENERATED_KEY.create(connection)
        connection.execute(_GENERATED_KEY.insert().values(digest=digest))


def _generated_key(backup: Database) -> str | None:
    with backup.transaction() as connection:
        if not sa.inspect(connection).has_table(_GENERATED_KEY.name):
            return None
        digest: str | None = connection.scalar(_GENERATED_KEY.select())
        return digest
