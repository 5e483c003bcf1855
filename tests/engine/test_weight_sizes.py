"""The bytes and names of weights in each format, as memory fitting, the banner and `preheat check` use them."""

import json

import pytest

from preheat.engine import loading
from preheat.engine.messages import WorkerConfig
from preheat_model import host
from preheat_model.check.weight_bytes import bytes_held, bytes_read_per_token
from preheat_model.checkpoint import Checkpoint
from preheat_model.decoder import Decoder
from preheat_model.errors import LoadError
from preheat_model.families.registry import read_spec
from preheat_model.weights.int4 import mean_bits
from tests.support.checkpoints import TINY


def placed(folder, raw, **settings):
    (folder / "config.json").write_text(json.dumps(raw))
    config = WorkerConfig(checkpoint=Checkpoint(folder), model=read_spec(raw), max_context=64, device="cpu", **settings)
    return loading.place_models(config)


def test_before_a_download_the_config_gives_the_size_and_the_advice(test_data, tmp_path, monkeypatch):
    def room_for(name, gigabytes):
        monkeypatch.setattr(host, "free_memory", lambda: gigabytes * 10**9)
        raw = json.loads((test_data / "configs" / f"{name}.json").read_text())
        return loading.require_room_for_weights(placed(tmp_path, raw))

    assert 10e9 < room_for("gpt-oss-20b", 16) < 13.8e9  # The published files have 13.8 GB.
    with pytest.raises(LoadError, match=r"needed, .* free\. With --quantize int4, they need 1[67]\.\d GiB\.$"):
        room_for("Qwen3-30B-A3B-FP8", 24)
    with pytest.raises(LoadError, match=r"free\.$"):
        room_for("gpt-oss-120b", 24)


@pytest.mark.parametrize(("quantize", "name"), [(None, None), ("int8", "int8"), ("int4", "int4")])
def test_the_estimate_is_what_the_back_end_then_holds(tmp_path, monkeypatch, quantize, name):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    sizes = {"hidden_size": 768, "moe_intermediate_size": 512, "num_experts": 4, "num_experts_per_tok": 1}
    raw = TINY | sizes | {"model_type": "qwen3_moe", "num_hidden_layers": 1}
    (model,) = placed(tmp_path, raw, quantize=quantize, random_weights=True, threads=1)
    spec = model.config.model
    decoder = Decoder(spec, loading.weights_for(*model), model.backend)
    assert model.footprint(quantize) == (pytest.approx(bytes_held(decoder), rel=0.08), name)
    # This share is rough, since with int4 the experts have fewer bits than the rest.
    share = spec.active_parameters / spec.num_parameters
    assert bytes_read_per_token(decoder) == pytest.approx(share * bytes_held(decoder), rel=0.15)


def test_int4_is_no_larger_than_llama_cpps_q4_k_m():
    """That of SmolLM2-1.7B has 1,053,827,072 bytes of tensors."""
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 24, "num_attention_heads": 32}
    sizes |= {"num_key_value_heads": 32}
    spec = read_spec(TINY | sizes | {"model_type": "llama", "vocab_size": 49_152, "tie_word_embeddings": True})
    assert 0.98 < mean_bits(spec) * spec.num_parameters / 8 / 1_053_827_072 <= 1
