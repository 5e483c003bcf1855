"""In 16 bits, the worker must be as close to float32 as `transformers` is.

On a GPU that is bfloat16, with Qwen3-0.6B's heads and up to 32,768 tokens. The interpreter has only float16.
"""

import random
from array import array
from collections import defaultdict
from dataclasses import replace
from queue import SimpleQueue

import pytest
import torch
import transformers

from preheat.engine import loading
from preheat.engine.messages import Admitted, CacheConfig, Job, Submit, Token, WorkerConfig
from preheat_model.backends.cuda.backend import CudaBackend
from preheat_model.backends.cuda.prefill import DenseAttention
from preheat_model.backends.reference import TorchBackend
from preheat_model.batch import PAGE_SIZE, Chunk, pages_for
from preheat_model.checkpoint import Checkpoint
from preheat_model.families.registry import read_spec
from preheat_model.sampling.cuda import CudaSampler
from preheat_model.sampling.params import SamplingParams
from tests.support.checkpoints import all_logits, load_decoder, random_model, run
from tests.support.simulation import eager_drafter
from tests.support.steps import random_sequences, run_interleaved
from tests.support.worker import run_until_idle

pytestmark = pytest.mark.slow

IS_REAL = torch.cuda.is_available()
DTYPE, CONTEXT = (torch.bfloat16, 32_768) if IS_REAL else (torch.float16, 256)
WIDE = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16, "num_key_value_heads": 8}
LEEWAY = 1.25  # both errors are random


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    sizes = WIDE | {"head_dim": 128, "num_hidden_layers": 4} if IS_REAL else {"head_dim": 32}
    model = random_model("qwen3", max_position_embeddings=CONTEXT, spread=0.03 if IS_REAL else 0.15, **sizes)
    model.save_pretrained(path := tmp_path_factory.mktemp("model"))
    return path


@pytest.fixture(scope="module")
def yardsticks(folder, device):
    """Every position's logits: from the plain back end in float32, and from `transformers` in 16 bits."""
    sizes = {"num_pages": pages_for(CONTEXT), "max_context": CONTEXT}
    exact = load_decoder(folder, lambda config: TorchBackend(config, device, torch.float32), **sizes)
    peer = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=DTYPE).to(device)

    @torch.inference_mode()
    def logits_of(sequences):
        theirs = [peer(ids[None].to(device)).logits[0].float().cpu() for ids in sequences]
        return torch.cat([all_logits(exact, ids, step=256) for ids in sequences]), torch.cat(theirs)

    return logits_of


def assert_as_close(ours, exact, theirs):
    assert (ours - exact).norm() <= LEEWAY * (theirs - exact).norm()


def on_cuda(folder, device):
    sizes = {"num_pages": max(160, pages_for(CONTEXT)), "max_context": CONTEXT}
    return load_decoder(folder, lambda config: CudaBackend(config, device, DTYPE), **sizes)


def test_ragged_batches_and_partial_pages(folder, device, yardsticks):
    decoder, sequences = on_cuda(folder, device), random_sequences([700, 333, 41, 90] if IS_REAL else [30, 19])
    decoder.warm_up()
    assert_as_close(run_interleaved(decoder, sequences, 0, (1, 1, 3, 14, 60)), *yardsticks(sequences))


@pytest.mark.parametrize("through_cudnn", [False, True])
def test_a_whole_context(folder, device, yardsticks, through_cudnn):
    decoder, (token_ids,), block = on_cuda(folder, device), random_sequences([CONTEXT]), DenseAttention.squares[-1]
    if through_cudnn:
        (dense,) = decoder.backend._dense
        dense.measure(decoder.backend._paged[0], decoder.backend.pool.tensors[0], CONTEXT)
        dense._paged_seconds_per_score = 1  # so that it wins on any GPU
    decoder.backend.pool.tensors[0].fill_(float("nan"))
    pages, stops = random.Random(0).sample(range(CONTEXT // 16), CONTEXT // 16), [1, 1.3, 2.25, 3.1, 3.9]
    stops = [*(int(stop * block) for stop in stops), CONTEXT - 1, CONTEXT]
    chunks = [Chunk(start, stop, pages, min(stop - start, 40)) for start, stop in zip([0, *stops], stops, strict=False)]
    found, num_runs = [], 0
    for chunk in chunks:
        found.append(run(decoder, (token_ids, chunk)))
        num_runs += len(decoder.backend._runs[0])
    assert num_runs >= 5 if through_cudnn else not num_runs
    rows = [position for chunk in chunks for position in range(chunk.stop - chunk.num_logits, chunk.stop)]
    assert_as_close(torch.cat(found), *(logits[rows] for logits in yardsticks([token_ids])))


def test_shared_prefixes_drafts_and_preemption_in_the_worker(folder, device, yardsticks, monkeypatch):
    prefix, num_streams, max_tokens = (2000, 40, 60) if IS_REAL else (140, 4, 8)
    checkpoint = Checkpoint(folder)
    model = read_spec(checkpoint.read_json("config.json"))
    num_pages = prefix // PAGE_SIZE + num_streams * 2  # too few for all to finish
    cache = CacheConfig(device_bytes=num_pages * PAGE_SIZE * model.kv_bytes_per_token(2), ram_bytes=1 << 26)
    if not IS_REAL:
        monkeypatch.setattr(loading, "choose_backend", lambda *_, **__: CudaBackend(model, device, DTYPE))
        monkeypatch.setattr(loading.self_check, "record_of_pass", lambda *_: folder)  # the check has tests of its own
        cache = replace(cache, device_bytes=cache.device_bytes - PAGE_SIZE * model.kv_bytes_per_token(2))
    monkeypatch.setattr(loading, "Drafter", eager_drafter)
    inbox = SimpleQueue()
    config = WorkerConfig(checkpoint=checkpoint, model=model, max_context=CONTEXT, cache=cache)
    runner, scheduler, _ = loading.load(config, inbox.put)
    if not IS_REAL:  # off a GPU, the start records no graphs for the sampler
        CudaSampler.record(runner.sampler, [SamplingParams()])

    stem = random_sequences([prefix])[0].tolist()
    prompts = [array("i", [*stem, index]) for index in range(num_streams)]
    for index, prompt in enumerate(prompts):
        inbox.put(Submit({index: Job(prompt=prompt, max_tokens=max_tokens, sampling=SamplingParams(top_logprobs=20))}))
    reports = run_until_idle(runner, scheduler, inbox)
    scheduler.cache.close(5)

    events, outputs = [event for report in reports for event in report.events], defaultdict(list)
    assert sorted(event.reuse.cached_tokens for event in events if isinstance(event, Admitted))[1] == prefix
    assert all(sum(report.counts[name] for report in reports) for name in ("preemptions", "drafted_tokens"))
    for event in events:
        if isinstance(event, Token):
            outputs[event.job_id].append(event)
    for index, tokens in outputs.items():
        rivals, found = (
            torch.tensor([[each[part] for each in token.logprobs.top] for token in tokens]) for part in (0, 1)
        )
        whole = torch.tensor([*prompts[index], *(token.token_id for token in tokens[:-1])])
        assert_as_close(found, *(each[prefix:].log_softmax(1).gather(1, rivals) for each in yardsticks([whole])))
