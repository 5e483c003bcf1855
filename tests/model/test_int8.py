"""int8 weights against transformers. test_backends.py holds the other back ends to the plain torch one."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from torch.nn import functional

from preheat_model.backends.choose import choose_backend
from preheat_model.batch import Chunk
from tests.support.checkpoints import TINY, all_logits, load_decoder, mean_kl, random_model, run


def int8_backend(**options):
    return lambda config: choose_backend(config, "cpu", threads=2, quantize="int8", **options)


@torch.no_grad()
def test_plain_torch_equals_transformers_with_rounded_weights(tmp_path):
    model = random_model("qwen2")
    model.save_pretrained(tmp_path)
    for parameter in model.parameters():
        if parameter.dim() == 2:
            for groups in parameter.split(64, dim=1):
                scales = (groups.abs().amax(1, keepdim=True) / 127).bfloat16().float()
                groups.copy_((groups / scales).round() * scales)
    token_ids = torch.arange(TINY["vocab_size"])
    logits = all_logits(load_decoder(tmp_path, int8_backend(plain_torch=True)), token_ids)
    torch.testing.assert_close(logits, model(token_ids[None]).logits[0], atol=2e-4, rtol=0)


@pytest.mark.slow
@torch.inference_mode()  # as in the worker
def test_real_weights_on_real_text(smol_folder):
    text = Path(json.__file__).read_text()
    token_ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(smol_folder)(text[:4000]).input_ids[:600])
    model = transformers.AutoModelForCausalLM.from_pretrained(smol_folder, dtype=torch.float32)
    expected, decoder = model(token_ids[None]).logits[0], load_decoder(smol_folder, int8_backend())
    logits = all_logits(decoder, token_ids)
    assert mean_kl(expected, logits) < 3e-3
    wanted, actual = (functional.cross_entropy(rows[:-1], token_ids[1:]).exp().item() for rows in (expected, logits))
    assert actual == pytest.approx(wanted, rel=0.01)

    matrices = [
        decoder.head,
        *(m for layer in decoder.layers for m in (layer.qkv, layer.output, layer.mlp.gate_up, layer.mlp.down)),
    ]
    stored = sum(matrix.weight.nbytes for matrix in matrices)
    assert stored == decoder.spec.num_parameters * decoder.backend.bytes_per_weight


@pytest.mark.parametrize("flaw", [float("nan"), float("inf")])
def test_an_activation_that_is_not_finite_survives_the_rounding_and_spoils_only_its_own_sequence(flaw, tmp_path):
    model = random_model("llama")
    model.model.embed_tokens.weight.data[7, 3] = flaw
    model.save_pretrained(tmp_path)
    pieces = [(torch.tensor([token_id]), Chunk(0, 1, [token_id])) for token_id in (7, 8)]
    spoiled, sound = run(load_decoder(tmp_path, int8_backend()), *pieces)
    assert spoiled.isnan().all()
    assert sound.isfinite().all()
