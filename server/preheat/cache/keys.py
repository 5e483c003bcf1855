"""The names of pages. A name covers everything that the page's KV depends on, and who may read it."""

import hashlib
import secrets
from enum import IntEnum
from typing import NamedTuple


class Owner(NamedTuple):
    """A scope as it is stored. A salt may be a secret, so only a digest of it is kept."""

    tenant: str
    key: bytes


class Retention(IntEnum):
    """Where KV may be kept after its request has ended. Each includes those before it."""

    NONE = 0
    MEMORY = 1
    DISK = 2


class Scope(NamedTuple):
    """Says whose cache a request uses, and how. Requests share KV only if they have the same tenant and salt."""

    tenant: str = ""
    salt: str = ""
    retention: Retention = Retention.DISK

    @property
    def uses_cache(self) -> bool:
        return self.retention != Retention.NONE

    def owner_for_job(self) -> Owner:
        """A job that uses no cache gets an owner of its own. Its choices still share the prompt, and resume from it."""
        if self.uses_cache:
            return self.owner
        return Owner(self.tenant, secrets.token_bytes(32))

    @property
    def owner(self) -> Owner:
        return Owner(self.tenant, digest_fields(tenant=self.tenant, salt=self.salt))


class Selection(NamedTuple):
    """Entries to erase. A field that is None matches all."""

    tenant: str | None = None
    owner_key: bytes | None = None

    @classmethod
    def of(cls, tenant: str, salt: str | None) -> "Selection":
        return cls(tenant, None if salt is None else Scope(tenant, salt).owner.key)

    def covers(self, owner: Owner) -> bool:
        return self.tenant in (None, owner.tenant) and self.owner_key in (None, owner.key)


def digest_fields(**fields: bytes | str) -> bytes:
    """Each field is tagged and length-prefixed, so that no text can pass from one field to another."""
    digest = hashlib.sha256(b"fields")
    for field in sorted(fields.items()):
        for part in field:
            data = part.encode() if isinstance(part, str) else part
            digest.update(len(data).to_bytes(8) + data)
    return digest.digest()


def root_key(model_key: bytes, owner: Owner) -> bytes:
    return digest_fields(model=model_key, owner=owner.key)


def page_key(parent_key: bytes, tokens: bytes) -> bytes:
    return hashlib.sha256(b"page" + parent_key + tokens).digest()
