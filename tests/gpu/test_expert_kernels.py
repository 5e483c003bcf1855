"""Routing and the experts' products against plain torch, in float32."""

import pytest
import torch

from preheat_model.backends.cuda import experts as kernels
from preheat_model.backends.cuda import routing
from preheat_model.backends.cuda.backend import CudaBackend
from preheat_model.backends.operands import Experts
from preheat_model.backends.reference import TorchBackend
from preheat_model.families.registry import read_spec
from preheat_model.spec import GELU_TANH, ExpertsSpec, MlpSpec
from tests.support.checkpoints import TINY

HIDDEN, WIDTH = 72, 36
SPEC = ExpertsSpec(mlp=MlpSpec(width=WIDTH, activation=GELU_TANH), num_experts=5, num_chosen=3, renormalises=False)
NAN = float("nan")


def load(backend_type, device, quantization):
    torch.manual_seed(0)
    backend = backend_type(read_spec(TINY | {"model_type": "llama"}), device, torch.float32, quantization)

    def matrices(outputs, inputs, is_gated):
        stored = [(torch.randn(outputs, inputs) / 8, torch.randn(outputs)) for _ in range(SPEC.num_experts)]
        return backend.load_experts(stored.__getitem__, SPEC.num_experts, is_gated=is_gated)

    scales = backend.load_vector(torch.rand(SPEC.num_experts))
    return backend, Experts(SPEC, matrices(2 * WIDTH, HIDDEN, True), matrices(HIDDEN, WIDTH, False), scales)


@pytest.mark.parametrize(
    ("num_tokens", "tiling", "quantization"),
    [(1, 0, "none"), (1, 0, "int8"), (18, 0, "none"), (2, 1, "int8"), (2, 2, "none")],
)
def test_the_mixture_agrees_with_plain_torch(device, monkeypatch, num_tokens, tiling, quantization):
    monkeypatch.setattr(kernels, "TILINGS", kernels.TILINGS[tiling:])
    monkeypatch.setattr(routing, "_BLOCK_CHOICES", 32)
    plain, theirs = load(TorchBackend, device, quantization)
    _, ours = load(CudaBackend, device, quantization)
    inputs = torch.randn(num_tokens, HIDDEN, device=device)
    scores = torch.randint(3, (num_tokens, SPEC.num_experts), device=device).float()  # with many ties
    scores[:, 3] = 4  # its group fills more than one tile
    scores[:, 1] = -1  # and this one's is empty
    found = kernels.mix(inputs, scores, ours, torch.tensor([num_tokens], dtype=torch.int32, device=device))
    torch.testing.assert_close(found, plain.mix_experts(inputs, scores, theirs), atol=1e-4, rtol=0)


def test_any_scores_choose_distinct_experts_and_padding_joins_no_group(device):
    _, experts = load(CudaBackend, device, "none")
    scores = torch.tensor([[0, 1, 1, 1, 1], [0, NAN, 2, NAN, 1], [-float("inf")] * 5, [0, 0, 0, 9, 9]], device=device)
    choices = routing.choose(scores, experts)
    assert choices.experts.tolist() == [[1, 2, 3], [1, 3, 2], [0, 1, 2], [3, 4, 0]]
    assert choices.weights[1].isnan().all()
    groups = routing.group(choices, SPEC.num_experts, torch.tensor([3], dtype=torch.int32, device=device))
    members = [row[:size].tolist() for size, row in zip(*groups, strict=True)]
    assert members == [[6], [0, 3, 7], [1, 5, 8], [2, 4], []]
