"""The operator's key that `--generate-api-key` makes. Only its digest is kept."""

import os
import tempfile
from pathlib import Path

from preheat.billing.keys import digest_key, new_secret
from preheat.errors import SettingsError

KEY_FILE = "api-key.sha256"


def stored_key_digest(data_dir: Path) -> tuple[str, str | None]:
    """The digest of the folder's key, and the key itself if it had to be made just now."""
    if digest := read_key_digest(data_dir):
        return digest, None
    key = new_secret()
    write_key_digest(data_dir, digest_key(key))
    return digest_key(key), key


def read_key_digest(data_dir: Path) -> str | None:
    file = data_dir / KEY_FILE
    try:
        digest = file.read_text(errors="replace").strip()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise SettingsError(f"Cannot read {file}: {error.strerror}.") from None
    if len(digest) != len(digest_key("")) or not digest.isascii():
        raise SettingsError(f"{file} is damaged. Delete it to have a new key made.")
    return digest


def write_key_digest(data_dir: Path, digest: str) -> None:
    try:
        data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        # A temporary file is readable by its owner alone.
        with tempfile.NamedTemporaryFile("w", dir=data_dir, delete=False) as draft:
            print(digest, file=draft, flush=True)
            os.fsync(draft.fileno())
        Path(draft.name).replace(data_dir / KEY_FILE)
    except OSError as error:
        raise SettingsError(f"Cannot keep an API key in {data_dir}: {error.strerror}.") from None
