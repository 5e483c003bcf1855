"""Makes the files in `frozen/` with llama.cpp's own tools, and records what their sources give in `transformers`.

    PYTHONPATH=llama.cpp:llama.cpp/gguf-py python -m tests.gguf.make_files FOLDER_OF_BINARIES [NAME...]

It needs `sentencepiece`. The frozen files come from the converter in llama-cpp-python 0.3.38, and from
`llama-quantize` and `llama-gguf-split` at commit 3c585b3. The converter knows a byte-level tokenizer by a hash of its
output, so it is told the name for our small ones. Nothing else in it is changed.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import conversion.base
import convert_hf_to_gguf
import numpy as np
import sentencepiece
import tokenizers
import torch
import transformers
from tokenizers import AddedToken, Regex, decoders, normalizers, pre_tokenizers, processors
from transformers.integrations.gguf import gguf_tokenizer_mapping

from tests.gguf.samples import CONVERSATION, FROZEN, POSITIONS, TEXTS, TOKEN_IDS, VOCAB_SIZE
from tests.support import families
from tests.support.families import FULL, SLIDING, YARN

TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n<think>{% endif %}"
)
MARKERS = ["<|im_start|>", "<|im_end|>"]
SMALL = {"vocab_size": VOCAB_SIZE, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4}
TIED = {"tie_word_embeddings": True}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "num_key_value_heads": 1, "spread": 0.05}
MINISTRAL = YARN | {"original_max_position_embeddings": 16, "llama_4_scaling_beta": 0.3, "mscale": 1.0}

# By name: the family's entry or a model's type, changes to its config, the tokenizer, and a type to quantize to.
MODELS = {
    "llama2": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}}, "llama", None),
    "llama3": (
        "llama",
        TIED | {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 64}},
        "llama-bpe",
        None,
    ),
    "mistral": ("mistral", {"head_dim": 16, "sliding_window": None}, "mistral-v3", None),
    "ministral3": ("ministral3", {"rope_parameters": MINISTRAL | {"mscale_all_dim": 0.7}}, "tekken", None),
    "qwen2": ("qwen2", TIED | {"rope_parameters": YARN}, "qwen2", None),
    "qwen3": ("qwen3", TIED | {"head_dim": 16}, "qwen2", None),
    "qwen3_moe": ("qwen3_moe", {"num_experts": 5, "num_experts_per_tok": 2}, "qwen2", None),
    "smollm3": ("smollm3", {}, "smaug-bpe", None),
    "granite": ("granite", TIED, "dbrx", None),
    "granitemoe": ("granitemoe", TIED | {"num_local_experts": 4}, "refact", None),
    "phi3": ("phi3", {"sliding_window": 20}, "phi3", None),
    "phi4_mini": ("phi4 mini", TIED | {"hidden_size": 64, "num_attention_heads": 2}, "gpt-4o", None),
    "gemma3": (
        "gemma3",
        {"head_dim": 16, "query_pre_attn_scalar": 16, "num_hidden_layers": 6, "layer_types": None},
        "gemma3",
        None,
    ),
    "gemma4": ("gemma4", {}, "gemma4", None),
    "gemma4_experts": ("gemma4 with experts", {}, "gemma4", None),
    "gemma4_e": (
        "gemma4 e",
        {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": VOCAB_SIZE},
        "gemma4",
        None,
    ),
    "gpt_oss": ("gpt_oss", {"num_local_experts": 4, "swiglu_limit": 7.0}, "gpt-4o", None),
    "glimmer": (
        "glimmer",
        {"sliding_window": 20, "post_norm_eps": 1e-8, "layer_types": [SLIDING, FULL], "layer_rope_theta": [1e4, 0]},
        "llama4",
        None,
    ),
    "llama-Q4_K_M": ("llama", WIDE | TIED, "smollm", "Q4_K_M"),
    "gemma4_e-Q8_0": (
        "gemma4 e",
        {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCAB_SIZE},
        "gemma4",
        "Q8_0",
    ),
    "gpt_oss-MXFP4": ("gpt_oss", {"num_local_experts": 3, "swiglu_limit": 7.0}, "gpt-4o", "MXFP4_MOE"),
}


def save_model(base, changes, folder):
    model_type, fields = families.FAMILIES.get(base, (base, {}))
    families.FAMILIES["made"] = (model_type, fields | SMALL | {"bos_token_id": 1, "eos_token_id": 2} | changes)
    model = families.save_family("made", folder)
    generation = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95, "repetition_penalty": 1.05}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    with torch.no_grad():
        return model(input_ids=torch.tensor([TOKEN_IDS])).logits[0, POSITIONS].numpy()


def save_byte_level(name, folder):
    """It is trained on text that was not split, so any other split than the source's gives other tokens."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = as_bytes
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE - 8, initial_alphabet=as_bytes.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator(TEXTS, trainer)
    gpt2 = pre_tokenizers.ByteLevel(add_prefix_space=False)
    if name == "qwen2":
        tokenizer.pre_tokenizer = transformers.Qwen2Tokenizer().backend_tokenizer.pre_tokenizer
        tokenizer.normalizer = normalizers.NFC()
    elif name == "refact":
        tokenizer.pre_tokenizer = gpt2
    elif name == "smollm":
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), gpt2])
    else:
        pattern = gguf_tokenizer_mapping.GGUF_PRE_TOKENIZER_SPLITS[name]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), as_bytes])
        tokenizer.model.ignore_merges = name != "dbrx"
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    if name in ("llama-bpe", "tekken"):
        opening = [("<s>", tokenizer.token_to_id("<s>"))]
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", "<s> $A <s> $B", opening)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")


