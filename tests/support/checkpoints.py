"""Small checkpoints, saved by transformers, and ways to run them."""

import shutil
from itertools import pairwise

import torch
import transformers

from preheat_model.batch import Batch, Chunk, pages_for
from preheat_model.checkpoint import Checkpoint
from preheat_model.decoder import Decoder
from preheat_model.families.registry import read_spec
from preheat_model.weights.stored import StoredWeights

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY = {
    "vocab_size": 203,
    "hidden_size": 64,
    "intermediate_size": 88,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
}
QWEN3 = {"vocab_size": 151_936, "hidden_size": 32, "head_dim": 16, "max_position_embeddings": 40_960}


def random_model(family, spread=0.15, **overrides):
    """In float32, with values that bfloat16 holds. Norms and biases are random too, so that a missing one shows."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **TINY | overrides)
    return randomize(transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32), spread)


def randomize(model, spread):
    scalars = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith("layer_scalar")]
    for name, parameter in [*model.named_parameters(), *scalars]:
        is_factor = "norm" in name or name.endswith(("scale", "scalar"))
        parameter.data = (torch.randn_like(parameter) * spread + is_factor).bfloat16().float()
    return model.eval()


def save_tiny_qwen3(source, folder):
    model = random_model("qwen3", **QWEN3, tie_word_embeddings=True)
    model.bfloat16().save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    shutil.copyfile(source / "generation_config.json", folder / "generation_config.json")
    return folder


def save_tiny_smol(source, folder):
    random_model("llama", vocab_size=49_152, hidden_size=32, head_dim=16, eos_token_id=2).bfloat16().save_pretrained(
        folder
    )
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    return folder


def load_decoder(folder, make_backend, *, num_pages=160, max_context=1024):
    checkpoint = Checkpoint(folder)
    config = read_spec(checkpoint.read_json("config.json"))
    decoder = Decoder(config, StoredWeights(checkpoint, config), make_backend(config))
    decoder.backend.allocate(num_pages, max_context)
    return decoder


def run(decoder, *pieces):
    """Logits for one step of (token ids, chunk) pieces."""
    token_ids = torch.cat([ids[chunk.start : chunk.stop] for ids, chunk in pieces])
    batch = Batch.of([chunk for _, chunk in pieces])
    return decoder.forward(batch, token_ids.numpy()).to("cpu", copy=True)


def all_logits(decoder, token_ids, *, step=64, pages=None):
    pages = pages or range(pages_for(len(token_ids)))
    stops = [min(start + step, len(token_ids)) for start in range(0, len(token_ids), step)]
    chunks = [Chunk(start, stop, pages, stop - start) for start, stop in zip([0, *stops], stops, strict=False)]
    return torch.cat([run(decoder, (token_ids, chunk)) for chunk in chunks])


def mean_kl(expected_logits, logits):
    expected, actual = expected_logits.double().log_softmax(-1), logits.double().log_softmax(-1)
    return (expected.exp() * (expected - actual)).sum(-1).mean().item()


def save_scripted_qwen3(tokenizer_folder, folder, script, poison):
    """A model that answers each token of `script`, a list of texts, with the next. Reading `poison` gives NaN."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_folder)
    token_ids = [token_id for piece in script for token_id in tokenizer.encode(piece)]
    assert len(set(token_ids)) == len(token_ids)
    model = random_model("qwen3", **QWEN3)
    for name, parameter in model.named_parameters():
        parameter.data.fill_("norm" in name)
    for step, (current, following) in enumerate(pairwise(token_ids)):
        model.model.embed_tokens.weight.data[current, step] = 1
        model.lm_head.weight.data[following, step] = 10
    model.model.embed_tokens.weight.data[tokenizer.encode(poison)] = float("nan")
    model.bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
