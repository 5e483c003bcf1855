"""Each server holds a lock on a file of its own, so that the others on its data folder can tell when it has died."""

import contextlib
import fcntl
import secrets
from pathlib import Path
from typing import IO


class LivenessLock:
    """If the folder cannot be written, no server is known to be dead."""

    def __init__(self, data_dir: Path) -> None:
        self.server_id = secrets.token_hex(8)
        self._folder = data_dir / "servers"
        self._lock: IO[bytes] | None = None

    def acquire(self) -> None:
        if self._lock is None:
            with contextlib.suppress(OSError):
                self._folder.mkdir(0o700, parents=True, exist_ok=True)
                draft = self._folder / self.server_id
                draft.touch(0o600)
                self._lock = draft.open("rb")
                fcntl.flock(self._lock, fcntl.LOCK_EX)
                draft.rename(draft.with_suffix(".lock"))

    def dead_server_ids(self) -> list[str]:
        dead = []
        for file in self._folder.glob("*.lock"):
            with contextlib.suppress(OSError), file.open("rb") as stream:
                fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
                dead.append(file.stem)
        return dead

    def forget(self, server_ids: list[str]) -> None:
        for server_id in server_ids:
            with contextlib.suppress(OSError):
                (self._folder / f"{server_id}.lock").unlink()
