"""The sampler against transformers' logits processors, and its draws against their distribution."""

from array import array

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from preheat_model.sampling.filters import filter_probabilities
from preheat_model.sampling.params import Draw, SamplingParams
from preheat_model.sampling.penalties import penalize
from preheat_model.sampling.sampler import sample

upload = torch.from_numpy
VOCAB = 5003

params_strategy = st.builds(
    SamplingParams,
    temperature=st.sampled_from([0, 0.3, 1, 2]),
    top_k=st.sampled_from([-1, 0, 2, 40, 300, 10**30]),
    top_p=st.sampled_from([0, 0.1, 0.9, 0.97, 1]),
    min_p=st.sampled_from([0, 0.02, 1]),
    presence_penalty=st.sampled_from([0, 1.5]),
    repetition_penalty=st.sampled_from([1, 1.3]),
    seed=st.integers(),
    top_logprobs=st.sampled_from([None, 0, 3]),
)


def random_logits(rows, vocab=VOCAB, spread=2.0):
    return torch.randn(rows, vocab, generator=torch.Generator().manual_seed(rows)) * spread


def draw(params, position=6, choice=0):
    return Draw(params, choice, position, array("i", [1, 2, 2, 3, 3, 4]), 3)


def tokens(logits, draws):
    return [result.token_id for result in sample(logits, draws, upload).read()]


@given(st.lists(params_strategy, min_size=1, max_size=5))
def test_filters_keep_what_transformers_keeps(batch):
    logits = random_logits(len(batch))
    kept = filter_probabilities(logits.softmax(1), batch, upload) > 0
    for row, params in enumerate(batch):
        warpers = [transformers.TopKLogitsWarper(params.top_k)] if params.top_k > 0 else []
        warpers += [transformers.TopPLogitsWarper(params.top_p), transformers.MinPLogitsWarper(params.min_p)]
        expected = transformers.LogitsProcessorList(warpers)(None, logits[row : row + 1].double())
        assert torch.equal(kept[row], expected[0].isfinite())


def test_penalties_and_bias():
    logits = torch.tensor([[1.0, -1.0, 2.0, 3.0, -4.0, 5.0]] * 2)
    params = SamplingParams(repetition_penalty=2, presence_penalty=0.5, frequency_penalty=0.25, logit_bias={0: 7, 4: 1})
    penalized = penalize(logits, [draw(SamplingParams()), draw(params)], upload)
    expected = transformers.RepetitionPenaltyLogitsProcessor(2.0)(torch.tensor([[1, 2, 3, 4]]), logits[:1])[0]
    # The output so far is 3, 3, 4.
    expected += torch.tensor([7, 0, 0, -0.5 - 2 * 0.25, 1 - 0.5 - 0.25, 0])
    assert torch.equal(penalized, torch.stack([logits[0], expected]))


def test_penalties_before_any_output():
    params = SamplingParams(temperature=0, presence_penalty=2)
    assert tokens(torch.tensor([[0.0, 1.0, 0.5]]), [draw(params, position=3)]) == [1]


@pytest.mark.parametrize("varied", ["seed", "position", "choice"])
def test_draws_follow_the_distribution(varied):
    logits, count, kept = torch.full([300], -9.0), 6000, [0, 1, 127, 128, 299]
    logits[kept] = torch.tensor([0.0, 2.0, -1.0, 1.0, 0.5])

    def nth(index):
        place = {} if varied == "seed" else {varied: index}
        return draw(SamplingParams(temperature=1.5, top_k=5, seed=index * (varied == "seed")), **place)

    counts = torch.tensor(tokens(logits.repeat(count, 1), list(map(nth, range(count))))).bincount(minlength=300)
    assert counts[kept].sum() == count
    expected = (logits[kept] / 1.5).softmax(0) * count
    assert ((counts[kept] - expected) ** 2 / expected).sum() < 18.5  # chi-squared, 4 degrees of freedom, p = 0.001


@given(st.lists(params_strategy, min_size=2, max_size=6))
def test_a_row_gets_the_same_result_alone_and_in_company(batch):
    logits, draws = random_logits(len(batch)), [draw(params) for params in batch]
    alone = [sample(logits[row : row + 1], draws[row : row + 1], upload).read()[0] for row in range(len(batch))]
    assert sample(logits, draws, upload).read() == alone


@pytest.mark.parametrize("temperature", [0, 1e-40, 1e-5, 1e-4])
def test_tiny_temperatures_are_greedy(temperature):
    logits = random_logits(4, spread=30)
    assert tokens(logits, [draw(SamplingParams(temperature=temperature, top_p=0.9))] * 4) == logits.argmax(1).tolist()


@pytest.mark.parametrize("penalty", [1e-40, 1e-300])
def test_an_extreme_penalty_still_draws_a_favoured_token(penalty):
    (result,) = sample(torch.ones(1, 9), [draw(SamplingParams(repetition_penalty=penalty))], upload).read()
    assert result.is_finite
    assert result.token_id in (1, 2, 3, 4)


def test_logprobs_are_the_models_own():
    logits = random_logits(1)
    params = SamplingParams(temperature=0.5, logit_bias={7: 100}, top_logprobs=2)
    (result,) = sample(logits, [draw(params)], upload).read()
    expected = logits[0].log_softmax(0)
    assert (result.token_id, result.logprobs.drawn) == (7, expected[7].item())
    assert result.logprobs.top == [(index, expected[index].item()) for index in expected.topk(2).indices.tolist()]


@pytest.mark.parametrize("flaw", [float("nan"), float("inf")])
@pytest.mark.parametrize("params", [SamplingParams(temperature=0), SamplingParams(top_p=0.9, logit_bias={5: 1})])
def test_logits_that_are_not_finite_are_flagged(flaw, params):
    logits = random_logits(2)
    logits[0, 5] = flaw
    results = sample(logits, [draw(params)] * 2, upload).read()
    assert [result.is_finite for result in results] == [False, True]
    assert 0 <= results[0].token_id < VOCAB  # it may already be on its way into the next step


def test_checkpoint_defaults():
    stated = {"temperature": 0.6, "top_k": 20, "top_p": None, "eos_token_id": 2}
    assert SamplingParams.of_checkpoint(stated) == SamplingParams(temperature=0.6, top_k=20)
    assert SamplingParams.of_checkpoint(stated | {"do_sample": False}).is_greedy
