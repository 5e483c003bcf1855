"""Divides the room for pins equally among the tenants that have any."""

import time
from functools import cached_property
from typing import NamedTuple

import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray

from preheat.billing.tables import pins

BLOCK_TOKENS = 64
"""Pins that overlap count once against a share, in blocks of this many tokens."""
BLOCK_DIGEST = np.dtype(np.uint64)


class PinSize(NamedTuple):
    digest: bytes
    num_tokens: int
    blocks: bytes


class PinShare:
    """One tenant's share, whatever the others hold. Use it within one transaction that writes pins."""

    def __init__(self, connection: sa.Connection, tenant: str, max_tokens: int) -> None:
        self._connection = connection
        self._tenant = tenant
        self._is_live = pins.c.expires_at > time.time()
        others = sa.select(sa.func.count(pins.c.tenant.distinct())).where(self._is_live, pins.c.tenant != tenant)
        self._share_tokens = max_tokens // (1 + connection.execute(others).scalar_one())

    def has_room_for(self, new: PinSize) -> bool:
        if self._sum_of_pins() + new.num_tokens <= self._share_tokens:
            return True
        return bool(_running_totals([*self._oldest_first(), new])[-1] <= self._share_tokens)

    @cached_property
    def excess(self) -> set[bytes]:
        """The digests of the pins that no longer fit, since other tenants have come.

        The oldest pins always fill the share. If the latest hit did, a tenant could renew all of its pins in turn.
        """
        if self._sum_of_pins() <= self._share_tokens:
            return set()
        own = self._oldest_first()
        candidates = [pin for pin in own if pin.num_tokens <= self._share_tokens]
        num_fitting = int((_running_totals(candidates) <= self._share_tokens).sum())
        return {pin.digest for pin in own} - {pin.digest for pin in candidates[:num_fitting]}

    def _sum_of_pins(self) -> int:
        """An upper bound on the pinned tokens. It counts overlaps twice, but is much quicker than the exact count."""
        query = sa.select(sa.func.sum(pins.c.num_tokens)).where(self._is_live, pins.c.tenant == self._tenant)
        return self._connection.scalar(query) or 0

    def _oldest_first(self) -> list[PinSize]:
        query = sa.select(*(pins.c[name] for name in PinSize._fields))
        query = query.where(self._is_live, pins.c.tenant == self._tenant)
        query = query.order_by(pins.c.created_at, pins.c.num_tokens, pins.c.digest)
        return list(map(PinSize._make, self._connection.execute(query)))


def _running_totals(sizes: list[PinSize]) -> NDArray[np.int64]:
    """For each pin, the tokens that it and those before it take together."""
    blocks = np.frombuffer(b"".join(size.blocks for size in sizes), BLOCK_DIGEST)
    _, first_places = np.unique(blocks, return_index=True)
    lengths = np.array([size.num_tokens for size in sizes], np.int64)
    num_distinct_blocks = np.sort(first_places).searchsorted((lengths // BLOCK_TOKENS).cumsum())
    return np.asarray(num_distinct_blocks * BLOCK_TOKENS + (lengths % BLOCK_TOKENS).cumsum())
