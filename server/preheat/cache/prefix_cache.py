"""The cache as the scheduler sees it: the device's pool, the tiers below it, and one index over all of them."""

import math
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

from preheat.cache.diagnosis import Evidence, find_continuations
from preheat.cache.index import Match
from preheat.cache.keys import Owner, Retention, Selection, page_key
from preheat.cache.nodes import Node, PageNode, Visit
from preheat.cache.pool import PagePool
from preheat.cache.retention import ReturnModel, last_visit
from preheat.cache.stores.base import Row
from preheat.cache.tier import Tier
from preheat_model.batch import PAGE_SIZE

DEVICE = "device"
TIER_NAMES = (DEVICE, "ram", "disk")
WEEK_SECONDS = 7 * 24 * 3600
_TYPICAL_POSITION = 4096
_ROOMY_PAGES = 4096
_SPENT_GAPS = 4

ComputeSeconds = Callable[[int, int], float]
"""Takes (start position, number of tokens) and gives the seconds to compute them. It is infinite until measured."""


class Hit(NamedTuple):
    known: Match
    resident: Match
    """The part of the prompt whose KV is already on the device."""
    loads: list[tuple[Tier, PageNode]]
    """The pages after `resident`, each with the tier to load it from."""
    num_tokens: int
    is_declined: bool = False

    def by_tier(self, num_loaded: int) -> dict[str, int]:
        """Tokens from each tier, if the first `num_loaded` loads succeed."""
        tokens = dict.fromkeys(TIER_NAMES, 0) | {DEVICE: self.resident.num_tokens}
        for tier, node in self.loads[:num_loaded]:
            tokens[tier.name] += min(PAGE_SIZE, self.num_tokens - (node.depth - 1) * PAGE_SIZE)
        return tokens

    def without_kv(self) -> "Hit":
        return Hit(self.known, Match(self.known.owner, self.known.data, []), [], 0, is_declined=True)


class TierUse(NamedTuple):
    num_tokens: int
    num_pages: int


