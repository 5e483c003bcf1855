"""The samplers against their definitions and against transformers, and the draws against their distribution."""

import math
import random
from array import array

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from preheat_model.sampling.arrays import DeviceArrays, HostArrays
from preheat_model.sampling.candidates import Candidates
from preheat_model.sampling.counts import TokenCounts
from preheat_model.sampling.params import DEFAULT_ORDER, Draw, Dry, SamplingParams
from preheat_model.sampling.sampler import Sampler, run_stages
from tests.support import scalar_samplers

OPS = HostArrays()
VOCAB = 8192 + 32

SETTINGS = {
    "penalties": [
        {"repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.25},
        {"repetition_penalty": 0.7, "repetition_window": 2},
    ],
    "dry": [{"dry": Dry(0.8)}],
    "temperature": [
        {"temperature": 0.5},
        {"temperature": 1.0, "dynatemp_range": 0.6, "dynatemp_exponent": 2.0},
        {"temperature": 0.7, "dynatemp_range": 1.0, "dynatemp_exponent": 0.5},
    ],
    "top_n_sigma": [{"top_n_sigma": 1.0}, {"top_n_sigma": 2.5}],
    "top_k": [{"top_k": k} for k in (2, 40, 300, 3000, 10**30)],
    "top_p": [{"top_p": p} for p in (0, 0.5, 0.97)],
    "top_a": [{"top_a": 0.2}, {"top_a": 100}],
    "min_p": [{"min_p": 0.02}, {"min_p": 1}],
    "tfs": [{"tfs": z} for z in (0, 0.6, 0.95)],
    "eta_cutoff": [{"eta_cutoff": 3e-4}, {"eta_cutoff": 0.5}],
    "epsilon_cutoff": [{"epsilon_cutoff": 9e-4}, {"epsilon_cutoff": 1}],
    "typical_p": [{"typical_p": p} for p in (0, 0.3, 0.95)],
    "quadratic": [{"smoothing_factor": 0.3}, {"smoothing_factor": 0.2, "smoothing_curve": 2.0}],
    "xtc": [{"xtc_probability": 1, "xtc_threshold": t} for t in (0.01, 0.45)],
    "mirostat": [{"mirostat_tau": 4.0}, {"mirostat_tau": 0.0}],
}


@pytest.fixture(
    scope="module", params=[HostArrays(), DeviceArrays(torch.from_numpy)], ids=["NumPy", "torch"], autouse=True
)
def ops(request):
    """Every test also runs on torch, as it would on a GPU."""
    with pytest.MonkeyPatch.context() as patch, np.errstate(all="ignore"):
        patch.setitem(globals(), "OPS", request.param)
        yield request.param


@st.composite
def mixtures(choose):
    """A few samplers, in any order."""
    order = choose(st.lists(st.sampled_from(DEFAULT_ORDER), max_size=5, unique=True))
    fields = {name: value for stage in order for name, value in choose(st.sampled_from(SETTINGS[stage])).items()}
    others = {"seed": choose(st.integers()), "top_logprobs": choose(st.sampled_from([None, 0, 3]))}
    return SamplingParams(**fields, **others, order=tuple(order))


def random_logits(rows, vocab=VOCAB, spread=2.0):
    return torch.randn(rows, vocab, generator=torch.Generator().manual_seed(rows)) * spread


def draw(params, position=9, choice=0, **fields):
    return Draw(params, choice, position, array("i", [1, 2, 3, 4, 3, 3, 1, 2, 3]), 3, **fields)


def results(logits, draws, masks={}):  # noqa: B006
    return Sampler(OPS, len(draws)).sample(logits.clone(), draws, masks).read()


def tokens(logits, draws, masks={}):  # noqa: B006
    return [result.token_id for result in results(logits, draws, masks)]


def distribution(logits, one_draw):
    ops = OPS
    counts = TokenCounts(ops, 1)
    counts.update([one_draw], len(logits), 0)
    candidates = Candidates(ops.view(logits[None].clone()), [one_draw], ops, counts)
    run_stages(candidates, one_draw.params.plan, [None])
    return torch.as_tensor(candidates.chances_of(0, ops.upload(np.arange(len(logits)))))


def defined_distribution(logits, one_draw, stages):
    row = logits.tolist()
    for stage in stages:
        row = getattr(scalar_samplers, stage)(row, one_draw)
    return torch.tensor(scalar_samplers.softmax(row))


def mask_of(*token_ids, vocab):
    return np.packbits(np.isin(np.arange(vocab), token_ids), bitorder="little")


@pytest.mark.parametrize(("stage", "fields"), [(stage, case) for stage in DEFAULT_ORDER for case in SETTINGS[stage]])
def test_each_sampler_follows_its_definition(stage, fields):
    one_draw = draw(SamplingParams(**fields), excess_surprise=-7.0)
    for logits in (random_logits(1)[0], random_logits(2, 50, 1.0)[0]):
        expected = defined_distribution(logits, one_draw, [stage])
        torch.testing.assert_close(distribution(logits, one_draw), expected, rtol=2e-3, atol=1e-12)


@given(mixtures())
def test_samplers_apply_in_the_chosen_order(params):
    logits, one_draw = random_logits(1, 400)[0], draw(params)
    expected = defined_distribution(logits, one_draw, params.order)
    torch.testing.assert_close(distribution(logits, one_draw), expected, rtol=5e-3, atol=1e-7)


@pytest.mark.parametrize(
    ("fields", "warper"),
    [
        ({"top_k": 40}, transformers.TopKLogitsWarper(40)),
        ({"top_p": 0.97}, transformers.TopPLogitsWarper(0.97)),
        ({"min_p": 0.02}, transformers.MinPLogitsWarper(0.02)),
        ({"typical_p": 0.6}, transformers.TypicalLogitsWarper(0.6)),
        ({"eta_cutoff": 2e-3}, transformers.EtaLogitsWarper(2e-3)),
        ({"epsilon_cutoff": 2e-3}, transformers.EpsilonLogitsWarper(2e-3)),
        ({"repetition_penalty": 2.0}, transformers.RepetitionPenaltyLogitsProcessor(2.0)),
    ],
)
def test_samplers_agree_with_transformers(fields, warper):
    logits, one_draw = random_logits(1), draw(SamplingParams(**fields))
    expected = warper(torch.tensor([one_draw.history]), logits.double()).softmax(1)[0].float()
    torch.testing.assert_close(distribution(logits[0], one_draw), expected, rtol=1e-3, atol=1e-12)


@given(
    st.integers(0, 10**6),
    st.builds(
        Dry,
        multiplier=st.just(0.8),
        base=st.sampled_from([1.0, 1.2]),
        allowed_length=st.integers(0, 4),
        breaker_ids=st.sampled_from([frozenset(), frozenset({3})]),
        window=st.sampled_from([0, 1, 9, 30]),
        max_length=st.integers(1, 14),
        max_occurrences=st.integers(1, 9),
        early_exit_length=st.integers(1, 12),
    ),
)
def test_dry_follows_its_definition_on_repetitive_text(seed, settings):
    history = array("i", random.Random(seed).choices(range(4), [8, 4, 1, 1], k=70))
    for position in range(1, len(history), 4):
        one_draw = Draw(SamplingParams(dry=settings), 0, position, history, 1)
        expected = defined_distribution(torch.zeros(4), one_draw, ["dry"])
        torch.testing.assert_close(distribution(torch.zeros(4), one_draw), expected)


def test_the_bias_follows_the_penalties_and_precedes_the_filters():
    params = SamplingParams(repetition_penalty=2, logit_bias={1: 3}, top_k=2)
    expected = torch.tensor([5, 4 / 2 + 3, -math.inf, -math.inf, -math.inf]).softmax(0)
    assert torch.equal(distribution(torch.tensor([5.0, 4, 8, 8, 8]), draw(params)), expected)


def test_penalties_before_any_output():
    params = SamplingParams(temperature=0, presence_penalty=2)
    assert tokens(torch.tensor([[0.0, 1.0, 0.5, 0.0]]), [draw(params, position=3)]) == [1]


def assert_drawn_as(token_ids, probabilities):
    counts, expected = torch.tensor(token_ids).bincount(minlength=len(probabilities)), probabilities * len(token_ids)
    assert counts[expected == 0].sum() == 0
    common = expected >= 5
    counts, expected = (torch.cat([values[common], values[~common].sum()[None]]) for values in (counts, expected))
    freedom = common.sum().item()
    assert ((counts - expected) ** 2 / expected.clamp(min=1)).sum() < freedom + 5 * math.sqrt(
        2 * freedom
    )  # chi-squared


@pytest.mark.parametrize("varied", ["seed", "position", "choice"])
@pytest.mark.parametrize("cut", [{"top_k": 5}, {"min_p": 0.01}])
def test_draws_follow_the_distribution(varied, cut):
    logits, count = torch.full([300], -20.0), 4000
    logits[[0, 1, 127, 128, 299]] = torch.tensor([0.0, 2.0, -1.0, 1.0, 0.5])

    def nth(index):
        place = {} if varied == "seed" else {varied: index}
        return draw(SamplingParams(temperature=1.5, seed=index * (varied == "seed"), **cut), **place)

    expected = (logits / 1.5).where(logits > -20, -math.inf).softmax(0)
    assert_drawn_as(tokens(logits.repeat(count, 1), list(map(nth, range(count)))), expected)


@pytest.mark.parametrize("stage", DEFAULT_ORDER)
def test_draws_follow_each_samplers_definition(stage):
    fields = SETTINGS[stage][-1 if stage in ("top_p", "tfs", "typical_p") else 0]
    logits, params = random_logits(1, 24, 1.0)[0], SamplingParams(**fields)
    drawn = tokens(logits.repeat(3000, 1), [draw(params, choice=index) for index in range(3000)])
    assert_drawn_as(drawn, defined_distribution(logits, draw(params), [stage]))


def test_xtc_strikes_as_often_as_stated():
    logits, params = torch.tensor([0.5, 0.3, 0.15, 0.05]).log(), SamplingParams(xtc_probability=0.4)
    drawn = tokens(logits.repeat(3000, 1), [draw(params, choice=index) for index in range(3000)])
    assert_drawn_as(drawn, 0.6 * logits.exp() + 0.4 * torch.tensor([0, 0, 0.75, 0.25]))


def test_mirostat_steers_the_surprise_to_its_target():
    params, excess, surprises = SamplingParams(mirostat_tau=3.0, mirostat_eta=0.2), 0.0, []
    for position, logits in enumerate(random_logits(300, 500)):
        one_draw = draw(params, position, excess_surprise=excess)
        (result,) = results(logits[None], [one_draw])
        surprises.append(-math.log2(defined_distribution(logits, one_draw, ["mirostat"])[result.token_id]))
        excess = result.excess_surprise
    assert excess == pytest.approx(sum(surprises) - 3.0 * 300, abs=1e-2)
    assert sum(surprises) / 300 == pytest.approx(3.0, abs=0.1)


@given(st.lists(mixtures() | st.just(SamplingParams(temperature=0)), min_size=1, max_size=3), st.integers(2, 9))
def test_a_row_gets_the_same_result_alone_and_in_company(batch, copies):
    draws = [draw(params, choice=index) for index, params in enumerate(batch * copies)]
    logits = random_logits(len(draws))
    assert results(logits, draws) == [results(row[None], [one])[0] for row, one in zip(logits, draws, strict=True)]


@given(mixtures(), st.sets(st.integers(0, 202), min_size=1, max_size=4), st.sampled_from([1.0, 1e3]))
def test_no_sampler_escapes_a_grammar(params, allowed, spread):
    logits = random_logits(2, 203, spread)
    drawn = tokens(logits, [draw(params)] * 2, {1: mask_of(*allowed, vocab=203)})
    assert drawn[1] in allowed
    assert drawn[0] == tokens(logits[:1], [draw(params)])[0]


def test_bans_give_way_to_a_grammar_and_a_forced_token_beats_both():
    logits, greedy = torch.arange(8.0).repeat(4, 1), SamplingParams(temperature=0)
    draws = [*[draw(greedy, banned={7, 5})] * 3, draw(greedy, banned={0}, forced=0)]
    assert tokens(logits, draws, {1: mask_of(2, 5, vocab=8), 2: mask_of(5, vocab=8)}) == [6, 2, 5, 0]


def test_unused_samplers_are_not_run():
    assert SamplingParams().plan.stages == ()
    greedy = SamplingParams(temperature=0, top_p=0.5, presence_penalty=1, xtc_probability=1)
    assert greedy.plan[:2] == (("penalties",), True)


def test_a_greedy_draw_after_xtc_takes_the_best_of_what_is_left():
    params = SamplingParams(temperature=0, xtc_probability=1, order=("xtc", "temperature"))
    assert tokens(torch.tensor([[0.5, 0.3, 0.15, 0.05]]).log(), [draw(params)]) == [2]


def test_the_quick_selections_are_torchs(ops):
    logits = random_logits(3, 49_152)
    assert ops.best_columns(ops.view(logits), 64).tolist() == logits.topk(64).indices.tolist()
    for values in (logits, logits.round(), logits.clamp(min=6)):
        assert ops.best_values(ops.view(values), 512).tolist() == values.topk(512).values.tolist()


@pytest.mark.parametrize("temperature", [0, 1e-40, 1e-5, 1e-4])
def test_tiny_temperatures_are_greedy(temperature):
    logits = random_logits(4, spread=30)
    assert tokens(logits, [draw(SamplingParams(temperature=temperature, top_p=0.9))] * 4) == logits.argmax(1).tolist()


@pytest.mark.parametrize("penalty", [1e-40, 1e-300])
@pytest.mark.parametrize("others", [{}, {"temperature": 1e-5, "top_n_sigma": 1, "smoothing_factor": 1}])
def test_an_extreme_penalty_still_draws_a_favoured_token(penalty, others):
    (result,) = results(torch.ones(1, 9), [draw(SamplingParams(repetition_penalty=penalty, **others))])
    assert result.is_finite
    assert result.token_id in (1, 2, 3, 4)


def test_logprobs_are_the_models_own():
    logits = random_logits(1)
    params = SamplingParams(temperature=0.5, logit_bias={7: 100}, top_logprobs=2)
    (result,) = results(logits, [draw(params)])
    expected = logits[0].log_softmax(0)
    assert (result.token_id, result.logprobs.drawn) == (7, expected[7].item())
    assert result.logprobs.top == [(index, expected[index].item()) for index in expected.topk(2).indices.tolist()]


@given(st.sampled_from([math.nan, math.inf]), mixtures() | st.just(SamplingParams(temperature=0, logit_bias={5: 1})))
def test_logits_that_are_not_finite_are_flagged(flaw, params):
    logits = random_logits(2)
    logits[0, 5] = flaw
    flawed, sound = results(logits, [draw(params)] * 2)
    assert (flawed.is_finite, sound.is_finite) == (False, True)
    assert 0 <= flawed.token_id < VOCAB  # it may already be on its way into the next step


def test_checkpoint_defaults():
    stated = {"temperature": 0.6, "top_k": 20, "top_p": None, "eos_token_id": 2}
    assert SamplingParams.of_checkpoint(stated) == SamplingParams(temperature=0.6, top_k=20)
    assert SamplingParams.of_checkpoint(stated | {"do_sample": False}).plan.is_greedy


def test_counts_kept_between_steps_penalise_as_the_whole_history_would():
    """More sequences than slots take turns, with drafts that are rejected and tokens that the host has not read."""
    rng, sampler = random.Random(0), Sampler(OPS, 4)
    settings = [
        SamplingParams(temperature=0, repetition_penalty=1.4, presence_penalty=0.3, frequency_penalty=0.2),
        SamplingParams(temperature=0, repetition_penalty=2, repetition_window=3, frequency_penalty=-0.05),
    ]
    histories, last_rows = [array("i", rng.choices(range(12), k=3)) for _ in range(6)], {}
    for step in range(200):
        keys, draws, whole_draws = rng.sample(range(6), rng.randint(1, 4)), [], []
        for key in keys:
            params, history = settings[key % 2], histories[key]
            if key in last_rows and rng.random() < 0.7:
                whole = history
                own = Draw(params, 0, len(whole), history[:-1], 3, pending_row=last_rows[key])
            else:
                whole = history + array("i", rng.choices(range(12), k=rng.randint(0, 3)))
                own = Draw(params, 0, len(whole), whole, 3, num_drafted=len(whole) - len(history))
            draws.append(own._replace(sequence_key=key))
            whole_draws.append(Draw(params, 0, len(whole), whole, 3))
        logits = torch.randn(len(keys), 12, generator=torch.Generator().manual_seed(step))
        drawn = [sample.token_id for sample in sampler.sample(logits.clone(), draws).read()]
        assert drawn == tokens(logits, whole_draws)
        last_rows = {key: row for row, key in enumerate(keys)}
        for key, token_id in zip(keys, drawn, strict=True):
            histories[key].append(token_id)


def test_a_penalised_step_uploads_as_much_after_a_long_history_as_after_a_short_one():
    sizes = []
    sampler = Sampler(DeviceArrays(lambda values: sizes.append(values.size) or torch.from_numpy(values)), 1)
    params, history, totals = SamplingParams(repetition_penalty=1.1, frequency_penalty=1), array("i", range(50)), []
    assert not params.needs_history
    for _ in range(100):
        sizes.clear()
        (sample,) = sampler.sample(
            torch.zeros(1, 500), [Draw(params, 0, len(history), history, 50, sequence_key=1)]
        ).read()
        history.append(sample.token_id)
        totals.append(sum(sizes))
    assert len(set(totals[1:])) == 1
