"""Tokenizes a long text a slice at a time, since the library takes hundreds of bytes for each token that it makes.

A cut changes the tokens near it. So slices overlap, and are joined in the middle of a stretch where they agree.
"""

from array import array
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from preheat_model.errors import TemplateError

SLICE_CHARACTERS = 1 << 16
_OVERLAP = 2048
_AGREEMENT = 256  # characters on each side of a joint
_MAX_SHIFT = 64


class Encoded(NamedTuple):
    token_ids: "array[int]"
    offsets: NDArray[np.int32]  # [tokens, 2], each token's range of characters

    @classmethod
    def joined(cls, pieces: list["Encoded"]) -> "Encoded":
        if len(pieces) == 1:
            return pieces[0]
        token_ids = array("i")
        for piece in pieces:
            token_ids += piece.token_ids
        return cls(token_ids, np.concatenate([piece.offsets for piece in pieces]))

    def between(self, start: int, stop: int) -> "Encoded":
        """The tokens that start within these characters."""
        first, last = self.offsets[:, 0].searchsorted([start, stop])
        return Encoded(self.token_ids[first:last], self.offsets[first:last])


Encode = Callable[[int, int], Encoded]
"""Tokenizes the text from one character up to another. The offsets are those of the whole text."""


def encode_in_slices(encode: Encode, length: int) -> Iterator[Encoded]:
    start = 0
    joint = 0
    while (stop := start + SLICE_CHARACTERS) < length:
        encoded = encode(start, stop)
        next_joint = stop - _OVERLAP // 2
        yield encoded.between(joint, next_joint)
        start = _next_start(encode, encoded, stop)
        joint = next_joint
    yield encode(start, length).between(joint, length + 1)


def _next_start(encode: Encode, encoded: Encoded, stop: int) -> int:
    """Nearly any place will do. But in a long run of digits or of one letter, the tokens must fall into step."""
    stretch = stop - _OVERLAP // 2 - _AGREEMENT, stop - _OVERLAP // 2 + _AGREEMENT
    expected = encoded.between(*stretch)
    first = int(encoded.offsets[encoded.offsets[:, 0].searchsorted(stop - _OVERLAP, side="right") - 1, 0])
    first = max(first, stop - 2 * _OVERLAP)
    for start in range(first, first + _MAX_SHIFT):
        found = encode(start, stop).between(*stretch)
        if found.token_ids == expected.token_ids and np.array_equal(found.offsets, expected.offsets):
            return start
    raise TemplateError(f"The text has a run of more than {_OVERLAP:,} characters that the tokenizer cannot cut.")
