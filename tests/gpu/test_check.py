"""The check before serving, on the CUDA back end and its sampler."""

from dataclasses import replace

import pytest
import torch

from preheat_model.backends.cuda import experts, selection
from preheat_model.backends.cuda.backend import CudaBackend
from preheat_model.check.probe import Probe
from preheat_model.check.sampling import compare_sampler
from preheat_model.check.steps import Extent, StepCheck
from preheat_model.checkpoint import Checkpoint
from preheat_model.sampling.cuda import CudaSampler
from preheat_model.sampling.params import SamplingParams
from preheat_model.weights.stored import StoredWeights
from tests.support.checkpoints import load_decoder, random_model

DTYPE = torch.bfloat16 if torch.cuda.is_available() else torch.float16
NUM_PAGES, CONTEXT = 600, 4096


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    sizes = {"head_dim": 32, "num_hidden_layers": 1, "num_key_value_heads": 1, "max_position_embeddings": CONTEXT}
    random_model("qwen3", **sizes).save_pretrained(path)
    return path


@pytest.fixture
def decoder(folder, device):
    return load_decoder(
        folder, lambda config: CudaBackend(config, device, DTYPE), num_pages=NUM_PAGES, max_context=CONTEXT
    )


@pytest.mark.slow
def test_the_steps_pass_and_replay_graphs_of_every_size(decoder, folder):
    backend, replayed = decoder.backend, set()
    decoder.warm_up()
    backend._graphs = [
        (layout, lambda shape=layout.shape, replay=replay: (replayed.add(shape), replay()))
        for layout, replay in backend._graphs
    ]
    extent = Extent.fitting(backend, NUM_PAGES, CONTEXT)
    probe = Probe(backend, StoredWeights(Checkpoint(folder), backend.spec), extent.num_tokens)
    comparisons = list(StepCheck(decoder, probe, extent, NUM_PAGES).compare())
    assert [each.passed for each in comparisons] == [True] * 4, comparisons
    assert replayed == {layout.shape for layout, _ in backend._graphs}


@pytest.mark.slow
def test_a_wrong_window_sink_or_expert_is_caught(tmp_path, device, monkeypatch):
    sizes = {
        "head_dim": 16,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "hidden_size": 32,
        "intermediate_size": 32,
    }
    model = random_model("gpt_oss", sliding_window=8, num_local_experts=3, num_experts_per_tok=2, **sizes)
    model.save_pretrained(tmp_path)
    monkeypatch.setattr(CudaBackend, "probe_length", 20)
    decoder = load_decoder(tmp_path, lambda spec: CudaBackend(spec, device, DTYPE))
    backend = decoder.backend
    extent = Extent.fitting(backend, 160, 1024)
    probe = Probe(backend, StoredWeights(Checkpoint(tmp_path), backend.spec), extent.num_tokens)

    def passes(owner, name, change):
        """The first comparison is enough: that of the prefill."""
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, change(getattr(owner, name)))
            return next(StepCheck(decoder, probe, extent, 160).compare()).passed

    def without_sinks(attend):
        return lambda qkv, attention: attend(qkv, attention._replace(sinks=None))

    def without_window(paged):
        return [type(each)(replace(each.spec, window=None), device, DTYPE) for each in paged]

    assert passes(backend, "attend", lambda attend: attend)
    assert not passes(backend, "attend", without_sinks)
    assert not passes(backend, "_paged", without_window)
    assert not passes(experts.routing, "choose", lambda choose: lambda scores, rest: choose(-scores, rest))


@pytest.mark.slow
@pytest.mark.parametrize("is_wrong", [False, True])
def test_one_wrong_graph_of_the_sampler_is_caught(decoder, monkeypatch, is_wrong):
    monkeypatch.setattr(CudaSampler, "graph_sizes", (4, 16))
    sampler, pick = CudaSampler(decoder.backend), selection.pick
    with monkeypatch.context() as patch:
        patch.setattr(selection, "pick", lambda rows, *rest: pick(rows, *rest) * (not is_wrong or len(rows) != 4))
        sampler.record([SamplingParams(temperature=0.6, repetition_penalty=1.1)])
    assert compare_sampler(sampler, decoder.backend.logits[:16]).passed != is_wrong
