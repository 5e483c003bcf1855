"""KV as 8-bit integers, for every back end. Each token's key, and its value, has one scale for each head.

A few channels of a head are often far larger than the rest, and would leave the others few levels. So heads are
stored after a Hadamard transform, which spreads every channel over all. It keeps dot products and is its own inverse.
Queries go through it too, and so does the result of attention, which brings the values back.

One head's part of a page is the codes of its 16 tokens, and then their 16 scales in float32.
"""

from functools import cache

import torch
from torch import Tensor

from preheat_model.batch import PAGE_SIZE
from preheat_model.spec import KV_SCALE_BYTES

LARGEST_CODE = 127
LEAST_DIVISOR = torch.finfo(torch.float32).tiny


def hadamard(heads: Tensor) -> Tensor:
    """In float32. It mixes runs of the largest power of two that divides the last dimension."""
    dim = heads.shape[-1]
    size = dim & -dim
    return (heads.float().reshape(-1, size) @ _hadamard_matrix(size, heads.device)).view(heads.shape)


@cache
def _hadamard_matrix(size: int, device: torch.device) -> Tensor:
    signs = [[(-1) ** (row & column).bit_count() for column in range(size)] for row in range(size)]
    return torch.tensor(signs, device=device) * float(size**-0.5)


def split_pages(pages: Tensor) -> tuple[Tensor, Tensor]:
    """Views of a pool's pages: the codes, [..., PAGE_SIZE, dim], and the scales, [..., PAGE_SIZE]."""
    flat = pages.flatten(-2)
    num_codes = flat.shape[-1] - PAGE_SIZE * KV_SCALE_BYTES
    codes = flat[..., :num_codes].view(*pages.shape[:-1], -1)
    return codes, flat[..., num_codes:].view(torch.float32)


def store(pages: Tensor, slots: Tensor, heads: Tensor) -> None:
    """`pages` is one layer of the pool, and `heads` is [2, kv heads, tokens, dim].

    A head that is not finite gets such a scale, so it still spoils the logits.
    """
    spread = hadamard(heads)
    head_scales = spread.abs().amax(-1) / LARGEST_CODE
    head_codes = (spread / head_scales.clamp(min=LEAST_DIVISOR)[..., None]).round_().to(torch.int8)
    codes, scales = split_pages(pages)
    page = slots // PAGE_SIZE
    offset = slots % PAGE_SIZE
    codes[:, :, page, offset] = head_codes
    scales[:, :, page, offset] = head_scales


def expand(pages: Tensor, dtype: torch.dtype) -> Tensor:
    """[..., PAGE_SIZE, dim], still under the transform."""
    codes, scales = split_pages(pages)
    return codes.float().mul_(scales[..., None]).to(dtype)
