"""Random matrices in each kind of format that the readers give."""

from dataclasses import replace

import torch

from preheat_model.quantized import Coding, Factors, Quantized, join

IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


def _random(shape, coding, group_size, *, fine=None, block=256, has_offsets=False):
    """The weights are below one."""
    outputs, inputs = shape
    num_groups = -(-inputs // group_size)
    codes = torch.randint(1 << coding.bits, shape, dtype=torch.uint8)
    if coding.is_float8:
        codes[codes % 128 == 127] = 1  # no file holds a NaN
    largest = coding.values(codes).abs().max()

    def factors(size):
        if fine is None:
            return Factors((torch.rand(outputs, num_groups) * size).half())
        small = torch.randint(-63 * fine.is_signed, 64, (outputs, num_groups)).float().to(fine)
        return Factors((torch.rand(outputs, inputs // block) * size / 64).half(), small)

    return Quantized(coding, codes, group_size, factors(1 / largest), factors(-0.5) if has_offsets else None)


def _stacked(shape, *names):
    return join([FORMATS[name]((shape[0] // len(names), shape[1])) for name in names])


FORMATS = {
    "Q4_K": lambda shape: _random(shape, Coding(4), 32, fine=torch.uint8, has_offsets=True),
    "Q5_0": lambda shape: _random(shape, Coding(5, zero=16), 32),
    "Q6_K": lambda shape: _random(shape, Coding(6, zero=32), 16, fine=torch.int8),
    "Q8_0": lambda shape: _random(shape, Coding(8, zero=128), 32),
    "Q2_K": lambda shape: _random(shape, Coding(2), 16, fine=torch.uint8, has_offsets=True),
    "IQ4_XS": lambda shape: _random(shape, Coding(4, table=IQ4), 32, fine=torch.int8),
    "MXFP4": lambda shape: _random(shape, Coding(4, table=E2M1), 32),
    "NVFP4": lambda shape: _random(shape, Coding(4, table=E2M1), 16, fine=torch.float8_e4m3fn, block=shape[1]),
    "FP8 by row": lambda shape: _random(shape, Coding(8, is_float8=True), shape[1]),
    "GPTQ out of order": lambda shape: replace(
        _random(shape, Coding(4), 128, has_offsets=True), input_order=torch.randperm(shape[1])
    ),
    "Q4_K on Q6_K": lambda shape: _stacked(shape, "Q4_K", "Q6_K"),
    "IQ4_XS on Q5_0": lambda shape: _stacked(shape, "IQ4_XS", "Q5_0"),
    "FP8 on Q4_K": lambda shape: _stacked(shape, "FP8 by row", "Q4_K"),
}