def save_sentencepiece(name, folder):
    is_gemma = name.startswith("gemma")
    names = {"bos_piece": "<bos>", "eos_piece": "<eos>", "pad_id": 3} if is_gemma else {}
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(TEXTS[:-1]),
            model_writer=file,
            model_type="bpe",
            vocab_size=VOCAB_SIZE - (4 if is_gemma else 8),
            byte_fallback=True,
            character_coverage=0.98,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            allow_whitespace_only_pieces=True,
            add_dummy_prefix=not is_gemma,
            minloglevel=2,
            **names,
        )
    if is_gemma:
        return transformers.GemmaTokenizer.from_pretrained(folder, add_bos_token=True)
    tokenizer = transformers.LlamaTokenizer.from_pretrained(folder, add_bos_token=True, legacy=True)
    if name == "mistral-v3":
        tokenizer.add_tokens(["[INST]"], special_tokens=True)
    else:  # Llama 2 and Phi-3 were published in this form, which is SentencePiece's own.
        tokenizer.backend_tokenizer.pre_tokenizer = None
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.backend_tokenizer.normalizer = normalizers.Sequence(steps)
    return tokenizer


def save_tokenizer(name, folder, *, strips):
    is_sentencepiece = name in ("llama", "mistral-v3", "phi3", "gemma3", "gemma4")
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer = (save_sentencepiece if is_sentencepiece else save_byte_level)(name, Path(scratch))
        if is_sentencepiece:
            (folder / "tokenizer.model").write_bytes((Path(scratch) / "tokenizer.model").read_bytes())
    markers = [AddedToken(text, special=True, normalized=False, rstrip=strips) for text in MARKERS]
    tokenizer.add_special_tokens({"extra_special_tokens": markers})
    tokenizer.add_tokens([AddedToken("<think>", normalized=False, rstrip=strips)])
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    # The converter looks for these fields, which transformers wrote before its version 5.
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config["added_tokens_decoder"] = {
        key: token.__getstate__() for key, token in tokenizer.added_tokens_decoder.items()
    }
    if name == "gpt-4o" and strips:
        config["tokenizer_class"] = "GPT2Tokenizer"
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return {
        "texts": [tokenizer.encode(text) for text in TEXTS],
        "chat": tokenizer.apply_chat_template(CONVERSATION, add_generation_prompt=True, return_dict=False),
        "stop": tokenizer.convert_tokens_to_ids([tokenizer.eos_token, "<|im_end|>"]),
    }


def make(name, binaries, folder):
    base, changes, tokenizer_name, quantization = MODELS[name]
    logits = save_model(base, changes, folder)
    token_ids = save_tokenizer(tokenizer_name, folder, strips=name.startswith("phi"))
    conversion.base.TextModel.get_vocab_base_pre = lambda *_: tokenizer_name
    target = FROZEN / f"{name}.gguf"
    converted = folder / "converted.gguf" if quantization else target
    sys.argv[1:] = [str(folder), "--outtype", "bf16", "--outfile", str(converted), "--model-name", name]
    convert_hf_to_gguf.main()
    if quantization:
        subprocess.run([binaries / "llama-quantize", converted, target, quantization], check=True)
    if quantization == "Q4_K_M":
        split = [binaries / "llama-gguf-split", "--split-max-tensors", "6", target, target.with_suffix("")]
        subprocess.run(split, check=True)
        target.unlink()
    np.savez_compressed(FROZEN / f"{name}.npz", logits=logits, token_ids=json.dumps(token_ids).encode())


if __name__ == "__main__":
    binaries = Path(sys.argv[1])
    for name in sys.argv[2:] or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            make(name, binaries, Path(folder))
