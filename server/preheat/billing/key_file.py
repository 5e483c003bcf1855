"""The operator's key that `--generate-api-key` makes. Only its digest is kept."""

import os
import tempfile
from pathlib import Path

from preheat.billing.keys import digest_key, new_secret
from preheat.errors import SettingsError

KEY_FILE = "api-key.sha256"


def stored_key_digest(data_dir: Path) -> tuple[str, str | None]:
    """The digest of the folder's key, and the key itself if it had to be made just now."""
    file = data_dir / KEY_FILE
    try:
        if file.exists():
            digest = file.read_text(errors="replace").strip()
            if len(digest) != len(digest_key("")) or not digest.isascii():
                raise SettingsError(f"{file} is damaged. Delete it to have a new key made.")
            return digest, None
        key = new_secret()
        data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=data_dir, delete=False) as draft:  # readable by its owner alone
            print(digest_key(key), file=draft, flush=True)
            os.fsync(draft.fileno())
        Path(draft.name).replace(file)
    except OSError as error:
        raise SettingsError(f"Cannot keep an API key in {data_dir}: {error.strerror}.") from None
    return digest_key(key), key
