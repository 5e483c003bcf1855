"""How byte-pair encoding builds a token: always by the earliest rule that applies."""

import json
from itertools import pairwise
from typing import NamedTuple

from preheat_model.checkpoint import Checkpoint
from preheat_model.errors import LoadError

Pair = tuple[str, str]


class Merge(NamedTuple):
    rule: int
    """Its line in merges.txt, counted from 1 and without the header."""
    left: str
    right: str
    pieces: list[str]
    """The token's parts afterwards."""


def rules_of(definition: str) -> list[Pair]:
    """The merge rules in a tokenizer.json."""
    model = json.loads(definition)["model"]
    if "merges" not in model:
        raise LoadError("This tokenizer has no merges to show: it does not use byte-pair encoding.")
    rules = (rule.split(" ") if isinstance(rule, str) else rule for rule in model["merges"])
    return [(left, right) for left, right in rules]


def merged(pieces: list[str], pair: Pair) -> list[str]:
    result: list[str] = []
    for piece in pieces:
        if result and (result[-1], piece) == pair:
            result[-1] += piece
        else:
            result.append(piece)
    return result


class MergeRules:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._numbers = {
            pair: number for number, pair in enumerate(rules_of(checkpoint.read_text("tokenizer.json")), 1)
        }

    def trace(self, token: str) -> list[Merge]:
        """No merge crosses the edge of a finished token, so it is built alone just as it is within a text.

        There are none for a token that is taken whole from the vocabulary.
        """
        pieces = list(token)
        merges = []
        while rules := [(self._numbers[pair], pair) for pair in pairwise(pieces) if pair in self._numbers]:
            number, pair = min(rules)
            pieces = merged(pieces, pair)
            merges.append(Merge(number, *pair, pieces))
        return merges if len(pieces) == 1 else []
