"""The device's memory for KV, and the copying of its pages."""

from collections.abc import Sequence

import torch
from torch import Tensor

from preheat_model.backends import kv_int8
from preheat_model.backends.memory import lazy_zeros
from preheat_model.batch import PAGE_SIZE
from preheat_model.spec import ModelSpec, kv_head_bytes


class KvPool:
    """Layers whose heads have one shape share a tensor. A page is its part of each tensor, one after the other."""

    def __init__(self, spec: ModelSpec, num_pages: int, dtype: torch.dtype, device: torch.device) -> None:
        self.device = device
        self.dtype = dtype
        self.num_pages = num_pages
        self.page_bytes = PAGE_SIZE * spec.kv_bytes_per_token(dtype.itemsize)
        self.word = torch.int64 if device.type == "mps" else torch.complex128
        """The device's widest type, in which pages are copied."""
        layers_by_shape: dict[tuple[int, int], list[int]] = {}
        for index, layer in enumerate(spec.layers):
            if layer.attention.kv_from is None:
                layers_by_shape.setdefault((layer.attention.num_kv_heads, layer.attention.head_dim), []).append(index)
        if device.type == "cuda":
            torch.cuda.empty_cache()  # the pool was sized by what is free without torch's spare blocks
        self.tensors: list[Tensor] = []
        """Each is [layers, 2 (keys, values), kv heads, pages, PAGE_SIZE, head_dim], with room for scales if int8."""
        self.layers: dict[int, Tensor] = {}
        for (num_kv_heads, head_dim), indices in layers_by_shape.items():
            width = kv_head_bytes(head_dim, dtype.itemsize) // dtype.itemsize
            self.tensors.append(self._zeros((len(indices), 2, num_kv_heads, num_pages, PAGE_SIZE, width)))
            self.layers |= zip(indices, self.tensors[-1], strict=True)
        # Torch would cut the copy of a page's strided view into a kernel for each 2 GiB of the pool.
        self._rows = [tensor.view(-1, PAGE_SIZE * tensor.shape[-1]).view(self.word) for tensor in self.tensors]
        self._first_rows = [torch.arange(0, len(rows), num_pages, device=device) for rows in self._rows]
        self._num_words = [rows.numel() // num_pages for rows in self._rows]

    def read_page(self, page: int) -> Tensor:
        """A copy, on the device, in words."""
        pairs = zip(self._rows, self._first_rows, strict=True)
        parts = [rows.index_select(0, first_rows + page).view(-1) for rows, first_rows in pairs]
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def write_page(self, page: int, words: Tensor) -> None:
        for rows, first_rows, part in zip(self._rows, self._first_rows, words.split(self._num_words), strict=True):
            rows.index_copy_(0, first_rows + page, part.view(len(first_rows), -1))

    def copy_pages(self, copies: Sequence[tuple[int, int]]) -> None:
        for source, target in copies:
            self.write_page(target, self.read_page(source))

    def blank_slots(self, words: Tensor, first: int) -> None:
        """Zero the slots from `first` on, in a copy of one page."""
        for tensor, part in zip(self.tensors, words.split(self._num_words), strict=True):
            page = part.view(self.dtype).view(tensor[:, :, :, 0].shape)
            if self.dtype == torch.int8:
                page, scales = kv_int8.split_pages(page)
                scales[..., first:] = 0
            self._blank(page, first)

    def _blank(self, page: Tensor, first: int) -> None:
        """`page` is [layers, 2, kv heads, PAGE_SIZE, head_dim]."""
        page[..., first:, :] = 0

    def _zeros(self, shape: Sequence[int]) -> Tensor:
        if self.device.type == "cpu":
            return lazy_zeros(shape, self.dtype)
        return torch.zeros(shape, dtype=self.dtype, device=self.device)
