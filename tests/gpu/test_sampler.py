"""The sampler's kernels against torch, and its graphs against the sampler on NumPy."""

import random
from array import array
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from preheat_model.backends.base import Backend
from preheat_model.backends.cuda import selection
from preheat_model.backends.cuda.graphs import Recorder
from preheat_model.sampling.arrays import HostArrays
from preheat_model.sampling.cuda import CudaSampler
from preheat_model.sampling.params import DRAW_BITS, Draw, SamplingParams
from preheat_model.sampling.sampler import Sampler

VOCAB = 151_936 if torch.cuda.is_available() else 8256
WIDTHS = [1, 70, 2048, 4748]


def hard_rows(width):
    """Plain, with ties, with tokens dropped, and all alike."""
    rows = torch.randn(4, width, generator=torch.Generator().manual_seed(width)) * 3
    rows[1], rows[3] = rows[1].round(), -2
    rows[2, 3:] = float("-inf")
    return rows


@pytest.mark.parametrize("width", WIDTHS)
def test_rank(width, device):
    rows = hard_rows(width)
    for count in {min(width, each) for each in (20, 64)}:
        columns = selection.rank(rows.to(device), count).cpu()
        assert torch.equal(rows.gather(1, columns), rows.topk(count).values)
        assert [len(set(each)) for each in columns.tolist()] == [count] * 4


@pytest.mark.parametrize("width", [*WIDTHS, VOCAB + 1])
def test_softmax_and_the_floor_at_a_mass(width, device):
    rows = hard_rows(width)
    masses = selection.softmax(rows.to(device))
    torch.testing.assert_close(masses.cpu(), rows.softmax(1), rtol=1e-4, atol=1e-12)
    for wanted in (torch.tensor([[0.9], [0.5], [0], [0.3]]), torch.tensor([[0], [0.99], [2], [2]])):
        floors = selection.floor_at_mass(rows.to(device), masses, wanted.to(device)).cpu()
        reached, above = (
            (rows.double().softmax(1) * kept).sum(1, keepdim=True) for kept in (rows >= floors, rows > floors)
        )
        assert (reached >= wanted.clamp(1e-4, 1) - 1e-5).all()
        assert (above <= wanted + 1e-5).all()


@pytest.mark.parametrize("width", WIDTHS)
def test_pick(width, device):
    weights = hard_rows(width).softmax(1).repeat(3, 1)
    bits = torch.tensor([0, 1_234_567, (1 << DRAW_BITS) - 1]).repeat_interleave(4)[:, None]
    picked = selection.pick(weights.to(device), bits.to(device), DRAW_BITS).cpu()
    assert picked.tolist() == HostArrays().pick(weights.numpy(), bits.numpy()).tolist()


@pytest.fixture(scope="module")
def backend(device):
    """The little of one that a sampler uses."""
    logits = torch.zeros(CudaSampler.graph_sizes[-1], VOCAB, device=device)
    backend = SimpleNamespace(device=device, logits=logits, max_logit_rows=len(logits), recorder=Recorder())
    backend.upload = lambda *arguments: Backend.upload(backend, *arguments)
    return backend


RECORDED = [
    SamplingParams(temperature=0),
    SamplingParams(temperature=0.6, top_k=20, top_p=0.95),
    SamplingParams(top_p=0.8, min_p=0.01),
    SamplingParams(temperature=0.7, top_k=20, top_p=0.8, repetition_penalty=3, frequency_penalty=1),
]


@pytest.fixture(scope="module")
def sampler(backend, device):
    sampler = CudaSampler(backend)
    sampler.record(*([] if device.type == "cuda" else [RECORDED]))
    return sampler


@pytest.mark.slow
def test_graphs_and_kernels_draw_as_numpy_does(sampler, backend, monkeypatch):
    rng, replayed, replay = random.Random(0), [], sampler.replay
    monkeypatch.setattr(sampler, "replay", lambda group: replayed.append(replay(group)) or replayed[-1])
    unusual = [
        {"logit_bias": {5: 30}},
        {"typical_p": 0.7},
        {"mirostat_tau": 3},
        {"top_logprobs": 3},
        {"dynatemp_range": 0.4},
    ]
    for step, count in enumerate([1, 1, 1, 1, 3, 3, 9, 9, 5, 6]):
        logits, draws = torch.randn(count, VOCAB, generator=torch.Generator().manual_seed(step)) * 3, []
        for row in range(count):
            params = RECORDED[rng.randrange(4) if count > 3 else step % 4]
            changes = {"seed": row, "top_p": min(1, params.top_p * rng.choice([1, 0.7]) + (params.top_p == 1))}
            params = replace(params, **changes, **unusual[row] if count == 5 else {})
            special = [{"forced": 7}, {"banned": [int(logits[row].argmax())]}, {}][min(row, 2) if count == 6 else 2]
            draws.append(
                Draw(params, 0, step, array("i", logits[row].topk(step).indices.tolist()), step // 2, **special)
            )
        masks = {2: np.full(VOCAB // 8, 1, np.uint8)} if count == 6 else {}
        backend.logits[:count] = logits
        found = sampler.sample(backend.logits[:count], draws, masks).read()
        expected = Sampler(HostArrays(), count).sample(logits, draws, masks).read()
        assert (
            [each.token_id for each in found] == [each.token_id for each in expected] == sampler.drawn[:count].tolist()
        )
        for ours, theirs in zip(found, expected, strict=True):
            assert ours.excess_surprise == pytest.approx(theirs.excess_surprise, abs=1e-3)
            assert ours.logprobs is theirs.logprobs or ours.logprobs.drawn == pytest.approx(
                theirs.logprobs.drawn, abs=1e-4
            )
        assert all(replayed) == (count not in (5, 6))
        replayed.clear()


@pytest.mark.slow
@pytest.mark.parametrize("flaw", [float("nan"), float("inf")])
def test_a_spoilt_row_is_flagged_and_its_token_can_still_feed_the_next_step(sampler, backend, flaw):
    backend.logits.normal_()
    backend.logits[:4, 100:] = flaw
    found = sampler.sample(
        backend.logits[:5], [Draw(each, 0, 0, array("i"), 0) for each in [*RECORDED, RECORDED[1]]]
    ).read()
    assert [each.is_finite for each in found] == [False] * 4 + [True]
    assert all(0 <= each.token_id < VOCAB for each in found)
