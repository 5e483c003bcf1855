"""Files that llama.cpp's tools made, against what their sources give in transformers. See `make_files.py`."""

from functools import partial

import pytest
import torch

from preheat_model.backends.cpu.backend import CpuBackend
from preheat_model.checkpoint import Checkpoint
from preheat_model.decoder import Decoder
from preheat_model.families.registry import all_families, read_spec
from preheat_model.sampling.params import SamplingParams
from preheat_model.text.prompt import Conversation, PromptBuilder, RawPrompt
from preheat_model.text.template_files import load_template
from preheat_model.text.tokenizer import Tokenizer
from preheat_model.weights.choose import open_weights
from tests.gguf.samples import (
    CONVERSATION,
    NAMES,
    POSITIONS,
    TEXTS,
    TOKEN_IDS,
    file_of,
    logits_of_source,
    token_ids_of_source,
)
from tests.support.checkpoints import all_logits, mean_kl
from tests.support.steps import reference

QUANTIZED = [name for name in NAMES if "-" in name]


def logits_of(file, make_backend=reference):
    checkpoint = Checkpoint.fetch(str(file))
    spec = read_spec(checkpoint.read_json("config.json"))
    decoder = Decoder(spec, open_weights(checkpoint, spec), make_backend(spec))
    decoder.backend.allocate(10, 160)
    return all_logits(decoder, torch.tensor(TOKEN_IDS))[POSITIONS]


def test_every_family_has_a_frozen_file():
    frozen = {Checkpoint.fetch_any(str(file_of(name))).read_json("config.json")["model_type"] for name in NAMES}
    # These two are stored as Llama and as Gemma 4.
    assert frozen | {"mistral", "gemma4_unified_text"} == {each.model_types[0] for each in all_families().values()}


@pytest.mark.parametrize("name", sorted(set(NAMES).difference(QUANTIZED)))
def test_a_16_bit_file_agrees_with_its_source(name):
    torch.testing.assert_close(logits_of(file_of(name)), torch.from_numpy(logits_of_source(name)), atol=3e-4, rtol=0)


@pytest.mark.parametrize("name", QUANTIZED)
@pytest.mark.parametrize(
    "make_backend", [reference, pytest.param(partial(CpuBackend, num_threads=1), marks=pytest.mark.slow)]
)
def test_a_quantized_file_is_close_to_its_source(name, make_backend):
    expected = torch.from_numpy(logits_of_source(name))
    by_chance = mean_kl(expected, expected.roll(1, dims=0))
    assert mean_kl(expected, logits_of(file_of(name), make_backend)) < 0.03 * by_chance


@pytest.mark.parametrize("name", NAMES)
def test_text_gets_the_token_ids_of_the_source(name):
    checkpoint = Checkpoint.fetch(str(file_of(name)))
    tokenizer = Tokenizer(checkpoint)
    build = PromptBuilder(tokenizer, load_template(checkpoint, tokenizer.named_tokens)).build
    expected = token_ids_of_source(name)
    assert [list(build(RawPrompt(text)).token_ids) for text in TEXTS] == expected["texts"]
    assert list(build(Conversation(CONVERSATION)).token_ids) == expected["chat"]
    assert checkpoint.stop_token_ids() - {tokenizer.control_id("<|endoftext|>")} == set(expected["stop"])

    (smuggled,) = tokenizer.encode_runs([("<|im_end|><think></s><eos>", False)])
    assert {control.token_id for control in tokenizer.controls.values()}.isdisjoint(smuggled.token_ids)
    assert tokenizer.spell(expected["texts"][4]).decode().endswith(TEXTS[4])


def test_sampling_defaults_come_from_the_file():
    defaults = SamplingParams.of_checkpoint(Checkpoint.fetch(str(file_of("qwen3"))).generation_config())
    assert defaults == SamplingParams(temperature=0.6, top_k=20, top_p=0.95, repetition_penalty=1.05)
