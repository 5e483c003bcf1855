"""Lends the device's pages to sequences, and keeps what they computed for as long as there is room.

A page is free, private to one lease, or in the index. An indexed page with no users is idle, and the one
that has been idle longest is evicted first. A lease holds its whole path and lets go from the far end, so
that page is always a leaf.
"""

from array import array
from collections import Counter, OrderedDict
from dataclasses import dataclass

from preheat.cache.index import Match, Node, PageNode, PrefixIndex
from preheat_model.batch import PAGE_SIZE, pages_for


@dataclass(eq=False)
class Lease:
    """One sequence's pages, in order."""

    root: Node
    pages: list[int]
    nodes: list[PageNode]
    """The leading pages that are full and indexed. Nobody writes to these."""
    tail: PageNode | None = None
    """The next page, if its first tokens are indexed. The holder appends to it, and others only copy it."""


class PagePool:
    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        self.index = PrefixIndex()
        self._num_touched = 0  # higher pages have never been used, and so take no memory on a CPU
        self._freed: list[int] = []
        self._idle = OrderedDict[PageNode, None]()
        self._copies: list[tuple[int, int]] = []

    @property
    def num_free(self) -> int:
        return self.num_pages - self._num_touched + len(self._freed)

    @property
    def num_available(self) -> int:
        return self.num_free + len(self._idle)

    def lease(self, match: Match, num_tokens: int, *, spare_pages: int = 0) -> Lease | None:
        """Pages for `num_tokens` that start with the match's KV, if that leaves `spare_pages` available."""
        num_shared = sum(node.num_users > 0 for node in match.whole)
        if pages_for(num_tokens) - num_shared + spare_pages > self.num_available:
            return None
        lease = Lease(self.index.root(match.root_key), [node.page for node in match.whole], list(match.whole))
        lease.root.num_users += 1
        for node in match.whole:
            self._hold(node)
        if match.partial and match.partial in self._idle:
            self._idle.move_to_end(match.partial)
        self.grow(lease, num_tokens)
        if match.partial:
            # The source may be evicted by now. That is safe, because copies run in order before a step writes.
            self._copies.append((match.partial.page, lease.pages[len(match.whole)]))
        return lease

    def grow(self, lease: Lease, num_tokens: int) -> bool:
        missing = pages_for(num_tokens) - len(lease.pages)
        if missing > 0:
            if missing > self.num_available:
                return False
            lease.pages += sorted(self._take_page() for _ in range(missing))  # in order, they are read faster
        return True

    def take_copies(self) -> list[tuple[int, int]]:
        """(source, target) pages, to be copied in this order before the next forward pass."""
        copies, self._copies = self._copies, []
        return copies

    def publish(self, lease: Lease, token_ids: "array[int]", num_computed: int) -> None:
        """Offer the KV of the first `num_computed` tokens to others. What is already stored is not stored twice."""
        if lease.tail:
            self.index.remove(lease.tail)
            lease.tail = None
        for start in range(len(lease.nodes) * PAGE_SIZE, num_computed, PAGE_SIZE):
            place, stop = len(lease.nodes), min(start + PAGE_SIZE, num_computed)
            parent, tokens = lease.nodes[-1] if lease.nodes else lease.root, token_ids[start:stop].tobytes()
            before, after = self.index.neighbours(parent, tokens)
            node = after if after and after.tokens.startswith(tokens) else None
            if node is None:
                node = self.index.insert(parent, tokens, lease.pages[place])
                if before and before in self._idle and tokens.startswith(before.tokens):
                    self._freed.append(self._evict(before))
            elif stop - start < PAGE_SIZE:
                return
            else:
                self._freed.append(lease.pages[place])
                lease.pages[place] = node.page
            self._hold(node)
            if stop - start < PAGE_SIZE:
                lease.tail = node
            else:
                lease.nodes.append(node)

    def release(self, lease: Lease) -> None:
        indexed = [*lease.nodes, lease.tail] if lease.tail else lease.nodes
        self._freed += reversed(lease.pages[len(indexed) :])
        for node in reversed(indexed):
            node.num_users -= 1
            if not node.num_users:
                self._idle[node] = None
        lease.root.num_users -= 1
        self.index.drop_if_empty_root(lease.root)

    def check_integrity(self, leases: list[Lease]) -> None:
        """Assert that every page has exactly one place, given all live leases."""
        nodes = self.index.nodes.values()
        holds = [[*lease.nodes, *filter(None, [lease.tail])] for lease in leases]
        private = [page for lease, held in zip(leases, holds, strict=True) for page in lease.pages[len(held) :]]
        assert sorted([*self._freed, *private, *(node.page for node in nodes)]) == list(range(self._num_touched))
        assert self._num_touched <= self.num_pages
        users = Counter(node for held in holds for node in held)
        for node in nodes:
            assert node.num_users == users[node]
            assert (node in self._idle) == (node.num_users == 0)
            assert node in node.parent.children
            assert node.parent is (self.index.nodes.get(node.parent.key) or self.index.roots[node.parent.key])
        for lease, held in zip(leases, holds, strict=True):
            assert lease.pages[: len(held)] == [node.page for node in held]
        assert all(root.children or root.num_users for root in self.index.roots.values())

    def _hold(self, node: PageNode) -> None:
        node.num_users += 1
        self._idle.pop(node, None)

    def _take_page(self) -> int:
        if self._freed:
            return self._freed.pop()
        if self._num_touched < self.num_pages:
            self._num_touched += 1
            return self._num_touched - 1
        return self._evict(next(iter(self._idle)))

    def _evict(self, leaf: PageNode) -> int:
        del self._idle[leaf]
        self.index.remove(leaf)
        return leaf.page
