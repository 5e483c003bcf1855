"""KV as int8, in plain torch and on the CPU."""

import random
from functools import partial

import pytest
import torch
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from preheat_model.backends import kv_int8
from preheat_model.backends.choose import choose_backend
from preheat_model.backends.mover import KvMover
from preheat_model.batch import PAGE_SIZE, Chunk
from tests.support.checkpoints import all_logits, load_decoder, random_model, run
from tests.support.families import FAMILIES, save_family
from tests.support.steps import random_sequences, reference, run_interleaved

SEQUENCES = random_sequences([300, 140])
TOKEN_IDS = SEQUENCES[0]
# Between them they have windows, sinks, shared KV, two shapes of page, and heads that are no power of two.
VARIED = ("mistral", "gemma4 e", "gpt_oss")
ON_EITHER_BACK_END = pytest.mark.parametrize("plain_torch", [False, True], ids=["cpu", "torch"])


def load(folder, **options):
    return load_decoder(folder, partial(choose_backend, device_name="cpu", quantize_kv="int8", **options))


def typical_error(logits, expected):
    """The median passes over rows in which rounding tipped a router's choice."""
    return (logits - expected).norm(dim=1).median()


def rounded(heads, transform):
    spread = heads @ transform
    scales = spread.abs().amax(-1, keepdim=True) / 127
    return (spread / scales).round() * scales @ transform.T


@ON_EITHER_BACK_END
@torch.no_grad()
def test_it_is_transformers_with_rounded_keys_and_values(tmp_path, monkeypatch, plain_torch):
    model = random_model("qwen2", hidden_size=256, num_hidden_layers=1, spread=0.08)
    model.save_pretrained(tmp_path)
    exact = model(TOKEN_IDS[None]).logits[0]
    transform = torch.ones(1, 1)
    for _ in range(6):
        transform = torch.kron(torch.tensor([[1, 1], [1, -1]]) / 2**0.5, transform)

    def attend(module, queries, keys, values, *arguments, **options):
        keys = rounded(keys, transform)
        return sdpa_attention_forward(module, queries, keys, rounded(values, transform), *arguments, **options)

    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", attend)
    expected = model(TOKEN_IDS[None]).logits[0]
    found = all_logits(load(tmp_path, plain_torch=plain_torch), TOKEN_IDS)
    assert typical_error(found, expected) < 0.05 * typical_error(exact, expected)


def test_an_outlier_channel_costs_the_others_less_than_in_groups_of_32():
    torch.manual_seed(0)
    heads = torch.randn(2, 1, PAGE_SIZE, 128)
    heads[..., 60] += 200
    pages = torch.zeros(2, 1, 1, PAGE_SIZE, 132, dtype=torch.int8)
    kv_int8.store(pages, torch.arange(PAGE_SIZE), heads)
    restored = kv_int8.hadamard(kv_int8.expand(pages, torch.float32))[:, :, 0]
    in_groups = rounded(heads.view(-1, 32), torch.eye(32)).view_as(heads)
    assert (restored - heads).norm() < 0.3 * (in_groups - heads).norm()


@pytest.mark.parametrize(
    "family", [name if name in VARIED else pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES]
)
def test_a_family_stays_close_and_has_the_same_bits_in_any_batch(tmp_path, family):
    save_family(family, tmp_path)
    alone = load(tmp_path, threads=1)
    expected = torch.cat([all_logits(alone, ids, step=1) for ids in SEQUENCES])
    exact = all_logits(load_decoder(tmp_path, reference), TOKEN_IDS)
    plain = run_interleaved(load(tmp_path, plain_torch=True, threads=1), [TOKEN_IDS], 0, (1, 60))
    assert typical_error(plain, exact) < 0.05 * exact.norm(dim=1).median()
    assert typical_error(expected[:300], plain) < 0.5 * typical_error(plain, exact)

    decoder = load(tmp_path, threads=2)
    assert torch.equal(run_interleaved(decoder, SEQUENCES, 0), expected)
    assert torch.equal(run(decoder, (TOKEN_IDS, Chunk(0, 300, range(19), 64))), expected[236:300])
    chunks = []  # These streams share a prefix, and each goes on in a copy of a page that partly matches.
    for own_page, position in enumerate(random.Random(0).sample(range(120, 300), 9), 100):
        index = position // PAGE_SIZE
        decoder.backend.pool.copy_pages([(index, own_page)])
        chunks.append(Chunk(position, position + 1, [*range(index), own_page]))
    logits = run(decoder, *((TOKEN_IDS, chunk) for chunk in chunks))
    assert torch.equal(logits, expected[[chunk.start for chunk in chunks]])


@ON_EITHER_BACK_END
def test_a_partial_page_leaves_with_nothing_of_later_tokens_and_comes_back(tmp_path, plain_torch):
    save_family("gemma4", tmp_path)
    decoder = load(tmp_path, plain_torch=plain_torch, threads=1)
    mover = KvMover(decoder.backend.pool)
    assert mover.page_bytes == sum(tensor[:, :, :, 0].nbytes for tensor in decoder.backend.pool.tensors)
    before, after = mover.host_buffers(2)
    all_logits(decoder, TOKEN_IDS[:5])
    mover.read_page(0, PAGE_SIZE, before)
    rest = (TOKEN_IDS, Chunk(5, 16, [0], 11))
    expected = run(decoder, rest)
    mover.read_page(0, 5, after)
    assert (before == after).all()
    mover.write_pages([9], [after])
    assert torch.equal(run(decoder, (TOKEN_IDS, Chunk(5, 16, [9], 11))), expected)


@ON_EITHER_BACK_END
@pytest.mark.parametrize("weight", [0, float("inf"), float("nan")])
def test_a_head_of_zeros_is_fine_and_one_that_is_not_finite_spoils_the_logits(tmp_path, plain_torch, weight):
    model = random_model("qwen2", num_hidden_layers=1, hidden_size=192)
    keys = model.model.layers[0].self_attn.k_proj
    keys.weight.data.zero_()
    keys.bias.data.zero_()[0] = weight
    model.save_pretrained(tmp_path)
    logits = all_logits(load(tmp_path, plain_torch=plain_torch, threads=1), TOKEN_IDS[:3])
    assert logits.isfinite().all() if weight == 0 else logits.isnan().all()
