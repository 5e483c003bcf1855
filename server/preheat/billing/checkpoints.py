"""SQLite commits to a write-ahead log, and by itself moves that into the database's file only every few megabytes."""

import sqlite3
import threading
import time

import sqlalchemy as sa

_QUIET_SECONDS = 0.05


class Checkpointer:
    """Moves SQLite's write-ahead log into the database file when writes pause.

    A plain copy of the file is then complete. No request waits for a checkpoint.
    """

    def __init__(self, engine: sa.Engine) -> None:
        self._engine = engine
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._num_writes = 0

    def note_write(self) -> None:
        with self._lock:
            self._num_writes += 1
            if self._thread is None:
                # It is no daemon, so a command that has written waits for it before exiting.
                self._thread = threading.Thread(target=self._run, name="checkpointer", daemon=False)
                self._thread.start()

    def wait(self) -> None:
        if thread := self._thread:
            thread.join()

    def _run(self) -> None:
        while True:
            num_writes = self._num_writes
            time.sleep(_QUIET_SECONDS)
            if self._num_writes != num_writes:
                continue
            if self._checkpoint_is_held_up() and threading.main_thread().is_alive():
                continue
            with self._lock:
                if self._num_writes == num_writes:
                    self._thread = None
                    return

    def _checkpoint_is_held_up(self) -> bool:
        """Try a checkpoint. A reader that began before the last write holds it up, until that reader ends."""
        try:
            with self._engine.connect() as connection:
                is_busy, num_frames, num_moved = connection.exec_driver_sql("PRAGMA wal_checkpoint(PASSIVE)").one()
                if is_busy or num_moved < num_frames:
                    return True
                if num_frames:
                    # The first write after a checkpoint restarts the log, which takes an extra sync.
                    # This one changes nothing, and spares a request that wait.
                    connection.exec_driver_sql("PRAGMA user_version = 0")
        except (sqlite3.Error, sa.exc.SQLAlchemyError):
            pass  # The log still holds everything, and the next write tries again.
        return False
