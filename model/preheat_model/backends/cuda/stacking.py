"""Makes one matrix of a layer's experts, with the rows of one after those of the other."""

from collections.abc import Callable

import torch
from torch import Tensor

from preheat_model.backends.cuda.codes import operands_of
from preheat_model.backends.operands import Matrix
from preheat_model.backends.packed import Packed, Planes
from preheat_model.errors import LoadError


def stack(load: Callable[[int], Matrix], count: int) -> Matrix:
    """Each expert is copied to its place as it is loaded, so the device never holds a layer's experts twice."""
    first = load(0)
    wholes = [None if part is None else part.new_empty(count * len(part), *part.shape[1:]) for part in _by_row(first)]
    orders = []
    for expert in range(count):
        own = load(expert) if expert else first
        if _layout(own) != _layout(first):
            raise LoadError(
                f"The CUDA kernels need one format for a layer's experts, but experts 0 and {expert} differ. "
                "Use --plain-torch."
            )
        orders.append(operands_of(own)[0].input_order)
        for whole, part in zip(wholes, _by_row(own), strict=True):
            if whole is not None and part is not None:
                whole[expert * len(part) : (expert + 1) * len(part)] = part
    bias, words, *others = wholes
    assert words is not None
    if not isinstance(first.weight, Packed):
        return first._replace(weight=words, bias=bias)
    planes = Planes(words, *others)._replace(input_order=_stack_orders(orders))
    return first._replace(weight=first.weight._replace(planes=planes), bias=bias)


def _by_row(matrix: Matrix) -> list[Tensor | None]:
    planes = matrix.weight.planes if isinstance(matrix.weight, Packed) else Planes(matrix.weight)
    return [matrix.bias, *planes._replace(input_order=None)]


def _layout(matrix: Matrix) -> object:
    return operands_of(matrix)[1], [None if each is None else (each.dtype, each.shape) for each in _by_row(matrix)]


def _stack_orders(orders: list[Tensor | None]) -> Tensor | None:
    """GPTQ leaves the inputs in order for an expert that its calibration never reached."""
    example = next((order for order in orders if order is not None), None)
    if example is None:
        return None
    usual = example.sort().values
    return torch.cat([usual if order is None else order for order in orders])
