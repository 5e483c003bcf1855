"""The disk tier's folder: a catalog, and one checksummed file for each page.

A file is written after its row and removed before it. So a crash can leave a row without a file, which is a miss,
but no file that the cap does not count. Nothing is synced: after a power cut, the checksum tells what survived.
"""

import contextlib
import logging
import os
import secrets
import sqlite3
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import xxhash

from preheat.cache.keys import Selection
from preheat.cache.stores.base import Buffer
from preheat.cache.stores.catalog import FORMAT_VERSION, Catalog, NewerFormatError
from preheat.cache.stores.damage import may_be_damage
from preheat.errors import StorageError
from preheat_model.errors import first_line

logger = logging.getLogger(__name__)

_MAGIC = b"preheat kv" + FORMAT_VERSION.to_bytes(6)
HEADER_BYTES = len(_MAGIC) + 16
_ABANDONED_AFTER_SECONDS = 600


class CacheFolder:
    def __init__(self, data_dir: Path) -> None:
        self.path = data_dir / "cache"
        self._pages = self.path / "pages"
        self._open()

    def reopen(self) -> None:
        """Checks the catalog again. It may have been damaged since, or another server may have replaced it."""
        previous = self.catalog
        self._open()
        previous.close()

    def _open(self) -> None:
        for folder in (self.path.parent, self.path, self._pages):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        file = self.path / "catalog.sqlite"
        try:
            self.catalog = Catalog(file)
        except Exception as error:
            if not may_be_damage(error):
                raise
            # The error's own text is left out, since it can quote a row.
            logger.warning("The catalog in %s is damaged, so the disk cache was emptied.", self.path)
            file.unlink(missing_ok=True)
            self.catalog = Catalog(file)
            self.remove_strays()

    def write(self, key: bytes, kv: Buffer) -> None:
        file = self._pages / key.hex()
        # The suffix is random, since servers in two containers may share a process id.
        draft = file.with_suffix(f".{secrets.token_hex(8)}")
        try:
            with open(draft, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as stream:
                stream.write(_header(key, kv))
                stream.write(kv.data)
            draft.replace(file)
        except OSError:
            draft.unlink(missing_ok=True)
            raise

    def read(self, key: bytes, kv: Buffer) -> bool:
        try:
            with (self._pages / key.hex()).open("rb", buffering=0) as stream:
                header = stream.read(HEADER_BYTES)
                size = stream.readinto(kv.data)
            problem = "" if size == len(kv) and header == _header(key, kv) else "it is damaged"
        except OSError as error:
            problem = str(error.strerror)
        if problem:
            logger.warning("A page of the disk cache will be computed again (%s: %s).", key.hex()[:12], problem)
        return not problem

    def remove(self, keys: Sequence[bytes]) -> None:
        for key in keys:
            (self._pages / key.hex()).unlink(missing_ok=True)
        self.catalog.remove(keys)

    def erase(self, selection: Selection) -> int:
        with self.catalog.transaction():
            self.remove(keys := self.catalog.selected(selection))
        self.remove_strays()
        return len(keys)

    def expire(self, now: float, expiry_seconds: float) -> None:
        with self.catalog.transaction():
            self.catalog.cap_last_use(now)
            self.remove(self.catalog.unused_since(now - expiry_seconds, now))
        self.remove_strays()

    def remove_strays(self) -> None:
        """Remove the files that the catalog does not list.

        Recent temporary files stay: another server may be writing them.
        """
        files = list(self._pages.iterdir())  # Files are listed first, so that every finished file's row is seen below.
        listed = {key.hex() for key in self.catalog.keys()}  # noqa: SIM118
        for file in files:
            with contextlib.suppress(FileNotFoundError):
                if file.stem not in listed or (
                    file.suffix and file.stat().st_mtime < time.time() - _ABANDONED_AFTER_SECONDS
                ):
                    file.unlink()


@contextlib.contextmanager
def existing_folder(data_dir: Path) -> Iterator[CacheFolder | None]:
    """Open the cache folder for a caller that has no disk tier. A folder that does not exist is not made."""
    try:
        if (data_dir / "cache").exists():
            folder = CacheFolder(data_dir)
            with contextlib.closing(folder.catalog):
                yield folder
        else:
            yield None
    except (OSError, sqlite3.Error, NewerFormatError) as error:
        raise StorageError(f"Cannot use the cache in {data_dir}: {first_line(error)}.") from None


def erase_stored(data_dir: Path, selection: Selection) -> int:
    with existing_folder(data_dir) as folder:
        return folder.erase(selection) if folder else 0


def _header(key: bytes, kv: Buffer) -> bytes:
    """The checksum covers the key, so a file is of no use under another name."""
    checksum = xxhash.xxh3_128(key)
    checksum.update(kv.data)
    return _MAGIC + checksum.digest()
