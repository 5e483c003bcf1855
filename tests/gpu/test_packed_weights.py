"""Every kernel that reads weights, on every kind of quantized format, against the format's definition."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from preheat_model.backends.cuda import dense, expanding, experts, fused
from preheat_model.backends.cuda.backend import CudaBackend
from preheat_model.backends.operands import Experts, Norm
from preheat_model.backends.reference import TorchBackend
from preheat_model.errors import LoadError
from preheat_model.families.registry import read_spec
from preheat_model.quantized import join
from preheat_model.spec import SILU, ExpertsSpec, MlpSpec
from tests.gpu.formats import FORMATS
from tests.support.checkpoints import TINY

SPEC = read_spec(TINY | {"model_type": "llama"})
DEPTH = 768


def assert_close(found, expected):
    torch.testing.assert_close(found.cpu(), expected, atol=2e-5 * expected.abs().max(), rtol=0)


@pytest.mark.parametrize("name", FORMATS)
def test_packing_loses_nothing(name):
    torch.manual_seed(0)
    weight = FORMATS[name]((6, DEPTH))
    plain = TorchBackend(SPEC, torch.device("cpu"), torch.float32)
    assert torch.equal(plain.project(torch.eye(DEPTH), plain.load_matrix(weight)).T, weight.expand())


def test_int8_rounds_only_the_floats_of_a_mixed_matrix():
    torch.manual_seed(0)
    stored = FORMATS["Q4_K"]((4, DEPTH))
    floats = torch.randn(2, DEPTH)
    plain = TorchBackend(SPEC, torch.device("cpu"), torch.float32, "int8")
    mixed, alone = (
        plain.project(torch.eye(DEPTH), plain.load_matrix(each)).T for each in (join([stored, floats]), floats)
    )
    assert torch.equal(mixed, torch.cat([stored.expand(), alone]))


@pytest.mark.parametrize(("name", "most_bits"), [("Q4_K", 4.625), ("Q5_0", 5.5), ("Q6_K", 6.5625), ("NVFP4", 4.53)])
def test_packed_weights_take_about_their_size_in_a_file(name, most_bits):
    matrix = TorchBackend(SPEC, torch.device("cpu"), torch.float32).load_matrix(FORMATS[name]((1, DEPTH)))
    assert sum(8 * plane.nbytes for plane in matrix.weight.planes if plane is not None) <= most_bits * DEPTH


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_projections_and_embeddings(device, name, monkeypatch):
    monkeypatch.setattr(fused, "one_token_tile", lambda _: fused.Tile(8, 512, 1))  # so that it takes two rounds
    torch.manual_seed(0)
    weight = FORMATS[name]((12, DEPTH))
    matrix = CudaBackend(SPEC, device, torch.float32).load_matrix(weight)
    inputs = torch.randn(3, DEPTH)
    gains = torch.randn(DEPTH)
    gates, ups = (functional.rms_norm(inputs, [DEPTH], gains, 1e-6) @ weight.expand().T).chunk(2, dim=1)
    expected = functional.silu(gates) * ups
    projection = fused.Projection(matrix, Norm(gains.to(device), 1e-6), SILU)
    for project, count in ((fused.project, 1), (fused.project, 3), (dense.project, 3)):
        assert_close(project(inputs[:count].to(device), projection), expected[:count])
    token_ids = torch.tensor([11, 2], device=device)
    embedded = expanding.embed(matrix, token_ids, token_ids, torch.empty(2, DEPTH, device=device))
    assert_close(embedded, weight.expand()[[11, 2]])


@pytest.mark.slow
@pytest.mark.parametrize("num_tokens", [1, 3])
@pytest.mark.parametrize("name", ["MXFP4", "GPTQ out of order"])
def test_experts(device, name, num_tokens):
    torch.manual_seed(0)
    spec = ExpertsSpec(mlp=MlpSpec(width=32), num_experts=3, num_chosen=2, renormalises=True)
    gate_ups, downs = ([FORMATS[name](shape) for _ in range(3)] for shape in ((64, 160), (160, 32)))
    gate_ups[0] = replace(gate_ups[0], input_order=None)

    def load(backend, change):
        gate_up = backend.load_experts(lambda index: (change(gate_ups[index]), None), 3, is_gated=True)
        down = backend.load_experts(lambda index: (change(downs[index]), None), 3, is_gated=False)
        return Experts(spec, gate_up, down, None)

    plain = TorchBackend(SPEC, torch.device("cpu"), torch.float32)
    inputs = torch.randn(num_tokens, 160)
    scores = torch.randn(num_tokens, 3)
    ours = load(CudaBackend(SPEC, device, torch.float32), lambda weight: weight)
    count = torch.tensor([num_tokens], dtype=torch.int32, device=device)
    found = experts.mix(inputs.to(device), scores.to(device), ours, count)
    assert_close(found, plain.mix_experts(inputs, scores, load(plain, lambda weight: weight.expand())))


def test_experts_of_different_formats_are_refused(device):
    stored = [(FORMATS[name]((8, 256)), None) for name in ("Q4_K", "Q4_K", "Q6_K")]
    with pytest.raises(LoadError, match="experts 0 and 2 differ"):
        CudaBackend(SPEC, device, torch.float32).load_experts(stored.__getitem__, 3, is_gated=False)
