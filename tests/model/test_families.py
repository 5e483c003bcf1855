"""Each family against transformers, and the CPU back end's promise of the same bits for each."""

import copy
import json
import random
from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from preheat.startup.assembly import worker_config
from preheat.startup.settings import Settings
from preheat_model.backends.cpu.backend import CpuBackend
from preheat_model.backends.mover import KvMover
from preheat_model.batch import PAGE_SIZE, Chunk
from preheat_model.checkpoint import Checkpoint
from preheat_model.decoder import Decoder
from preheat_model.errors import LoadError
from preheat_model.families.registry import read_spec
from preheat_model.fingerprint import fingerprint
from preheat_model.hub import HubRepository
from preheat_model.weights.stored import StoredWeights
from tests.support.checkpoints import all_logits, load_decoder, mean_kl, randomize, run
from tests.support.families import FAMILIES, save_family
from tests.support.steps import random_sequences, reference, run_interleaved

(TOKEN_IDS,) = random_sequences([400])


@pytest.fixture(scope="module", params=FAMILIES)
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("family")
    with torch.no_grad():
        return folder, save_family(request.param, folder)(input_ids=TOKEN_IDS[None]).logits[0]


def test_plain_torch_agrees_with_transformers(saved):
    folder, expected = saved
    torch.testing.assert_close(all_logits(load_decoder(folder, reference), TOKEN_IDS), expected, atol=3e-4, rtol=0)


def test_the_cpu_kernels_agree_with_transformers(saved):
    folder, expected = saved
    decoder = load_decoder(folder, partial(CpuBackend, num_threads=2))
    logits = all_logits(decoder, TOKEN_IDS)
    is_close = (logits - expected).abs().amax(1) < 0.03 * expected.std()
    # Float16 KV may tip a router's close choice, which changes that token's row.
    assert (~is_close).sum() <= (3 if decoder.spec.has_experts else 0)
    assert mean_kl(expected[is_close], logits[is_close]) <= 1e-5


@pytest.mark.parametrize("quantization", ["none", "int8"])
def test_the_cpu_gives_the_same_bits_in_any_batch(saved, quantization):
    folder, _ = saved
    sequences = random_sequences([400, 140])
    alone = load_decoder(folder, partial(CpuBackend, num_threads=1, quantization=quantization))
    expected = torch.cat([all_logits(alone, ids, step=1) for ids in sequences])
    plain = all_logits(load_decoder(folder, partial(reference, quantization=quantization)), sequences[0])
    assert (expected[:400] - plain).abs().amax(1).quantile(0.95) < 0.03 * plain.std()
    decoder = load_decoder(folder, partial(CpuBackend, num_threads=3, quantization=quantization))
    assert torch.equal(run_interleaved(decoder, sequences, 0), expected)
    assert torch.equal(run(decoder, (sequences[0], Chunk(0, 400, range(25), 64))), expected[336:400])

    # Streams that hold the same pages, and whose windows end in different blocks of them.
    rng, pool = random.Random(0), decoder.backend.pool
    for _ in range(5):
        chunks = []
        for own_page, position in enumerate(rng.sample(range(120, 400), 9), 100):
            index = position // PAGE_SIZE
            pool.copy_pages([(index, own_page)])
            chunks.append(Chunk(position, position + 1, [*range(index), own_page]))
        logits = run(decoder, *((sequences[0], chunk) for chunk in chunks))
        assert torch.equal(logits, expected[[chunk.start for chunk in chunks]])


def test_pages_of_two_shapes_come_back_from_main_memory(tmp_path):
    save_family("gemma4", tmp_path)
    decoder = load_decoder(tmp_path, partial(CpuBackend, num_threads=1))
    expected = all_logits(decoder, TOKEN_IDS[:32])
    mover = KvMover(decoder.backend.pool)
    whole, partial_page = mover.host_buffers(2)
    mover.read_page(0, PAGE_SIZE, whole)
    mover.read_page(1, 5, partial_page)
    assert 0.25 < (partial_page != 0).mean() / (whole != 0).mean() < 0.37
    mover.write_pages([7, 9], [whole, partial_page])
    assert torch.equal(run(decoder, (TOKEN_IDS, Chunk(21, 32, [7, 9], 11))), expected[21:])


@torch.no_grad()
def test_long_rope_takes_its_short_table_for_a_short_context(tmp_path):
    model = save_family("phi4 mini", tmp_path)
    checkpoint = Checkpoint(tmp_path)
    short, long = (read_spec(checkpoint.read_json("config.json"), served_context=each) for each in (128, 129))
    assert fingerprint(short) != fingerprint(long)
    decoder = Decoder(short, StoredWeights(checkpoint, short), reference(short))
    decoder.backend.allocate(8, 128)
    expected = model(TOKEN_IDS[None, :128]).logits[0]
    torch.testing.assert_close(all_logits(decoder, TOKEN_IDS[:128]), expected, atol=3e-4, rtol=0)


