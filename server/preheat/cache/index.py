"""A tree of token pages for each owner, over all tiers. It finds the longest known prefix, exact to the token."""

from array import array
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Callable
from itertools import takewhile
from operator import attrgetter
from typing import NamedTuple

from preheat.cache.keys import Owner, Retention, page_key, root_key
from preheat.cache.nodes import FULL_PAGE_BYTES, Node, PageNode, Root, common_tokens
from preheat_model.batch import PAGE_SIZE

_by_tokens = attrgetter("tokens")
_SIBLINGS_SEARCHED = 64  # This many are searched on each side of the point where a prompt diverges from all of them.


class Match(NamedTuple):
    owner: Owner
    data: bytes
    """The token ids that were looked up."""
    whole: list[PageNode]
    partial: PageNode | None = None
    """A page of which only the first `overlap` tokens match."""
    overlap: int = 0

    @property
    def num_tokens(self) -> int:
        return len(self.whole) * PAGE_SIZE + self.overlap

    @property
    def nodes(self) -> list[PageNode]:
        if self.partial:
            return [*self.whole, self.partial]
        return self.whole


class PrefixIndex:
    def __init__(self, model_key: bytes, *, max_tombstones: int = 65_536) -> None:
        self.model_key = model_key
        self._max_tombstones = max_tombstones
        self.roots: dict[Owner, Root] = {}
        self.nodes: dict[bytes, PageNode] = {}
        self._tombstones = OrderedDict[PageNode, None]()

    def match(self, owner: Owner, token_ids: "array[int]") -> Match:
        """The longest prefix that is known, tombstones included."""
        data = token_ids.tobytes()
        whole: list[PageNode] = []
        node: Node | None = self.roots.get(owner)
        for start in range(0, len(data) - FULL_PAGE_BYTES + 1, FULL_PAGE_BYTES):
            if not node or not (node := self.child(node, data[start : start + FULL_PAGE_BYTES])):
                break
            whole.append(node)
        return self._with_partial(Match(owner, data, whole), lambda _: True)

    def narrow(self, match: Match, accept: Callable[[PageNode], object], *, keep: int = 0) -> Match:
        """The longest part of `match` whose nodes, after the first `keep`, are all accepted."""
        whole = [*match.whole[:keep], *takewhile(accept, match.whole[keep:])]
        return self._with_partial(Match(match.owner, match.data, whole), accept)

    def diverging_pages(self, match: Match) -> list[PageNode]:
        """The pages in which known prompts diverge from this one."""
        rest, nearby = self._after(match)
        shared = rest[: match.overlap * FULL_PAGE_BYTES // PAGE_SIZE]
        return [node for side in nearby for node in side if node.tokens.startswith(shared) and node.tokens != shared]

    def child(self, parent: Node, tokens: bytes) -> PageNode | None:
        if len(parent.children) == 1:  # This is the usual case, and five times as fast as hashing.
            if parent.children[0].tokens == tokens:
                return parent.children[0]
            return None
        return self.nodes.get(page_key(parent.key, tokens))

    def neighbours(self, parent: Node, tokens: bytes, count: int) -> tuple[list[PageNode], list[PageNode]]:
        """Children that sort before `tokens`, and children that do not, each nearest first."""
        children = parent.children
        place = bisect_left(parent.children, tokens, key=_by_tokens)
        return children[max(place - count, 0) : place][::-1], children[place : place + count]

    def root(self, owner: Owner) -> Root:
        if owner not in self.roots:
            self.roots[owner] = Root(key=root_key(self.model_key, owner), owner=owner)
        return self.roots[owner]

    def insert(self, root: Root, parent: Node, tokens: bytes) -> PageNode:
        node = PageNode(
            key=page_key(parent.key, tokens), depth=parent.depth + 1, root=root, parent=parent, tokens=tokens
        )
        self.nodes[node.key] = node
        insort(parent.children, node, key=_by_tokens)
        return node

    def __contains__(self, node: PageNode) -> bool:
        return self.nodes.get(node.key) is node

    def note_moved(self, node: PageNode) -> None:
        """Call it when a node's KV has entered or left a tier."""
        if not node.is_tombstone:
            self._tombstones.pop(node, None)
            return
        node.retention = Retention.NONE  # Whoever computes it again decides anew.
        self._tombstones[node] = None
        if len(self._tombstones) > self._max_tombstones:
            oldest, _ = self._tombstones.popitem(last=False)
            if not oldest.children:  # A node with children is removed together with its last child.
                self.remove(oldest)

    def remove(self, leaf: PageNode) -> None:
        while True:
            parent = leaf.parent
            siblings = leaf.parent.children
            del self.nodes[leaf.key], siblings[bisect_left(siblings, leaf.tokens, key=_by_tokens)]
            self._tombstones.pop(leaf, None)
            if siblings or not isinstance(parent, PageNode) or not parent.is_tombstone or parent in self._tombstones:
                break
            leaf = parent
        self.drop_if_unused(leaf.root)

    def drop_if_unused(self, root: Root) -> None:
        if not (root.children or root.num_users or root.is_erased):
            del self.roots[root.owner]

    def erase(self, root: Root) -> None:
        root.is_erased = True
        del self.roots[root.owner]
        for node in root.descendants():
            del self.nodes[node.key]
            self._tombstones.pop(node, None)

    def _after(self, match: Match) -> tuple[bytes, tuple[list[PageNode], list[PageNode]]]:
        """The next page of the tokens, and the children that are most like it."""
        start = len(match.whole) * FULL_PAGE_BYTES
        rest = match.data[start : start + FULL_PAGE_BYTES]
        parent = match.whole[-1] if match.whole else self.roots.get(match.owner)
        return rest, self.neighbours(parent, rest, _SIBLINGS_SEARCHED) if parent else ([], [])

    def _with_partial(self, match: Match, accept: Callable[[PageNode], object]) -> Match:
        # In sorted order, the overlap only shrinks with the distance.
        rest, nearby = self._after(match)
        for side in nearby:
            node = next(filter(accept, side), None)
            if node and (overlap := common_tokens(rest, node.tokens)) > match.overlap:
                match = match._replace(partial=node, overlap=overlap)
        return match
