"""`--quantize int4`, beside the quantizers of llama.cpp's `gguf` package."""

import hashlib

import gguf
import pytest
import torch

from preheat_model.checkpoint import Checkpoint
from preheat_model.decoder import Decoder
from preheat_model.families.registry import read_spec
from preheat_model.quantized import parts_of
from preheat_model.weights import int4
from preheat_model.weights.base import Role
from preheat_model.weights.int4 import Int4Weights
from preheat_model.weights.rounding import Scheme, find_grid, round_to_grid
from preheat_model.weights.shapes import matrix_shapes
from preheat_model.weights.stored import StoredWeights
from tests.support.checkpoints import all_logits, random_model
from tests.support.families import FAMILIES, save_family
from tests.support.steps import reference

SCHEMES = [(4, 512), (5, 512), (6, 512), (5, 96), (6, 88)]


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("int4")
    sizes = {"hidden_size": 256, "moe_intermediate_size": 96, "num_experts": 4, "num_experts_per_tok": 4}
    random_model("qwen3_moe", spread=0.03, mlp_only_layers=[0], **sizes).bfloat16().save_pretrained(folder)
    return folder


def opened(folder, num_threads=1):
    checkpoint = Checkpoint(folder)
    spec = read_spec(checkpoint.read_json("config.json"))
    stored = StoredWeights(checkpoint, spec)
    return spec, stored, Int4Weights(stored, spec, torch.device("cpu"), num_threads)


def rounded(weight, bits):
    scheme = Scheme.of(bits, weight.shape[1])
    return round_to_grid(weight, scheme, find_grid(weight, scheme, torch.ones(weight.shape[1])))


def bell_shaped(outputs, inputs):
    """Sums of whole numbers, which are the same on every machine."""
    return torch.randint(-99, 100, (4, outputs, inputs), generator=torch.Generator().manual_seed(0)).sum(0) / 8192


@pytest.mark.parametrize(("bits", "inputs", "theirs"), [(4, 512, "Q4_1"), (5, 512, "Q5_1"), (5, 96, "Q5_0")])
def test_it_loses_less_than_llama_cpps_plain_rounding(bits, inputs, theirs):
    weight = bell_shaped(64, inputs)
    kind = gguf.GGMLQuantizationType[theirs]
    plain = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind))
    assert (rounded(weight, bits).expand() - weight).square().sum() < 0.95 * (plain - weight).square().sum()


@pytest.mark.parametrize(
    ("bits", "inputs", "theirs"), [(4, 256, "Q4_K"), (5, 256, "Q5_K"), (6, 256, "Q6_K"), (5, 32, "Q5_0")]
)
def test_sizes_are_those_of_gguf(bits, inputs, theirs):
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[theirs]]
    assert Scheme.of(bits, inputs).bits_per_weight == 8 * size / weights


def test_the_bits_are_those_that_stored_kv_was_made_with():
    expanded = [rounded(bell_shaped(8, inputs), bits).expand().numpy().tobytes() for bits, inputs in SCHEMES]
    assert (int4._VERSION, hashlib.sha256(b"".join(expanded)).hexdigest()[:16]) == (2, "e549885540497d07")


@pytest.mark.parametrize(("bits", "inputs"), SCHEMES)
def test_odd_rows_survive_and_a_flaw_spoils_only_its_own(bits, inputs):
    weight = bell_shaped(8, inputs)
    weight[0] = 0
    weight[1] = 0.5
    weight[2] = -0.5
    weight[3] *= 1000
    weight[4] = weight[4].abs() + 1
    weight[6, 5] = float("nan")
    weight[7, 5] = float("inf")
    result = rounded(weight, bits)
    assert result.codes.max() < 2**bits
    errors = (result.expand() - weight).abs().amax(1)
    assert (errors[:6] <= weight[:6].abs().amax(1) * 2 / 2**bits).all()
    assert not errors[6:].isfinite().any()


def test_a_model_stays_close_and_its_router_exact(folder):
    spec, stored, weights = opened(folder)
    token_ids = torch.arange(40)
    logits = []
    for source in (stored, weights):
        decoder = Decoder(spec, source, reference(spec))
        decoder.backend.allocate(4, 64)
        logits.append(all_logits(decoder, token_ids))
    assert 0.01 < (logits[1] - logits[0]).std() / logits[0].std() < 0.2
    assert torch.equal(weights.read_matrix(Role("router", 1), 4, 256), stored.read(Role("router", 1), 4, 256))
    assert weights.digest() != stored.digest()


def test_a_second_start_does_not_search_and_damage_changes_nothing(folder, cache_folder, monkeypatch):
    def read(num_threads):
        return opened(folder, num_threads)[2].read_matrix(Role("qkv", 0), 512, 256)

    first = read(1)
    assert [part.coding.bits for part in parts_of(first)] == [4, 5]
    monkeypatch.setattr(int4, "_WEIGHTS_PER_CPU_JOB", 10_000)
    cut, changed = cache_folder.glob("preheat/int4/*/*")
    cut.write_bytes(cut.read_bytes()[:2])
    changed.write_bytes(changed.read_bytes()[:-9] + bytes(9))
    assert torch.equal(read(3).expand(), first.expand())
    monkeypatch.setattr(int4, "find_grid", None)
    assert torch.equal(read(2).expand(), first.expand())


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in FAMILIES if name.startswith(("gemma4", "gpt", "glimmer"))])
def test_unusual_families_load_and_their_matrices_are_all_counted(tmp_path, monkeypatch, name):
    save_family(name, tmp_path)
    spec, _, weights = opened(tmp_path)
    sizes = []
    backend = reference(spec)
    monkeypatch.setattr(backend, "load_matrix", lambda weight, *_, **__: sizes.append(weight.shape.numel()))
    Decoder(spec, weights, backend)
    assert sum(sizes) == sum(shape.outputs * shape.inputs * shape.copies for shape in matrix_shapes(spec))