def edit_weights(folder, edit):
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def test_a_key_past_float16_is_no_silent_error(tmp_path):
    """One element of one key overflows, which could pass for a score of minus infinity."""
    save_family("smollm3", tmp_path)
    edit_weights(tmp_path, lambda tensors: tensors["model.layers.1.self_attn.k_proj.weight"][0].mul_(1e7))
    decoder = load_decoder(tmp_path, partial(CpuBackend, num_threads=1))
    all_logits(decoder, TOKEN_IDS[:16])
    assert not decoder.backend.pool.tensors[0].isinf().any()
    assert all_logits(decoder, TOKEN_IDS[:16]).isnan().all()


def test_a_tensor_that_nothing_reads_is_refused(tmp_path):
    save_family("mistral", tmp_path)
    edit_weights(tmp_path, lambda tensors: tensors.update({"model.layers.1.self_attn.o_proj.bias": torch.ones(72)}))
    with pytest.raises(LoadError, match=r"layers\.1\.self_attn\.o_proj\.bias"):
        load_decoder(tmp_path, reference)


BILLIONS = {
    "Devstral-Small-2-24B": 23.6,
    "Gemma-4-31B-IT-NVFP4": 30.8,
    "Qwen3-30B-A3B-FP8": 30.5,
    "Qwen3-Coder-480B-A35B-Instruct": 480.2,
    "gemma-3-27b": 27.0,
    "gemma-4-26B-A4B": 25.2,
    "gpt-oss-120b": 116.8,
    "gpt-oss-20b": 20.9,
    "granite-3.3-8b-instruct": 8.2,
}


def real_config(test_data, name):
    return json.loads((test_data / "configs" / f"{name}.json").read_text()) | {"quantization_config": None}


@pytest.mark.parametrize("name", BILLIONS)
def test_real_configs_have_their_published_sizes(test_data, name):
    raw = real_config(test_data, name)
    spec = read_spec(raw)
    assert CpuBackend.obstacle(spec) is None
    assert spec.num_parameters / 1e9 == pytest.approx(BILLIONS[name], rel=0.005)


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("Qwen3.5-27B", {}, "architecture Qwen3_5ForConditionalGeneration is not supported"),
        ("gpt-oss-20b", {"layer_types": ["chunked_attention"] * 24}, "type of layer 0"),
        ("gpt-oss-20b", {"num_experts_per_tok": 33}, "33 of 32"),
        ("gpt-oss-20b", {"num_hidden_layers": "many"}, "wrong kind"),
        ("Qwen3-30B-A3B-FP8", {"shared_expert_intermediate_size": 64}, "shared_expert_intermediate_size"),
    ],
)
def test_what_cannot_run_is_refused_from_its_config(test_data, name, changes, reason):
    with pytest.raises(LoadError, match=reason):
        read_spec(real_config(test_data, name) | changes)


def test_a_model_that_will_not_fit_is_refused_before_its_weights_are_fetched(test_data, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(real_config(test_data, "Qwen3-Coder-480B-A35B-Instruct")))
    asked = []
    monkeypatch.setattr(HubRepository, "download", lambda _, with_weights: asked.append(with_weights) or tmp_path)
    with pytest.raises(LoadError, match=r"Too little memory on cpu for the model's weights: 67\d.* GiB needed"):
        worker_config(Settings(model="some/model", device="cpu"))
    assert asked == [False]


@pytest.mark.parametrize("name", BILLIONS)
@torch.no_grad()
def test_real_configs_cut_down_agree_with_transformers(test_data, tmp_path, name):
    """Each keeps its own spelling, defaults, rotations and size of head."""
    raw = real_config(test_data, name)
    del raw["quantization_config"]
    text = raw.get("text_config", raw)
    sizes = {"vocab_size": 203, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 6, "pad_token_id": 0}
    text |= sizes | {"num_attention_heads": 4, "num_key_value_heads": 2}
    smaller = {"num_experts": 9, "num_local_experts": 9, "moe_intermediate_size": 16, "num_global_key_value_heads": 1}
    text |= {field: size for field, size in (smaller | {"sliding_window": 50}).items() if text.get(field)}
    if "layer_types" in text:
        text["layer_types"] = text["layer_types"][:6]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**copy.deepcopy(text))
    model = randomize(transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32), 0.05)
    model.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(raw))
    logits = all_logits(load_decoder(tmp_path, reference), TOKEN_IDS[:128])
    assert mean_kl(model(TOKEN_IDS[None, :128]).logits[0], logits) < 1e-8
