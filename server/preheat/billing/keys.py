"""API keys. Only their digests are kept."""

import hashlib
import secrets
import time
from collections.abc import Collection
from typing import Any, Literal, NamedTuple

import sqlalchemy as sa

from preheat.billing.database import Database
from preheat.billing.tables import keys
from preheat.errors import SettingsError
from preheat.tables import escape_controls

Role = Literal["user", "admin", "metrics"]

STALE_SECONDS = 0.25
"""How long a server may go by what it last read of a key."""
_MAX_NAME_LENGTH = 64
_HINT_LENGTH = 7


class Key(NamedTuple):
    name: str
    tenant: str
    role: Role = "user"
    budget: int | None = None
    monthly_budget: int | None = None
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    hint: str = ""
    """The first characters of the secret."""
    created_at: float = 0.0
    revoked_at: float | None = None

    @property
    def has_budget(self) -> bool:
        return self.budget is not None or self.monthly_budget is not None


OPERATOR = Key("", "", "admin")
"""Whoever has the key given at start-up, or anyone where there are no keys."""


class Lookup(NamedTuple):
    key: Key | None
    any_exist: bool
    """Revoked keys count, so that revoking the last does not open the server."""


def new_secret() -> str:
    return f"ph-{secrets.token_urlsafe(32)}"


def digest_key(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()


def read_key(connection: sa.Connection, name: str) -> Key | None:
    return next(iter(_read(connection, keys.c.name == name)), None)


class KeyRing:
    def __init__(self, database: Database) -> None:
        self._database = database

    def create(self, key: Key) -> str:
        """Store a new key, and return its secret."""
        _check_names(name=key.name, tenant=key.tenant)
        secret = new_secret()
        with self._database.transaction(writes="keys") as connection:
            if taken := read_key(connection, key.name):
                if taken.revoked_at:
                    reason = "was revoked, and keeps its name in the ledger"
                else:
                    reason = "exists already"
                raise SettingsError(f"The key {key.name!r} {reason}. Choose another name.")
            key = key._replace(hint=secret[:_HINT_LENGTH], created_at=time.time())
            connection.execute(keys.insert().values(digest=digest_key(secret), **key._asdict()))
        return secret

    def update(self, name: str, **changes: Any) -> None:
        _check_names(**{field: changes[field] for field in changes.keys() & {"tenant"}})
        with self._database.transaction(writes="keys") as connection:
            if not (key := read_key(connection, name)) or key.revoked_at:
                if key:
                    raise SettingsError(f"The key {name!r} has been revoked.")
                raise SettingsError(f"There is no key {name!r} in {self._database}.")
            connection.execute(keys.update().where(keys.c.name == name).values(changes))

    def revoke(self, name: str) -> None:
        self.update(name, revoked_at=time.time())

    def all(self) -> list[Key]:
        if not self._database.exists:
            return []
        with self._database.transaction() as connection:
            return _read(connection, sa.true())

    def look_up(self, digests: Collection[str]) -> Lookup:
        """Find the first of these digests that belongs to a valid key."""
        if not self._database.exists:
            return Lookup(None, False)
        with self._database.transaction() as connection:
            for digest in digests:
                if found := _read(connection, (keys.c.digest == digest) & keys.c.revoked_at.is_(None)):
                    return Lookup(found[0], True)
            return Lookup(None, connection.scalar(sa.select(keys.c.name).limit(1)) is not None)


def _read(connection: sa.Connection, condition: sa.ColumnElement[bool]) -> list[Key]:
    query = sa.select(*(keys.c[field] for field in Key._fields)).where(condition).order_by(keys.c.name)
    return list(map(Key._make, connection.execute(query)))


def _check_names(**names: str) -> None:
    for field, name in names.items():
        if not (0 < len(name) <= _MAX_NAME_LENGTH and escape_controls(name) == name and name == name.strip()):
            raise SettingsError(
                f"A {field} needs 1 to {_MAX_NAME_LENGTH} printable characters, with no space at either end."
            )
