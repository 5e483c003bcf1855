"""What the prefix index is made of."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from preheat.cache.keys import Owner, Retention
from preheat_model.batch import PAGE_SIZE

TOKEN_BYTES = array("i").itemsize
FULL_PAGE_BYTES = PAGE_SIZE * TOKEN_BYTES


@dataclass(slots=True)
class Visit:
    """A request that a later one may continue."""

    at: float
    num_pages: int
    turn: int = 0
    pace: float = 0.0
    """Recent seconds between this conversation's turns."""
    features: tuple[float, ...] = ()
    returned_after: float | None = None
    last_key: bytes = b""
    """The page in which its output ended."""


@dataclass(eq=False, slots=True, kw_only=True)
class Node:
    key: bytes
    depth: int = 0
    children: list["PageNode"] = field(default_factory=list)  # They are sorted by their tokens.
    num_users: int = 0

    def descendants(self) -> Iterator["PageNode"]:
        """Yield every node below this one, parents before their children."""
        pending = list(self.children)
        while pending:
            node = pending.pop()
            pending += node.children
            yield node


@dataclass(eq=False, slots=True, kw_only=True)
class Root(Node):
    owner: Owner
    is_erased: bool = False


@dataclass(eq=False, slots=True, kw_only=True)
class PageNode(Node):
    """Up to a page of tokens. Only a full page has children. One whose KV is nowhere is a tombstone."""

    root: Root
    parent: Node
    tokens: bytes

    page: int | None = None
    """Where its KV is on the device."""
    num_moves: int = 0
    """How often the page has left the device.

    A thread that reads the page checks that this has not changed meanwhile.
    """
    tiers: tuple[str, ...] = ()
    """The lower tiers that hold its KV."""
    retention: Retention = Retention.NONE
    """The widest retention allowed by any request that held all of the page's tokens."""

    used_at: float = 0.0
    rank: float = 0.0
    """The eviction priority, as a time. The lowest is evicted first, and no child outranks its parent."""
    pinned_until: float = 0.0
    visit: Visit | None = None

    @property
    def num_tokens(self) -> int:
        return len(self.tokens) // TOKEN_BYTES

    @property
    def is_tombstone(self) -> bool:
        return self.page is None and not self.tiers


def common_tokens(first: "bytes | array[int]", second: "bytes | array[int]") -> int:
    """The length of the prefix that two runs of token ids share."""
    left = np.frombuffer(first, np.intc)
    right = np.frombuffer(second, np.intc)
    length = min(len(left), len(right))
    differences = np.flatnonzero(left[:length] != right[:length])
    return int(differences[0]) if len(differences) else length
