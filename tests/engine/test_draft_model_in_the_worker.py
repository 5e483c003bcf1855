"""A real draft model changes no bit of a real decoder's output."""

from array import array
from dataclasses import replace

import numpy as np
import pytest

from preheat.engine import loading
from preheat.engine.messages import CacheConfig, Job
from preheat.startup.assembly import worker_config
from preheat.startup.settings import Settings
from preheat_model import host
from preheat_model.checkpoint import Checkpoint
from preheat_model.errors import LoadError
from preheat_model.sampling.grammar import GrammarCompiler
from preheat_model.sampling.params import Dry, SamplingParams
from preheat_model.text.tokenizer import Tokenizer
from tests.support.drafting import EagerWorker, overlapped, tiny_pair

SAMPLINGS = [
    SamplingParams(temperature=0, top_logprobs=2),
    SamplingParams(seed=1, top_logprobs=2),
    SamplingParams(seed=2, temperature=0.7, top_k=20, top_p=0.9),
    SamplingParams(temperature=0, repetition_penalty=1.5, frequency_penalty=0.5),
    SamplingParams(seed=3, presence_penalty=1, repetition_penalty=1.2, repetition_window=8),
]


def jobs_for(samplings):
    prompts = (array("i", range(10, 20 + 9 * index)) for index in range(len(samplings)))
    fields = {"max_tokens": 30, "num_choices": 2, "stop_token_ids": frozenset([1, 2])}
    return [Job(prompt=prompt, sampling=each, **fields) for prompt, each in zip(prompts, samplings, strict=True)]


@pytest.mark.parametrize(
    "draft_vocab_size", [316, pytest.param(384, marks=pytest.mark.slow)], ids=["narrower", "wider"]
)
def test_the_output_is_the_same_and_the_same_random_bits_make_guesses_right(tmp_path, draft_vocab_size):
    config = tiny_pair(tmp_path, 320, draft_vocab_size)
    plain = EagerWorker(replace(config, draft_model=None, speculates=False))
    drafting = EagerWorker(config)
    for job in jobs_for([*SAMPLINGS, SamplingParams(seed=4, dry=Dry(1))]):
        assert drafting.generate([job]) == plain.generate([job])
        # By chance alone, one sampled guess in a hundred would be right.
        assert drafting.counts["draft_model_accepted_tokens"] > 0.2 * drafting.counts["drafted_tokens"], job.sampling

    # The last ids are beyond the narrower vocabulary.
    padding = Job(prompt=array("i", [319] * 20), max_tokens=20, sampling=SamplingParams(logit_bias={318: 5}))
    jobs = [padding, *(replace(job, max_tokens=50, stop_token_ids=frozenset()) for job in jobs_for(SAMPLINGS[:4]))]
    cramped = overlapped(EagerWorker(replace(config, cache=CacheConfig(device_bytes=14 * 2 * 4096))))
    assert cramped.generate(jobs) == plain.generate(jobs)
    assert cramped.counts["preemptions"]
    assert cramped.counts["draft_model_accepted_tokens"]


@pytest.mark.slow
def test_it_drafts_within_a_grammar(tiny_folder):
    config = worker_config(Settings(model=str(tiny_folder), draft_model=str(tiny_folder), device="cpu", threads=1))
    config = replace(config, cache=CacheConfig(device_bytes=1 << 20))
    fields = {"grammar": 'start: ("cat " | "dog " | /[0-9]+,/)+', "stop_token_ids": frozenset([2]), "min_tokens": 20}
    jobs = [replace(job, **fields) for job in jobs_for(SAMPLINGS)]
    drafting = overlapped(EagerWorker(config))
    assert drafting.generate(jobs) == EagerWorker(replace(config, draft_model=None, speculates=False)).generate(jobs)
    assert drafting.counts["draft_model_accepted_tokens"] > 50


@pytest.mark.slow
def test_plain_torch_drafts_too(tmp_path):
    config = replace(tiny_pair(tmp_path, 320, 320), plain_torch=True)
    jobs = jobs_for([replace(each, top_logprobs=None) for each in SAMPLINGS])
    drafting = EagerWorker(config)
    assert drafting.generate(jobs) == EagerWorker(replace(config, draft_model=None)).generate(jobs)
    assert drafting.counts["draft_model_accepted_tokens"] > 0.95 * drafting.counts["draft_model_drafted_tokens"] > 0


def test_memory_counts_both_models(tmp_path, monkeypatch):
    config = tiny_pair(tmp_path, 320, 320)
    ready = EagerWorker(config).ready
    assert ready.capacity_tokens["device"] * 2 * ready.bytes_per_token == config.cache.device_bytes
    alone = loading.require_room_for_weights(loading.place_models(replace(config, draft_model=None)))
    monkeypatch.setattr(host, "free_memory", lambda: alone)
    with pytest.raises(LoadError, match="the model's and the draft model's weights"):
        loading.load(config, print)


def test_a_draft_into_a_branch_that_would_be_refused_fails_nothing(smol_folder):
    checkpoint = Checkpoint(smol_folder)
    matcher = GrammarCompiler(checkpoint, 49_152).compile(f'start: "a" | "b" "{"x" * 5000}"', {2})
    a, b, x = (run.token_ids for run in Tokenizer(checkpoint).encode_runs([(text, True) for text in "abx"]))
    assert np.unpackbits(matcher.mask_after(b, ends_in_draft=True), bitorder="little").nonzero()[0] == x
    matcher.mask_after(a)
    assert not matcher.failure
    matcher.mask_after(b)
    assert "dictates more than" in str(matcher.failure)
