"""Lends the device's pages to sequences, and keeps what they computed for as long as there is room.

A page is free, private to one lease, or in the index. An indexed page with no users is idle, and may be evicted.
"""

import time
from array import array
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from preheat.cache.eviction import EvictionQueue
from preheat.cache.index import Match, PrefixIndex
from preheat.cache.keys import Retention
from preheat.cache.nodes import FULL_PAGE_BYTES, Node, PageNode, Root
from preheat_model.batch import PAGE_SIZE, pages_for


@dataclass(eq=False)
class Lease:
    """One sequence's pages, in order."""

    root: Root
    pages: "array[int]"
    nodes: list[PageNode]
    """The leading pages that are full and indexed. Nobody writes to these."""
    bonus: float
    started_at: float
    retention: Retention
    tail: PageNode | None = None
    """The next page, if its first tokens are indexed. The holder appends to it, and others only copy it."""
    cover: PageNode | None = None
    """If there is no tail, another indexed page that starts with the same tokens."""

    @property
    def held(self) -> list[PageNode]:
        return [*self.nodes, self.tail] if self.tail else self.nodes


class PagePool:
    def __init__(self, num_pages: int, index: PrefixIndex, clock: Callable[[], float] = time.time) -> None:
        self.num_pages = num_pages
        self.index = index
        self.clock = clock
        self._num_touched = 0  # Pages from this number on have never been used, and so take no memory on a CPU.
        self._freed: list[int] = []
        self._idle = EvictionQueue(num_pages)
        self._copies: list[tuple[int, int]] = []
        self._changed: list[PageNode] = []

    @property
    def num_free(self) -> int:
        return self.num_pages - self._num_touched + len(self._freed)

    @property
    def num_available(self) -> int:
        return self.num_free + len(self._idle)

    def num_shielded_from(self, tenant: str) -> int:
        """The number of idle pages that this tenant may not evict, since they are within others' fair shares."""
        return self._idle.num_shielded_from(tenant, self.clock())

    def has_room(self, match: Match, num_tokens: int, *, spare_pages: int) -> bool:
        num_shared = sum(node.num_users > 0 for node in match.whole)
        return pages_for(num_tokens) - num_shared + spare_pages <= self.num_available

    def lease(
        self, match: Match, num_tokens: int, bonus: float, retention: Retention, *, is_private: bool = False
    ) -> Lease:
        """Pages for `num_tokens` that start with the KV of a match on the device. There must be room.

        A private lease has an empty match, and publishes nothing.
        """
        pages = array("i", [page for node in match.nodes if (page := node.page) is not None])
        source = pages.pop() if match.partial else None
        if is_private:
            root = Root(key=b"", owner=match.owner, is_erased=True)
        else:
            root = self.index.root(match.owner)
        lease = Lease(root, pages, list(match.whole), bonus, self.clock(), retention)
        lease.root.num_users += 1
        for node in match.whole:
            self._hold(node)
        _retain(match.whole, retention)  # A page that matches in part holds another request's tokens too.
        self._use(match.nodes, lease.started_at, bonus)
        self.grow(lease, num_tokens)
        if source is not None:
            # The source may be evicted by now. That is safe, because copies run in order before anything else writes.
            self._copies.append((source, lease.pages[len(match.whole)]))
        return lease

    def grow(self, lease: Lease, num_tokens: int) -> bool:
        missing = pages_for(num_tokens) - len(lease.pages)
        if missing > 0:
            if missing > self.num_available:
                return False
            # Pages in ascending order are read faster.
            lease.pages.extend(sorted(self._take_page(lease.root.owner.tenant) for _ in range(missing)))
        return True

    def take_copies(self) -> list[tuple[int, int]]:
        """(source, target) pages, to be copied in this order before the next forward pass or load."""
        copies = self._copies
        self._copies = []
        return copies

    def take_changed(self) -> list[PageNode]:
        """Nodes that the lower tiers should hear of, because they are new, used, pinned or gone."""
        changed = self._changed
        self._changed = []
        return changed

    def publish(self, lease: Lease, token_ids: "array[int]", num_computed: int) -> None:
        """Offer the KV of the first `num_computed` tokens to others. What is already stored is not stored twice."""
        if lease.root.is_erased:
            return
        if tail := lease.tail:
            tail.num_users -= 1
            self._detach(tail)
        lease.tail = lease.cover = None
        first = len(lease.nodes)
        for start in range(first * PAGE_SIZE, num_computed, PAGE_SIZE):
            place = len(lease.nodes)
            tokens = token_ids[start : min(start + PAGE_SIZE, num_computed)].tobytes()
            parent = lease.nodes[-1] if lease.nodes else lease.root
            is_full = len(tokens) == FULL_PAGE_BYTES
            node = self._node_for(lease, parent, tokens)
            if node.tokens == tokens:
                _retain([node], lease.retention)
            if node.page is None:
                node.page = lease.pages[place]
                self.index.note_moved(node)
            elif is_full:
                self._freed.append(lease.pages[place])
                lease.pages[place] = node.page
            else:
                lease.cover = node
                break
            self._hold(node)
            if is_full:
                lease.nodes.append(node)
            else:
                lease.tail = node
        self._use(lease.nodes[first:] + ([lease.tail] if lease.tail else []), lease.started_at, lease.bonus)

    def release(self, lease: Lease) -> None:
        self._freed += reversed(lease.pages[len(lease.held) :])
        for node in lease.held:
            node.num_users -= 1
        if lease.root.is_erased:
            for node in lease.held:
                self.discard(node)
        else:
            cover = [lease.cover] if lease.cover and lease.cover in self.index else []
            _retain(lease.held, lease.retention)
            self._use(lease.held + cover, self.clock(), lease.bonus)
        lease.root.num_users -= 1
        self.index.drop_if_unused(lease.root)

    def pin(self, nodes: list[PageNode], until: float) -> None:
        for node in nodes:
            node.pinned_until = max(node.pinned_until, until)
        self._requeue(nodes)

    def demote_branch(self, last_key: bytes, path: list[PageNode], rank: float) -> None:
        """Lower the rank of pages between `path` and the page `last_key`, unless other branches share them."""
        node: Node | None = self.index.nodes.get(last_key)
        branch: list[PageNode] = []
        while (
            isinstance(node, PageNode)
            and len(node.children) == bool(branch)
            and node not in path[node.depth - 1 : node.depth]
        ):
            node.rank = min(node.rank, rank)
            branch.append(node)
            node = node.parent
        self._requeue(branch)

    def discard(self, node: PageNode) -> None:
        """Free a node's page, unless a lease holds it."""
        if node.page is not None and not node.num_users:
            self._freed.append(self._detach(node))

    def check_integrity(self, leases: list[Lease]) -> None:
        """Assert that every page has exactly one place, given all live leases."""
        users = Counter(node for lease in leases for node in lease.held)
        private = [page for lease in leases for page in lease.pages[len(lease.held) :]]
        indexed = [node.page for node in {*self.index.nodes.values(), *users} if node.page is not None]
        assert sorted([*self._freed, *private, *indexed]) == list(range(self._num_touched))
        assert self._num_touched <= self.num_pages
        assert len(self._idle) == len(indexed) - len(users)
        for node in self.index.nodes.values():
            assert node.num_users == users[node]
            assert (node in self._idle) == (node.page is not None and not node.num_users)
            assert node in node.parent.children
            assert node.parent is (self.index.nodes.get(node.parent.key) or self.index.roots[node.root.owner])
        for lease in leases:
            assert lease.pages[: len(lease.held)].tolist() == [node.page for node in lease.held]
        assert all(root.children or root.num_users for root in self.index.roots.values())

    def _node_for(self, lease: Lease, parent: Node, tokens: bytes) -> PageNode:
        """The node with these tokens, or one on the device that starts with them, or a new one.

        A longer page stands in for a shorter one only if it may be kept in the same places.
        """
        if not parent.children:
            return self.index.insert(lease.root, parent, tokens)
        before, after = (next(iter(side), None) for side in self.index.neighbours(parent, tokens, 1))
        if after and after.tokens == tokens:
            return after
        if after and after.tokens.startswith(tokens) and after.page is not None and after.retention >= lease.retention:
            return after
        node = self.index.insert(lease.root, parent, tokens)
        is_extended = before is not None and tokens.startswith(before.tokens)
        if before and is_extended and not before.num_users and lease.retention >= before.retention:
            node.rank = before.rank
            node.pinned_until = before.pinned_until
            self.discard(before)
            if before in self.index:
                self.index.remove(before)
            self._changed.append(before)
        return node

    def _hold(self, node: PageNode) -> None:
        node.num_users += 1
        if node.num_users == 1:
            self._idle.discard(node)

    def _use(self, nodes: list[PageNode], now: float, bonus: float) -> None:
        for node in nodes:
            if node.used_at < now:
                node.used_at = now
            if node.rank < now + bonus:
                node.rank = now + bonus
        self._requeue(nodes)

    def _requeue(self, nodes: list[PageNode]) -> None:
        now = self.clock()
        for node in nodes:
            if node.page is not None and not node.num_users:
                self._idle.put(node, now)
        self._changed += nodes

    def _take_page(self, tenant: str) -> int:
        if self._freed:
            return self._freed.pop()
        if self._num_touched < self.num_pages:
            self._num_touched += 1
            return self._num_touched - 1
        return self._detach(self._idle.pop(tenant, self.clock()))

    def _detach(self, node: PageNode) -> int:
        page = node.page
        node.page = None
        assert page is not None
        node.num_moves += 1
        self._idle.discard(node)
        if not node.root.is_erased:
            self.index.note_moved(node)
        return page


def _retain(nodes: list[PageNode], retention: Retention) -> None:
    for node in nodes:
        if node.retention < retention:
            node.retention = retention
