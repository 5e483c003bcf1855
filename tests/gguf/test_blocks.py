"""Every type that the `gguf` package can expand, against that package, on random blocks."""

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from preheat_model.quantized import Quantized
from preheat_model.weights import gguf_blocks


def is_expanded_by_gguf(stored_type):
    try:
        gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[stored_type][1], np.uint8), stored_type)
    except NotImplementedError:
        return False
    return True


def random_rows(stored_type, outputs=5, inputs=1024):
    """Random bytes, less the blocks whose scales are not finite. One block is all zeros."""
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[stored_type]
    count = outputs * inputs // block_size
    blocks = np.random.default_rng(0).integers(256, size=(2 * count, block_bytes), dtype=np.uint8)
    with np.errstate(all="ignore"):
        expanded = gguf.dequantize(blocks.ravel(), stored_type).reshape(len(blocks), -1)
    blocks = blocks[np.isfinite(expanded).all(1)][:count]
    if stored_type == Type.NVFP4:
        blocks[:, :4] &= 0x7F  # Its scales have no sign.
    blocks[3] = 0
    return blocks.reshape(outputs, -1)


@pytest.mark.parametrize("stored_type", list(filter(is_expanded_by_gguf, Type)), ids=lambda each: each.name)
def test_unpacking_loses_nothing(stored_type, monkeypatch):
    monkeypatch.setattr(gguf_blocks, "_WEIGHTS_AT_ONCE", 1536)  # The pieces end inside rows.
    rows = random_rows(stored_type)
    expected = torch.from_numpy(gguf.dequantize(rows, stored_type).copy())
    weight = gguf_blocks.unpack(rows, stored_type)
    if stored_type in (Type.F32, Type.F16, Type.BF16):
        assert weight.nbytes == rows.nbytes
        assert torch.equal(weight.float(), expected)
        return
    assert isinstance(weight, Quantized)
    assert int(weight.codes.max()) < 1 << weight.coding.bits
    assert (weight.offsets is not None) == (stored_type.name in ("Q4_1", "Q5_1", "Q2_K", "Q4_K", "Q5_K"))
    assert torch.equal(weight.expand(), expected)
