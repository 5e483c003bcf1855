"""Decides at start-up whether callers need an API key, and which key is the operator's."""

from preheat.billing.key_file import KEY_FILE, stored_key_digest
from preheat.billing.keys import KeyRing, digest_key
from preheat.errors import SettingsError
from preheat.startup.settings import Settings


def require_guarded(settings: Settings, *, is_loopback: bool) -> None:
    if not (is_loopback or settings.allow_no_key or needs_key(settings)):
        raise SettingsError(
            f"--host {settings.host} opens the server to other machines. "
            "Set --api-key, or pass --allow-no-key. Or first run `preheat keys create NAME`."
        )


def needs_key(settings: Settings) -> bool:
    return bool(settings.api_key or settings.generate_api_key or KeyRing(settings.database()).look_up(()).any_exist)


def operator_digest(settings: Settings) -> str | None:
    if settings.api_key:
        return digest_key(settings.api_key)
    if not settings.generate_api_key:
        return None
    digest, new_key = stored_key_digest(settings.data_dir)
    if new_key:
        print(f"Your API key, shown only this once: {new_key}", flush=True)
    else:
        print(f"Using the API key made earlier. Delete {settings.data_dir / KEY_FILE} to get a new one.", flush=True)
    return digest
