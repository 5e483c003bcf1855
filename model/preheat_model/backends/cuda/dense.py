"""Projections of many tokens: cuBLAS's products, with a kernel each for the norm and the gate."""

from torch import Tensor
from torch.nn import functional

from preheat_model.backends.cuda import pointwise
from preheat_model.backends.cuda.expanding import as_floats
from preheat_model.backends.cuda.fused import Projection


def project(inputs: Tensor, projection: Projection) -> Tensor:
    matrix, norm, activation, residual = projection
    if norm is not None:
        inputs = pointwise.norm(inputs, norm)
    weight = as_floats(matrix, inputs)
    if residual is not None:
        if matrix.bias is not None:
            residual += matrix.bias
        return residual.addmm_(inputs, weight.T)
    product = functional.linear(inputs, weight, matrix.bias)
    if activation is None:
        return product
    gates, ups = product.chunk(2, dim=1)
    return pointwise.gate(gates, ups, activation)
