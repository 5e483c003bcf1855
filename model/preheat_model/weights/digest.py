"""A digest of a model's files, which changes whenever any weight does."""

import contextlib
import hashlib
from collections.abc import Iterable
from pathlib import Path

from preheat_model.host import cache_folder


def digest_of_files(files: Iterable[Path]) -> bytes:
    return hashlib.sha256(b"".join(map(_file_digest, files))).digest()


def _file_digest(file: Path) -> bytes:
    """SHA-256 of the content, remembered until the file is touched: hashing takes a second for each gigabyte."""
    stat = file.stat()
    identity = f"{file.resolve()} {stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
    memo = cache_folder() / "digests" / hashlib.sha256(identity.encode()).hexdigest()
    if memo.exists() and len(digest := memo.read_bytes()) == hashlib.sha256().digest_size:
        return digest
    with file.open("rb") as content:
        digest = hashlib.file_digest(content, "sha256").digest()
    with contextlib.suppress(OSError):  # a read-only cache folder only costs time
        memo.parent.mkdir(parents=True, exist_ok=True)
        memo.write_bytes(digest)
    return digest
