"""Attention for long runs of a prompt, through cuDNN, where it proves quicker than the paged kernel.

cuDNN needs keys that lie end to end, and about half a second to plan for each new shape. So it gets few shapes, all
planned at the start. The context is cut into blocks. A run of tokens attends to its own block as a causal square,
which starts where the block does and is padded to a planned size, and to each earlier block in strips.
"""

import logging
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from preheat_model.backends import kv_int8
from preheat_model.backends.cuda.inputs import Layout, Shape
from preheat_model.backends.cuda.kv import change_basis, load_kv
from preheat_model.backends.cuda.paged import PagedAttention
from preheat_model.backends.cuda.planning import plan_attention
from preheat_model.batch import PAGE_SIZE, Batch, Chunk, pages_for
from preheat_model.errors import first_line
from preheat_model.spec import AttentionSpec, kv_head_bytes

logger = logging.getLogger(__name__)

_GATHERED_KEYS = 32
_SLOTS_AT_ONCE = 1024
_MAX_HEAD_DIM = 256
_MAX_DISAGREEMENT = 0.02  # bfloat16 alone gives about 0.003


class Run(NamedTuple):
    tokens: range
    position: int
    """Of its first token."""
    pages: int
    square: int


@triton.jit(do_not_specialize=["pages", "start", "stop", "length"])
def _gather_kernel(
    kv: tl.tensor,
    lists: tl.tensor,
    out: tl.tensor,
    pages: int,
    start: int,
    stop: int,
    length: int,
    num_slots: int,
    num_kv_heads: tl.constexpr,
    dim: tl.constexpr,
    block_dim: tl.constexpr,
    block_keys: tl.constexpr,
) -> None:
    """Keys stay in the stored basis, which is that of the queries. Values leave it."""
    head = tl.program_id(0)
    row = tl.program_id(1) * block_keys + tl.arange(0, block_keys)
    block = load_kv(kv, lists + pages, head, start + row, stop, num_slots, num_kv_heads, dim, block_dim)
    keys, values, key_scales, value_scales = block
    if kv.dtype.element_ty == tl.int8:
        keys = keys.to(tl.float32) * key_scales[:, None]
        values = change_basis(values.to(tl.float32) * value_scales[:, None], kv, dim)
    k = tl.arange(0, block_dim)[None, :]
    at = out + (row * num_kv_heads + head)[:, None] * dim + k
    tl.store(at, keys, mask=k < dim)
    tl.store(at + length * num_kv_heads * dim, values, mask=k < dim)


