"""A tree of token pages, one tree for each scope. It finds the longest stored prefix, exact to the token."""

from array import array
from bisect import bisect_left, insort
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from preheat.cache.keys import page_key
from preheat_model.batch import PAGE_SIZE

TOKEN_BYTES = array("i").itemsize
PAGE_BYTES = PAGE_SIZE * TOKEN_BYTES
_by_tokens = attrgetter("tokens")


@dataclass(eq=False, slots=True)
class Node:
    """A scope's root, which is also what marks the owner of all below it."""

    key: bytes
    children: list["PageNode"] = field(default_factory=list, kw_only=True)  # sorted by their tokens
    num_users: int = field(default=0, kw_only=True)


@dataclass(eq=False, slots=True)
class PageNode(Node):
    """Up to a page of tokens whose KV exists. Only a full page has children."""

    parent: Node
    tokens: bytes
    page: int


class Match(NamedTuple):
    root_key: bytes
    whole: list[PageNode]
    partial: PageNode | None
    """A page of which only the first tokens match."""
    num_tokens: int


class PrefixIndex:
    def __init__(self) -> None:
        self.roots: dict[bytes, Node] = {}
        self.nodes: dict[bytes, PageNode] = {}

    def match(self, root_key: bytes, token_ids: "array[int]") -> Match:
        data, node = token_ids.tobytes(), self.roots.get(root_key)
        if node is None:
            return Match(root_key, [], None, 0)
        whole: list[PageNode] = []
        for start in range(0, len(data) - PAGE_BYTES + 1, PAGE_BYTES):
            if not (child := self.child(node, data[start : start + PAGE_BYTES])):
                break
            whole.append(node := child)
        rest = data[len(whole) * PAGE_BYTES :][:PAGE_BYTES]
        # In sorted order, the child that shares most with `rest` is one of its two neighbours.
        overlaps = [(common_tokens(rest, child.tokens), child) for child in self.neighbours(node, rest) if child]
        overlap, partial = max(overlaps, key=lambda pair: pair[0], default=(0, None))
        return Match(root_key, whole, partial if overlap else None, len(whole) * PAGE_SIZE + overlap)

    def child(self, parent: Node, tokens: bytes) -> PageNode | None:
        return self.nodes.get(page_key(parent.key, tokens))

    def neighbours(self, parent: Node, tokens: bytes) -> tuple[PageNode | None, PageNode | None]:
        """The last child that sorts before `tokens`, and the first that does not."""
        children, place = parent.children, bisect_left(parent.children, tokens, key=_by_tokens)
        return children[place - 1] if place else None, children[place] if place < len(children) else None

    def root(self, key: bytes) -> Node:
        return self.roots.setdefault(key, Node(key))

    def insert(self, parent: Node, tokens: bytes, page: int) -> PageNode:
        node = PageNode(page_key(parent.key, tokens), parent, tokens, page)
        self.nodes[node.key] = node
        insort(parent.children, node, key=_by_tokens)
        return node

    def remove(self, leaf: PageNode) -> None:
        siblings = leaf.parent.children
        del self.nodes[leaf.key], siblings[bisect_left(siblings, leaf.tokens, key=_by_tokens)]
        self.drop_if_empty_root(leaf.parent)

    def drop_if_empty_root(self, node: Node) -> None:
        if not (node.children or node.num_users):
            self.roots.pop(node.key, None)


def common_tokens(first: "bytes | array[int]", second: "bytes | array[int]") -> int:
    """The length of the prefix that two runs of token ids share."""
    left, right = np.frombuffer(first, np.intc), np.frombuffer(second, np.intc)
    length = min(len(left), len(right))
    differences = np.flatnonzero(left[:length] != right[:length])
    return int(differences[0]) if len(differences) else length
