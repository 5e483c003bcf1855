"""Backups, from and to SQLite and PostgreSQL."""

import shutil
import sqlite3
import stat
import threading
from contextlib import closing

import pytest
import sqlalchemy as sa

from preheat.billing import backups, tables
from preheat.billing.database import Database
from preheat.billing.key_file import read_key_digest, stored_key_digest
from preheat.billing.keys import KeyRing
from preheat.errors import SettingsError, StorageError
from tests.billing.test_ledger import entry, record
from tests.support.live import wait_for
from tests.support.storage import Store


def contents(database):
    with database.snapshot() as connection:
        return {name: set(connection.execute(table.select())) for name, table in tables.metadata.tables.items()}


def test_a_backup_restores_every_row_and_the_generated_key(store, tmp_path):
    original = Store(tmp_path / "original")
    original.add_key("app", budget=10**15)
    record(original, entry(1, user="Zoë"), entry(2))
    digest, _ = stored_key_digest(original.data_dir)
    first = tmp_path / "first.sqlite"
    backups.back_up(original.database, first)
    assert stat.S_IMODE(first.stat().st_mode) == 0o600

    backups.restore(first, store.database)
    assert contents(store.database) == contents(original.database)
    assert read_key_digest(store.data_dir) == digest
    with pytest.raises(StorageError, match="is in use"):
        backups.restore(first, store.database)

    copied = Store(tmp_path / "copied")
    copied.data_dir.mkdir()
    backups.back_up(store.database, copied.database.file)
    assert contents(copied.database) == contents(original.database)


def test_a_backup_is_of_one_moment(store, tmp_path):
    record(store, entry(0))

    def write_between_tables(_connection, statement, *_):
        if isinstance(statement, sa.Select) and statement.get_final_froms() == [tables.ledger]:
            writer = threading.Thread(target=record, args=(Store(store.data_dir, store.url), entry(1)))
            writer.start()
            writer.join()

    with store.database.transaction() as connection:
        sa.event.listen(connection.engine, "before_execute", write_between_tables)
    backups.back_up(store.database, tmp_path / "preheat.sqlite")
    copy = Store(tmp_path)
    assert store.usage()[0]["requests"] == 2
    assert len(copy.usage("request")) == copy.usage()[0]["requests"] == 1


def test_a_bad_file_is_named_and_changes_nothing(tmp_path):
    store = Store(tmp_path / "data")
    store.add_key("app")
    file = tmp_path / "backup.sqlite"
    backups.back_up(store.database, file)
    whole = file.read_bytes()
    with pytest.raises(SettingsError, match="exists"):
        backups.back_up(store.database, file)
    with pytest.raises(SettingsError, match="Cannot write"):
        backups.back_up(store.database, tmp_path / "missing/backup.sqlite")
    with pytest.raises(SettingsError, match="There is no database"):
        backups.back_up(Database(tmp_path), tmp_path / "other.sqlite")

    target = Database(tmp_path / "restored")
    for damaged in (b"", b"name,key\n" * 100, whole[: len(whole) // 2]):
        file.write_bytes(damaged)
        with pytest.raises(SettingsError, match="is damaged, or is not a backup"):
            backups.restore(file, target)
    assert not target.data_dir.exists()


def test_a_plain_copy_becomes_whole_once_an_older_reader_ends(tmp_path):
    store = Store(tmp_path / "data")
    store.add_key("first")

    def keys_in_a_copy():
        shutil.copy(store.database.file, tmp_path)
        with closing(sqlite3.connect(tmp_path / "preheat.sqlite")) as copy:
            return copy.execute("SELECT count(*) FROM keys").fetchone()[0]

    with store.database.snapshot() as reader:
        reader.execute(tables.keys.select()).all()
        store.run("keys", "create", "second")
        store.add_key("third")
    wait_for(lambda: keys_in_a_copy() == len(KeyRing(store.database).all()) == 3, 20)
