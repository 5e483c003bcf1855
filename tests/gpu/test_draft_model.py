"""A draft model on the CUDA back end, whose passes follow one another with no wait for the host."""

from array import array
from dataclasses import replace

import pytest
import torch

from preheat.engine import loading
from preheat.engine.messages import CacheConfig, Job
from preheat_model.backends.cuda.backend import CudaBackend
from preheat_model.sampling.cuda import CudaSampler
from preheat_model.sampling.params import SamplingParams
from tests.support.drafting import EagerWorker, tiny_pair

IS_REAL = torch.cuda.is_available()
pytestmark = pytest.mark.slow
SAMPLINGS = [
    SamplingParams(temperature=0, top_logprobs=5),
    SamplingParams(seed=1, top_logprobs=5),
    SamplingParams(temperature=0, repetition_penalty=1.3, top_logprobs=5),
]


def test_guesses_are_right_and_the_output_agrees(tmp_path, device, monkeypatch):
    config = replace(tiny_pair(tmp_path, 320, 316, head_dim=32, num_hidden_layers=1), device=device.type)
    config = replace(config, cache=CacheConfig(device_bytes=1 << 20, ram_bytes=0))
    max_tokens = 60
    if not IS_REAL:
        max_tokens = 7
        monkeypatch.setattr(CudaBackend, "graph_sizes", (1, 4))
        monkeypatch.setattr(loading, "choose_backend", lambda spec, *_, **__: CudaBackend(spec, device, torch.float32))
        monkeypatch.setattr(loading.self_check, "record_of_pass", lambda *_: tmp_path)  # the check has its own tests
    worker = EagerWorker(config)
    if not IS_REAL:  # off a GPU, the start records no graphs for the sampler
        CudaSampler.record(worker.runner.sampler, SAMPLINGS[:2])

    draft_runner = worker.scheduler.draft_model._runner
    guess = draft_runner.guess
    inputs = []

    def guess_without_waiting(chunks, token_ids, draws):
        inputs.extend(token_ids)
        if IS_REAL:
            torch.cuda.set_sync_debug_mode("error")
        try:
            return guess(chunks, token_ids, draws)
        finally:
            if IS_REAL:
                torch.cuda.set_sync_debug_mode("default")

    draft_runner.guess = guess_without_waiting
    prompts = [array("i", [*range(10, 17), index]) for index in range(len(SAMPLINGS))]
    jobs = [Job(prompt=each, max_tokens=max_tokens, sampling=how) for each, how in zip(prompts, SAMPLINGS, strict=True)]
    outputs = worker.generate(jobs)
    assert min(inputs) < 0  # Some passes read their token from the device.
    assert worker.counts["draft_model_accepted_tokens"] > 0.6 * worker.counts["draft_model_drafted_tokens"]

    # On a GPU, rounding depends on the batch. So each token is compared with its logprob in a scored prompt.
    for index, job in enumerate(jobs):
        tokens = outputs[index, 0]
        whole = job.prompt + array("i", [token.token_id for token in tokens])
        scores = worker.score(whole)[-max_tokens:]
        found, expected = (
            torch.tensor([each.drawn for each in part]) for part in ([t.logprobs for t in tokens], scores)
        )
        torch.testing.assert_close(found, expected, atol=0.15 if IS_REAL else 1e-3, rtol=0)
