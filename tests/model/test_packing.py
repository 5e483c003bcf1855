"""The CPU back end's layouts must give back the weights that went in."""

import pytest
import torch

from preheat_model.backends.cpu.backend import CpuBackend
from preheat_model.backends.operands import Norm
from preheat_model.batch import Batch, Chunk
from preheat_model.families.registry import read_spec
from tests.support.checkpoints import TINY

SIZE = 64


def through_the_kernels(weight, operation, rows_at_once, quantization="none"):
    backend = CpuBackend(read_spec(TINY | {"model_type": "llama", "vocab_size": SIZE}), 2, quantization)
    backend.allocate(4, SIZE)
    matrix, identity, zeros = map(backend.load_matrix, (weight, torch.eye(SIZE), torch.zeros(SIZE, SIZE)))

    def compute():
        if operation == "embed":
            return backend.embed(matrix)
        one_hot = backend.embed(identity)
        residual = backend.norm_project(one_hot, norm, zeros)
        return backend.project_add(one_hot, matrix, residual)

    norm = Norm(backend.load_vector(torch.ones(SIZE)), 1e-6)
    batch = Batch.of([Chunk(0, rows_at_once, range(4), rows_at_once)])
    rows = torch.cat([backend.run(compute, batch, ids).clone() for ids in torch.arange(SIZE).split(rows_at_once)])
    return rows if operation == "embed" else rows.T


@pytest.mark.parametrize(("operation", "rows_at_once"), [("embed", 8), ("project", 1), ("project", 4), ("project", 32)])
def test_weights_of_every_size_survive(operation, rows_at_once):
    torch.manual_seed(0)
    weight = (
        torch.randn(SIZE, SIZE) * 2.0 ** torch.randint(-26, 1, (SIZE, SIZE)) * 2.0 ** torch.randint(-40, 40, (SIZE, 1))
    )
    weight[3], weight[5, ::2], weight[7, 1:] = 0, 0, 0
    weight = weight.bfloat16().float()
    unpacked, largest = through_the_kernels(weight, operation, rows_at_once), weight.abs().amax(1, keepdim=True)
    within_range = (weight.abs() >= largest * 2.0**-30) | (weight == 0)
    assert torch.equal(unpacked[within_range], weight[within_range])
    assert ((unpacked - weight).abs() <= largest * 2.0**-39).all()


@pytest.mark.parametrize(("operation", "rows_at_once"), [("embed", 8), ("project", 1), ("project", 32)])
def test_int8_keeps_small_integers_times_any_power_of_two(operation, rows_at_once):
    torch.manual_seed(0)
    integers = torch.randint(-127, 128, (SIZE, SIZE)).fill_diagonal_(-127)
    integers[3] = 0
    weight = integers * 2.0 ** torch.randint(-40, 40, (SIZE, 1))
    one = 127 * (torch.tensor(1) / 127).bfloat16().item() if operation == "project" else 1  # the inputs are int8 too
    unpacked = through_the_kernels(weight, operation, rows_at_once, "int8")
    torch.testing.assert_close(unpacked, weight * one, atol=0, rtol=1e-6)


@pytest.mark.parametrize("quantization", ["none", "int8"])
@pytest.mark.parametrize("flaw", [float("nan"), float("inf")])
def test_a_weight_that_is_not_finite_spoils_only_its_own_output(flaw, quantization):
    weight = torch.ones(SIZE, SIZE)
    weight[9, 4] = flaw
    unpacked = through_the_kernels(weight, "project", 1, quantization)
    assert unpacked[9].isnan().all()
    others = torch.arange(SIZE) != 9
    assert torch.equal(
        unpacked[others], through_the_kernels(torch.ones(SIZE, SIZE), "project", 1, quantization)[others]
    )
