"""Evidence of a miss, in tokens. The API process, which knows each token's source, makes a report of it."""

from array import array
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from preheat.cache.index import Match, PrefixIndex
from preheat.cache.nodes import TOKEN_BYTES, PageNode

_MAX_CONTINUATIONS = 4
_MAX_BRANCHES = 64
_MAX_REMOVED_TOKENS = 32_768  # An earlier prompt is followed at most this far past the length of the current one.
_MIN_REMAINDER = 8
_RUN = 16  # Shorter runs of tokens recur by chance.


class Evidence(NamedTuple):
    num_known: int = 0
    """The longest prefix that was ever cached, as far as the tombstones tell."""
    loss: Literal["evicted", "expired"] | None = None
    """Why the known prefix is not reused in full. It is None if the prefix was skipped on purpose."""
    continuations: tuple["array[int]", ...] = ()
    """How the latest prompts with that prefix continued. They only locate the change, and are never shown to anyone."""


def find_continuations(index: PrefixIndex, known: Match) -> tuple["array[int]", ...]:
    remainder = len(known.data) // TOKEN_BYTES - known.num_tokens
    if remainder < _MIN_REMAINDER or not (known.num_tokens or known.owner in index.roots):
        return ()
    continuations = []
    for node in sorted(index.diverging_pages(known), key=_last_use, reverse=True)[:_MAX_CONTINUATIONS]:
        continuation = array("i", node.tokens[known.overlap * TOKEN_BYTES :])
        while node.children and len(continuation) < remainder + _MAX_REMOVED_TOKENS:
            if len(node.children) == 1:
                node = node.children[0]
            else:
                node = max(node.children[:_MAX_BRANCHES], key=_last_use)
            continuation.frombytes(node.tokens)
        continuations.append(continuation)
    return tuple(continuations)


def recurring(token_ids: "array[int]", continuation: "array[int]") -> NDArray[np.bool_]:
    """For each token, whether it lies in a run that the earlier prompt has too."""
    if min(len(token_ids), len(continuation)) < _RUN:
        return np.zeros(len(token_ids), bool)
    ours = _run_hashes(token_ids)
    theirs = np.sort(_run_hashes(continuation))
    starts = theirs.take(theirs.searchsorted(ours), mode="clip") == ours  # `isin` takes several times as long.
    return np.convolve(starts, np.ones(_RUN, int)) > 0


def _run_hashes(token_ids: "array[int]") -> NDArray[np.uint64]:
    weights = np.full(_RUN, 0x9E3779B97F4A7C15, np.uint64).cumprod()
    return np.convolve(np.array(token_ids, np.uint64), weights, mode="valid").astype(np.uint64)


def _last_use(node: PageNode) -> float:
    return node.used_at