class PrefixCache:
    def __init__(self, pool: PagePool, tiers: Sequence[Tier] = (), *, expiry_seconds: float = WEEK_SECONDS) -> None:
        """The fastest of `tiers` comes first."""
        self.pool = pool
        self.index = pool.index
        self.tiers = tiers
        self._expiry_seconds = expiry_seconds
        self.returns = ReturnModel()

    def adopt(self, rows: Iterable[Row], tier_name: str) -> None:
        """Index what an earlier run stored. A page whose predecessor is gone is left to age out."""
        for row in rows:
            root = self.index.root(Owner(row.tenant, row.owner))
            parent: Node | None = root if row.parent == root.key else self.index.nodes.get(row.parent)
            if parent and page_key(parent.key, row.tokens) == row.key:
                node = self.index.insert(root, parent, row.tokens)
                node.tiers = (tier_name,)
                node.retention = Retention.DISK
                node.used_at = row.used_at
                node.rank = row.rank
                node.pinned_until = row.pinned_until
            self.index.drop_if_unused(root)

    def look_up(self, owner: Owner, token_ids: "array[int]", compute_seconds: ComputeSeconds) -> Hit:
        """Find the KV that exists for these tokens, without changing the cache."""
        known = self.index.match(owner, token_ids)
        is_fresh = self._freshness()
        resident = self.index.narrow(known, lambda node: node.page is not None and is_fresh(node))
        if resident.num_tokens >= known.num_tokens:
            return Hit(known, resident, [], resident.num_tokens)
        first = len(resident.whole)

        def is_in(names: set[str], node: PageNode) -> bool:
            return not names.isdisjoint(node.tiers) and is_fresh(node)

        for count in range(len(self.tiers), 0, -1):
            tiers = {tier.name: tier for tier in self.tiers[:count]}
            stored = self.index.narrow(known, partial(is_in, set(tiers)), keep=first)
            if (gain := stored.num_tokens - resident.num_tokens) <= 0:
                break
            loads = [(next(tiers[name] for name in tiers if name in node.tiers), node) for node in stored.nodes[first:]]
            seconds = compute_seconds(resident.num_tokens, gain)
            pages = Counter(tier for tier, _ in loads)
            if all(tier.beats(share, seconds * share / len(loads)) for tier, share in pages.items()):
                return Hit(known, Match(owner, known.data, resident.whole), loads, stored.num_tokens)
        return Hit(known, resident, [], resident.num_tokens)

    def note_request(self, known: Match, num_tokens: int) -> Visit:
        now = self.pool.clock()
        previous = last_visit(known)
        visit = self.returns.observe(known, num_tokens, now)
        # What the last turn computed and this turn dropped, such as reasoning, will not be needed again.
        if previous and visit.turn:
            self.pool.demote_branch(previous.last_key, known.whole, now - _SPENT_GAPS * self.returns.gap)
        return visit

    def evidence(self, hit: Hit) -> Evidence:
        lost = hit.known.nodes[hit.num_tokens // PAGE_SIZE :]
        has_expired = bool(lost) and not self._freshness()(lost[-1])
        evidence = Evidence(hit.known.num_tokens, None, find_continuations(self.index, hit.known))
        if hit.is_declined:
            return evidence
        return evidence._replace(loss="expired" if has_expired else "evicted")

    def write_behind(self, compute_seconds: ComputeSeconds) -> None:
        if changed := self.pool.take_changed():
            # With little free room, a page may not last until a later write.
            is_urgent = self.pool.num_pages < _ROOMY_PAGES and self.pool.num_free < self.pool.num_pages // 2
            page_seconds = compute_seconds(_TYPICAL_POSITION, PAGE_SIZE)
            for tier in self.tiers:
                tier.weigh(page_seconds)
                tier.offer(changed, urgent=is_urgent)

    def pin(self, owner: Owner, token_ids: "array[int]", until: float) -> None:
        stored = self.index.narrow(self.index.match(owner, token_ids), lambda node: not node.is_tombstone)
        self.pool.pin(stored.nodes, until)

    def erase(self, selection: Selection) -> list[Future[None]]:
        """Requests that are running keep their pages until they end, and publish nothing more."""
        for owner in list(filter(selection.covers, self.index.roots)):
            self.forget(owner)
        return [tier.erase(selection) for tier in self.tiers]

    def forget(self, owner: Owner) -> None:
        """Erases from the index and the device, which is enough for pages that no lower tier holds."""
        if root := self.index.roots.get(owner):
            self.index.erase(root)
            for node in root.descendants():
                self.pool.discard(node)

    def expire(self) -> None:
        """Lookups already pass over expired pages. This frees them."""
        is_fresh = self._freshness()
        for node in [node for node in self.index.nodes.values() if node.page is not None and not is_fresh(node)]:
            self.pool.discard(node)

    def use_of(self, tenant: str | None) -> dict[str, TierUse]:
        tokens = Counter[str]()
        pages = Counter[str]()
        is_fresh = self._freshness()
        for root in (root for owner, root in self.index.roots.items() if Selection(tenant).covers(owner)):
            for node in filter(is_fresh, root.descendants()):
                for name in node.tiers if node.page is None else (DEVICE, *node.tiers):
                    tokens[name] += node.num_tokens
                    pages[name] += 1
        return {name: TierUse(tokens[name], pages[name]) for name in TIER_NAMES}

    def close(self, seconds: float) -> None:
        self.write_behind(lambda *_: math.inf)
        for tier in reversed(self.tiers):
            tier.close(seconds if tier.name == "disk" else 0)

    def _freshness(self) -> Callable[[PageNode], bool]:
        now = self.pool.clock()
        cutoff = now - self._expiry_seconds
        return lambda node: node.used_at >= cutoff or node.pinned_until > now or node.num_users > 0
