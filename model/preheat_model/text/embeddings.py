"""Looks into a checkpoint's embedding tables a block at a time, with no torch and without loading the model."""

from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from preheat_model.checkpoint import Checkpoint
from preheat_model.errors import LoadError, first_line
from preheat_model.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from preheat_model.gguf.checkpoint import GgufCheckpoint

Floats = NDArray[np.float32]

_INPUT_NAMES = ("embed_tokens.weight", "wte.weight", "word_embeddings.weight")
_OUTPUT_NAME = "lm_head.weight"
_NO_TABLE = "The checkpoint has no embedding table under a name that is known."
_BLOCK_ROWS = 2048
_NEVER_IN_TEXT = frozenset(bytes([byte]) for byte in (0xC0, 0xC1, *range(0xF5, 0x100)))  # These never occur in UTF-8.
_HARDLY_IN_TEXT = frozenset(bytes([byte]) for byte in (*range(1, 7), *range(14, 27)))  # These are control characters.


class Likeness(NamedTuple):
    token_id: int
    similarity: float


class EmbeddingTable:
    def __init__(self, checkpoint: Checkpoint, *, for_output: bool = False) -> None:
        """A model with tied embeddings has one table for input and output, stored under either name."""
        from preheat_model.gguf.checkpoint import GgufCheckpoint  # A server's start need not wait for this import.

        if isinstance(checkpoint, GgufCheckpoint):
            self.num_rows, self._rows = _gguf_table(checkpoint, for_output=for_output)
        else:
            self.num_rows, self._rows = _safetensors_table(checkpoint, for_output=for_output)

    def vector(self, token_id: int) -> Floats:
        return self._rows(token_id, token_id + 1)[0]  # type: ignore[no-any-return]

    def neighbours(self, token_id: int, count: int, num_tokens: int) -> list[Likeness]:
        """By cosine similarity, among the first `num_tokens` rows: the rest only pad the table."""
        return _closest(self._cosines(self.vector(token_id), np.float32(0))[:num_tokens], count, {token_id})

    def untrained(self, tokenizer: Tokenizer, count: int) -> list[Likeness]:
        """Training moves all tokens that it never sees alike, so they resemble those that cannot occur."""
        spelled = {token_id: tokenizer.token_bytes(token_id) for token_id in range(self.num_rows)}
        unseen = [token_id for token_id, data in spelled.items() if not data or data in _NEVER_IN_TEXT]
        unseen = unseen or [token_id for token_id, data in spelled.items() if data in _HARDLY_IN_TEXT]
        if not unseen:
            raise LoadError("This vocabulary has no token that is known to be unused, to compare the others with.")
        centre = self._by_blocks(lambda rows: rows.sum(0, keepdims=True)).sum(0) / self.num_rows
        typical = np.mean([self.vector(token_id) for token_id in unseen[:256]], axis=0)
        expected = {token_id for token_id, data in spelled.items() if len(data) < 2} | tokenizer.special_ids
        return _closest(self._cosines(typical, centre), count, expected)

    def _cosines(self, vector: Floats, origin: Floats | np.float32) -> Floats:
        direction = (vector - origin) / max(float(np.linalg.norm(vector - origin)), 1e-30)

        def cosines(rows: Floats) -> Floats:
            rows -= origin
            # This uses `einsum`, because BLAS would start threads on the kernels' cores.
            lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows)).clip(1e-30)
            return np.nan_to_num(np.einsum("ij,j->i", rows, direction) / lengths)  # type: ignore[no-any-return]

        return self._by_blocks(cosines)

    def _by_blocks(self, compute: Callable[[Floats], Floats]) -> Floats:
        starts = range(0, self.num_rows, _BLOCK_ROWS)
        return np.concatenate([compute(self._rows(start, min(start + _BLOCK_ROWS, self.num_rows))) for start in starts])


class _Table(NamedTuple):
    num_rows: int
    read_rows: Callable[[int, int], Floats]


def _safetensors_table(checkpoint: Checkpoint, *, for_output: bool) -> _Table:
    # It gives NumPy bfloat16. Its import is slow, so a server's start does not wait for it.
    import ml_dtypes  # noqa: F401

    try:
        files = {name: file for file in checkpoint.weight_files() for name in safe_open(file, "numpy").keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise LoadError(f"Cannot read the model's weights: {first_line(error)}") from None
    if for_output:
        endings = (_OUTPUT_NAME, *_INPUT_NAMES)
    else:
        endings = (*_INPUT_NAMES, _OUTPUT_NAME)
    if not (name := next((name for ending in endings for name in files if name.endswith(ending)), None)):
        raise LoadError(_NO_TABLE)
    table = safe_open(files[name], "numpy").get_slice(name)
    has_packed_head = _OUTPUT_NAME not in name and any("lm_head." in other for other in files)
    if table.get_dtype() not in ("BF16", "F16", "F32", "F64") or (for_output and has_packed_head):
        raise LoadError("This table of embeddings is quantized. Use the model's 16-bit checkpoint, or a GGUF file.")

    def read_rows(start: int, stop: int) -> Floats:
        # The file is mapped again each time, so that what was read leaves our memory.
        with safe_open(files[name], "numpy") as tensors:
            return np.array(tensors.get_slice(name)[start:stop], np.float32)

    return _Table(table.get_shape()[0], read_rows)


def _gguf_table(checkpoint: "GgufCheckpoint", *, for_output: bool) -> _Table:
    checkpoint.require_whole()
    tensors = checkpoint.tensors
    table = tensors.get("output.weight" if for_output and "output.weight" in tensors else "token_embd.weight")
    if table is None:
        raise LoadError(_NO_TABLE)
    return _Table(table.shape[0], lambda start, stop: table.floats(slice(start, stop)))


def _closest(similarities: Floats, count: int, left_out: Collection[int]) -> list[Likeness]:
    best = np.argsort(-similarities, kind="stable")[: count + len(left_out)].tolist()
    return [Likeness(each, float(similarities[each])) for each in best if each not in left_out][:count]
