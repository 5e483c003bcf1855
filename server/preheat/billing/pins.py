"""Pins: promises that a prefix is billed at the cached price for a time. Only digests of the tokens are kept."""

import hashlib
import logging
import time
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
import sqlalchemy as sa

from preheat.billing.database import Database
from preheat.billing.pin_shares import BLOCK_DIGEST, BLOCK_TOKENS, PinShare, PinSize
from preheat.billing.tables import matching, pins
from preheat.cache.keys import Owner, Selection, digest_fields
from preheat.errors import StorageError

logger = logging.getLogger(__name__)

PinStatus = Literal["pinned", "too_short", "no_room", "not_recorded", "cache_off"]


class PinRequest(NamedTuple):
    """Asks to pin the first `num_tokens` of the prompt."""

    num_tokens: int
    ttl_seconds: int


class LivePin(NamedTuple):
    digest: bytes
    num_tokens: int
    ttl_seconds: int
    created_at: float
    expires_at: float


@dataclass
class Pinning:
    """What pins did for one request."""

    covered_tokens: int = 0
    """The longest prefix that a pin covered when the request arrived."""
    statuses: list[PinStatus] = field(default_factory=list)
    """There is one status for each pin request."""
    live: list[LivePin] = field(default_factory=list)
    """The pins on this prompt, made or renewed."""


class Prefixes:
    """Digests of a prompt's prefixes, for one owner and model."""

    def __init__(self, owner: Owner, model: str, token_ids: "array[int]") -> None:
        self.owner = owner
        self.model = model
        self._token_ids = np.array(token_ids, "<i4")

    def __len__(self) -> int:
        return len(self._token_ids)

    def digests(self, lengths: Iterable[int]) -> dict[int, bytes]:
        running = hashlib.sha256(digest_fields(owner=self.owner.key, model=self.model))
        done = 0
        digests = {}
        for length in sorted(set(lengths)):
            running.update(self._token_ids[done:length].data)
            digests[length] = running.digest()
            done = length
        return digests

    def blocks(self, length: int) -> bytes:
        digests = self.digests(range(BLOCK_TOKENS, length + 1, BLOCK_TOKENS)).values()
        return b"".join(digest[: BLOCK_DIGEST.itemsize] for digest in digests)


class PinStore:
    def __init__(self, database: Database, *, min_tokens: int = 0) -> None:
        self._database = database
        self._min_tokens = max(min_tokens, 1)

    def settle(
        self,
        prompt: Prefixes,
        pin_requests: Sequence[PinRequest],
        *,
        arrived_at: float,
        max_tokens: int,
        is_quote: bool = False,
    ) -> Pinning:
        """Renew the pins that the prompt hits and make the new ones, within the tenant's share of `max_tokens`."""
        pinning = Pinning(statuses=["not_recorded"] * len(pin_requests))
        if not (pin_requests or self._database.exists):
            return pinning
        try:
            with self._database.transaction() as connection:
                hit = _pins_on(connection, prompt, arrived_at)
            pinning.covered_tokens = max((pin.num_tokens for pin in hit if pin.created_at <= arrived_at), default=0)
            if hit or pin_requests:
                with self._database.transaction(writes="pins") as connection:
                    connection.execute(pins.delete().where(pins.c.expires_at < arrived_at - _GRACE_SECONDS))
                    share = PinShare(connection, prompt.owner.tenant, max_tokens)
                    _renew(connection, [pin.digest for pin in hit if pin.digest not in share.excess])
                    granted = {
                        pin_request: self._grant(connection, prompt, pin_request, share)
                        for pin_request in sorted(pin_requests)
                    }
                    live = _pins_on(connection, prompt, time.time())
                    if is_quote:
                        connection.rollback()
                pinning.statuses = [granted[pin_request] for pin_request in pin_requests]
                pinning.live = live
        except StorageError as error:
            logger.error("%s Pins that cannot be recorded are not charged.", error)
        return pinning

    def list_live(self, tenant: str | None = None) -> list[tuple[str, str, LivePin]]:
        """Each live pin, as (tenant, model, pin)."""
        if not self._database.exists:
            return []
        query = sa.select(pins.c.tenant, pins.c.model, *_LIVE_PIN).where(pins.c.expires_at > time.time())
        with self._database.transaction() as connection:
            rows = connection.execute(query.where(*matching(pins, Selection(tenant))).order_by(pins.c.expires_at))
            return [(row[0], row[1], LivePin(*row[2:])) for row in rows]

    def erase(self, selection: Selection) -> None:
        if self._database.exists:
            with self._database.transaction(writes="pins") as connection:
                connection.execute(pins.delete().where(*matching(pins, selection)))

    def _grant(
        self, connection: sa.Connection, prompt: Prefixes, pin_request: PinRequest, share: PinShare
    ) -> PinStatus:
        if pin_request.num_tokens < self._min_tokens:
            return "too_short"
        now = time.time()
        (digest,) = prompt.digests([pin_request.num_tokens]).values()
        same = pins.c.digest == digest
        if old_ttl := connection.scalar(sa.select(pins.c.ttl_seconds).where(same, pins.c.expires_at > now)):
            if digest in share.excess:
                return "no_room"
            ttl = max(old_ttl, pin_request.ttl_seconds)
            connection.execute(pins.update().where(same).values(ttl_seconds=ttl, expires_at=now + ttl))
            return "pinned"
        tenant = prompt.owner.tenant
        blocks = prompt.blocks(pin_request.num_tokens)
        if not share.has_room_for(PinSize(digest, pin_request.num_tokens, blocks)):
            return "no_room"
        identity = {"digest": digest, "tenant": tenant, "owner": prompt.owner.key, "model": prompt.model}
        connection.execute(pins.delete().where(same))
        connection.execute(
            pins.insert().values(
                **identity,
                **pin_request._asdict(),
                created_at=now,
                expires_at=now + pin_request.ttl_seconds,
                blocks=blocks,
            )
        )
        return "pinned"


_LIVE_PIN = [pins.c[name] for name in LivePin._fields]
# Expired pins are kept this long, since a request that arrived while one was live may still be waiting.
_GRACE_SECONDS = 3600


def _pins_on(connection: sa.Connection, prompt: Prefixes, now: float) -> list[LivePin]:
    conditions = (pins.c.owner == prompt.owner.key, pins.c.expires_at > now, pins.c.num_tokens <= len(prompt))
    candidates = list(map(LivePin._make, connection.execute(sa.select(*_LIVE_PIN).where(*conditions))))
    digests = prompt.digests(pin.num_tokens for pin in candidates)
    return [pin for pin in candidates if digests[pin.num_tokens] == pin.digest]


def _renew(connection: sa.Connection, digests: list[bytes]) -> None:
    connection.execute(
        pins.update().where(pins.c.digest.in_(digests)).values(expires_at=time.time() + pins.c.ttl_seconds)
    )
