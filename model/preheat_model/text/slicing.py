"""Tokenizes a long text a slice at a time, since the library takes hundreds of bytes for each token that it makes.

A cut changes the tokens near it. So slices overlap, and are joined in the middle of a stretch where they agree.
"""

from array import array
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from preheat_model.errors import PromptTooLongError, TemplateError
from preheat_model.text.tokenizer import Encoded, Tokenizer

SLICE_CHARACTERS = 1 << 16
_RUN_OVERHEAD = 32  # What a run costs the library, in characters.
_OVERLAP = 2048
_AGREEMENT = 256  # Two slices must agree on this many characters on each side of a joint.
_MAX_SHIFT = 64

Run = tuple[str, bool]
"""A text, and whether it follows a control token."""


def encode_in_slices(tokenizer: Tokenizer, runs: Sequence[Run], max_tokens: int = 2**31) -> list[Encoded]:
    """It gives up once it is far past `max_tokens`, so that a huge text costs little more than one that fits."""
    pieces: list[list[Encoded]] = [[] for _ in runs]
    num_tokens = 0
    for index, piece in _encode_pieces(tokenizer, runs):
        if num_tokens > max_tokens + SLICE_CHARACTERS:
            raise PromptTooLongError(num_tokens, exact=False)
        pieces[index].append(piece)
        num_tokens += len(piece.token_ids)
    return list(map(_joined, pieces))


def _encode_pieces(tokenizer: Tokenizer, runs: Sequence[Run]) -> Iterator[tuple[int, Encoded]]:
    """(index of a run, its next tokens). Short runs go to the library together, a slice's worth at a time."""
    batch: dict[int, Run] = {}
    batch_size = 0
    for index, (text, follows) in enumerate(runs):
        if len(text) > SLICE_CHARACTERS:
            for piece in _encode_long_run(tokenizer, text, follows):
                yield index, piece
        else:
            batch[index] = text, follows
            batch_size += _RUN_OVERHEAD + len(text)
        if batch_size > SLICE_CHARACTERS or index == len(runs) - 1:
            yield from zip(batch, tokenizer.encode_runs(list(batch.values())), strict=True)
            batch = {}
            batch_size = 0


def _encode_long_run(tokenizer: Tokenizer, text: str, follows: bool) -> Iterator[Encoded]:
    def encode(start: int, stop: int) -> Encoded:
        (encoded,) = tokenizer.encode_runs([(text[start:stop], follows or start > 0)])
        return Encoded(encoded.token_ids, encoded.offsets + start)

    start = 0
    joint = 0
    while (stop := start + SLICE_CHARACTERS) < len(text):
        encoded = encode(start, stop)
        next_joint = stop - _OVERLAP // 2
        yield _between(encoded, joint, next_joint)
        start = _next_start(encode, encoded, next_joint, stop)
        joint = next_joint
    yield _between(encode(start, len(text)), joint, len(text) + 1)


def _next_start(encode: Callable[[int, int], Encoded], encoded: Encoded, joint: int, stop: int) -> int:
    """Nearly any token will do. But in a long run of digits or of one letter, the tokens must fall into step."""
    expected = _between(encoded, joint - _AGREEMENT, joint + _AGREEMENT)
    token_starts = _between(encoded, stop - 2 * _OVERLAP, stop - _OVERLAP).offsets[:, 0]
    first = int(token_starts.max(initial=stop - 2 * _OVERLAP))
    for start in range(first, first + _MAX_SHIFT):
        found = _between(encode(start, stop), joint - _AGREEMENT, joint + _AGREEMENT)
        if found.token_ids == expected.token_ids and np.array_equal(found.offsets, expected.offsets):
            return start
    raise TemplateError(f"The text has a run of more than {_OVERLAP:,} characters that the tokenizer cannot cut.")


def _between(encoded: Encoded, start: int, stop: int) -> Encoded:
    """The tokens that start within these characters."""
    first, last = encoded.offsets[:, 0].searchsorted([start, stop])
    return Encoded(encoded.token_ids[first:last], encoded.offsets[first:last])


def _joined(pieces: list[Encoded]) -> Encoded:
    if len(pieces) == 1:
        return pieces[0]
    token_ids = array("i")
    for piece in pieces:
        token_ids += piece.token_ids
    return Encoded(token_ids, np.concatenate([piece.offsets for piece in pieces]))
