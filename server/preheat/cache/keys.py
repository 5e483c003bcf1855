"""The names of pages. A name covers everything that the page's KV depends on, and who may read it."""

import hashlib
from typing import NamedTuple


class Scope(NamedTuple):
    """Requests share KV only within one scope."""

    tenant: str = ""
    salt: str = ""


def digest_fields(**fields: bytes | str) -> bytes:
    """Each field is tagged and length-prefixed, so that no text can pass from one field to another."""
    digest = hashlib.sha256(b"fields")
    for field in sorted(fields.items()):
        for part in field:
            data = part.encode() if isinstance(part, str) else part
            digest.update(len(data).to_bytes(8) + data)
    return digest.digest()


def root_key(model_key: bytes, scope: Scope) -> bytes:
    return digest_fields(model=model_key, tenant=scope.tenant, salt=scope.salt)


def page_key(parent_key: bytes, tokens: bytes) -> bytes:
    return hashlib.sha256(b"page" + parent_key + tokens).digest()