class DenseAttention:
    squares: tuple[int, ...] = (2048, 4096, 6144, 8192)
    """The last is the size of a block, and the first the height of a strip."""

    def __init__(self, spec: AttentionSpec) -> None:
        self._spec = spec
        self._block = self.squares[-1]
        self._strip = self.squares[0]
        self._square_seconds: dict[int, float] = {}
        self._strip_seconds = self._paged_seconds_per_score = 0.0

    @property
    def suits_layers(self) -> bool:
        """Its squares and strips know no window, and cuDNN takes no wider heads."""
        return self._spec.window is None and self._spec.head_dim <= _MAX_HEAD_DIM

    def choose_runs(self, batch: Batch) -> list[Run]:
        """The runs of tokens for which it saves time."""
        runs = []
        for chunk, (first, last) in enumerate(pairwise(batch.chunk_starts.tolist())):
            if last - first < self._strip // 2 or not self._square_seconds:
                continue
            start = int(batch.positions[first])
            stop = start + last - first
            for base in range(start - start % self._block, stop, self._block):
                left = max(start, base)
                saved, square = max((self._saved(left, stop, size), size) for size in self._square_seconds)
                if saved > 0:
                    tokens = range(first + left - start, first + min(stop, base + square) - start)
                    runs.append(Run(tokens, left, chunk * batch.page_table.shape[1], square))
        return runs

    def _saved(self, start: int, stop: int, square: int) -> float:
        num_earlier, offset = divmod(start, self._block)
        count = min(stop - start, square - offset)
        if count <= 0:
            return 0
        strips = num_earlier * -(-count // self._strip) * self._strip_seconds
        return count * (start + count / 2) * self._paged_seconds_per_score - self._square_seconds[square] - strips

    def attend(self, queries: Tensor, kv: Tensor, lists: Tensor, run: Run, sinks: Tensor | None, out: Tensor) -> None:
        """Writes the run's rows of `out`."""
        count = len(run.tokens)
        offset = run.position % self._block
        rows = slice(run.tokens.start, run.tokens.stop)
        base = run.position - offset
        queries, out = (each[rows].view(count, self._spec.num_heads, -1) for each in (queries, out))
        own = self._gather(out.dtype, kv, lists, run.pages, range(base, run.position + count), run.square)
        means, lse = self.fused_attention(_padded(queries, offset, run.square), *own, is_causal=True)
        out.copy_(means[offset : offset + count])
        lse = lse[offset : offset + count]
        strips = list(zip(*(each.split(self._strip) for each in (queries, out, lse)), strict=True))
        for start in range(0, base, self._block):
            earlier = self._gather(out.dtype, kv, lists, run.pages, range(start, start + self._block), self._block)
            for strip, merged, merged_lse in strips:
                means, part_lse = self.fused_attention(_padded(strip, 0, self._strip), *earlier, is_causal=False)
                means = means[: len(strip)]
                part_lse = part_lse[: len(strip)]
                merged.lerp_(means, (part_lse - merged_lse).sigmoid_()[..., None].to(means.dtype))
                merged_lse.copy_(torch.logaddexp(merged_lse, part_lse))
        if sinks is not None:
            out *= (lse - sinks).sigmoid_()[..., None]

    def measure(self, paged: PagedAttention, like: Tensor, max_context: int) -> None:
        """Plan each shape, and time it against the paged kernel, on random KV of the type of `like`.

        If cuDNN does not take this model's heads on this GPU, or gives other results, it is never used.
        """
        if not self.suits_layers:
            return
        spec = self._spec
        squares = [size for size in self.squares if size < max_context + self._strip]
        start = self._block * (max_context > self._block)
        count = squares[-1]
        queries = like.new_empty(count, spec.num_heads * spec.head_dim, dtype=paged.dtype).normal_()
        kv = queries.new_empty(2, spec.num_kv_heads, start + count, spec.head_dim).normal_()
        if like.dtype == torch.int8:
            kv = _as_int8(kv)
        batch = Batch.of([Chunk(start, start + count, range(pages_for(start + count)))])
        plan = plan_attention(batch, paged.tile_sizes)
        out = torch.empty_like(queries)
        layout = Layout(Shape.of(batch, [plan]))
        inputs = layout.view(torch.from_numpy(layout.pack(batch, batch.positions, [plan], 0)).to(like.device))

        def seconds_for(position: int, square: int) -> float:
            return self.time(
                lambda: self.attend(queries, kv, inputs.lists, Run(range(square), position, 0, square), None, out)
            )

        def attend_paged() -> Tensor:
            return paged.attend(queries, kv, inputs, inputs.plans[0], None)

        try:
            square_seconds = {square: seconds_for(0, square) for square in squares}
            strips_seconds = seconds_for(start, count) - square_seconds[count]
        except RuntimeError as error:
            logger.info("Long prompts run without cuDNN, which refused them: %s", first_line(error))
            return
        expected = attend_paged().float()
        if not (out - expected).norm() <= _MAX_DISAGREEMENT * expected.norm():
            logger.warning("Long prompts run without cuDNN, whose attention disagrees with the paged kernel's.")
            return
        self._square_seconds = square_seconds
        self._strip_seconds = strips_seconds / (count // self._strip)
        self._paged_seconds_per_score = self.time(attend_paged) / count / (start + count / 2)

    def fused_attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, *, is_causal: bool
    ) -> tuple[Tensor, Tensor]:
        """All are [tokens, heads, dim]. Also gives the log-sum-exp, [tokens, heads], as the public call does not."""
        heads_first = (each[None].transpose(1, 2) for each in (queries, keys, values))
        out, lse, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(
            *heads_first, None, True, 0.0, is_causal, scale=self._spec.scale
        )
        return out[0].transpose(0, 1), lse.view(-1, len(queries)).T

    def time(self, work: Callable[[], object]) -> float:
        """Seconds on the GPU, of the quickest of a few runs that are queued behind one another."""
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(4)]
        for mark in marks:
            work()
            mark.record()
        marks[-1].synchronize()
        return float(min(before.elapsed_time(after) for before, after in pairwise(marks))) / 1000

    def _gather(
        self, dtype: torch.dtype, kv: Tensor, lists: Tensor, pages: int, positions: range, length: int
    ) -> Tensor:
        """[2, length, kv heads, dim], padded with zeros."""
        kv_heads = self._spec.num_kv_heads
        dim = self._spec.head_dim
        out = kv.new_empty(2, length, kv_heads, dim, dtype=dtype)
        _gather_kernel[kv_heads, length // _GATHERED_KEYS](
            kv, lists, out, pages, positions.start, positions.stop, length, kv.shape[2],
            kv_heads, dim, triton.next_power_of_2(dim), _GATHERED_KEYS,
        )  # fmt: skip
        return out


def _as_int8(kv: Tensor) -> Tensor:
    _, num_kv_heads, num_slots, dim = kv.shape
    pages = kv.new_empty(2, num_kv_heads, pages_for(num_slots), PAGE_SIZE, kv_head_bytes(dim, 1), dtype=torch.int8)
    # The copies in float32 are kept small, since the peak of this memory is withheld from the pool.
    for slots in torch.arange(num_slots, device=kv.device).split(_SLOTS_AT_ONCE):
        kv_int8.store(pages, slots, kv[:, :, slots])
    return pages.flatten(2, 3)


def _padded(rows: Tensor, offset: int, length: int) -> Tensor:
    return rows if len(rows) == length else functional.pad(rows, (0, 0, 0, 0, offset, length - offset - len(rows)))
