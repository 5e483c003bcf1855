"""Raw prompts under SentencePiece's kind of tokenizer, and tokenizers that outgrow their model."""

import json
import shutil

import pytest
import tokenizers
import transformers
from tokenizers import normalizers, pre_tokenizers

from preheat.api.openai.completions import CompletionBody
from preheat.chat.served_model import ServedModel
from preheat_model.checkpoint import Checkpoint
from preheat_model.errors import LoadError, PromptTooLongError
from preheat_model.sampling.grammar import GrammarCompiler
from preheat_model.text.prompt import RawPrompt
from tests.model.test_prompt import builder

TEXTS = ["hello there", " hello", "\nhello", "hello</s>there", "</s>hello", "[INST] hello [/INST]", ""]
SMOL_SIZE = 49_152


def save_tokenizer(folder, scheme, *, opens=True, **config):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    if scheme == "normalizer":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    trainer = tokenizers.trainers.BpeTrainer(special_tokens=["<s>", "</s>", "[INST]", "[/INST]"], show_progress=False)
    tokenizer.train_from_iterator(["hello", "there", "\n"], trainer)
    if opens:
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"} | config))


@pytest.mark.parametrize("scheme", ["first", "always", "normalizer"])
def test_a_raw_prompt_has_the_librarys_ids(scheme, tmp_path):
    save_tokenizer(tmp_path, scheme)
    official = transformers.AutoTokenizer.from_pretrained(tmp_path)
    for text in TEXTS:
        prompt = builder(tmp_path).build(RawPrompt(text))
        assert list(prompt.token_ids) == official.encode(text)
        assert prompt.text[prompt.spans[0].start :] == text
        assert prompt.offsets[[0, -1], 1].tolist() == [len("<s>"), len(prompt.text)]
    with pytest.raises(PromptTooLongError):
        builder(tmp_path).build(RawPrompt("hello"), max_tokens=1)


@pytest.mark.parametrize("opens", [True, False])
@pytest.mark.parametrize("add_bos_token", [True, False])
def test_add_bos_token_outranks_the_post_processor(opens, add_bos_token, tmp_path):
    save_tokenizer(tmp_path, "first", opens=opens, add_bos_token=add_bos_token)
    # transformers 4 reads this from the file, and transformers 5 takes it only as an argument.
    official = transformers.AutoTokenizer.from_pretrained(tmp_path)
    official.add_bos_token = add_bos_token
    assert list(builder(tmp_path).build(RawPrompt("hello")).token_ids) == official.encode("hello")


def test_a_request_can_do_without_the_beginning_of_text_token(tmp_path):
    save_tokenizer(tmp_path, "first")
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path).encode("hello", add_special_tokens=False)
    for field in ("add_special_tokens", "add_bos_token"):
        (source,) = CompletionBody.model_validate({"prompt": "hello", field: False}).neutral("").prompts
        assert list(builder(tmp_path).build(source).token_ids) == expected


def serve(smol_folder, folder, vocab_size, added=(), template=None):
    tokenizer = tokenizers.Tokenizer.from_file(str(smol_folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(added))
    tokenizer.save(str(folder / "tokenizer.json"))
    shutil.copyfile(smol_folder / "tokenizer_config.json", folder / "tokenizer_config.json")
    (folder / "config.json").write_text(json.dumps({"vocab_size": vocab_size, "eos_token_id": [2, vocab_size]}))
    return ServedModel("any", Checkpoint(folder), vocab_size=vocab_size, template=template)


@pytest.mark.parametrize(("vocab_size", "added"), [(SMOL_SIZE, ["[PAD]"]), (SMOL_SIZE - 1, [])])
def test_a_token_that_the_model_lacks_is_spelled_with_others(smol_folder, tmp_path, vocab_size, added):
    model = serve(smol_folder, tmp_path, vocab_size, added)
    whole = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    text = whole.decode([vocab_size], skip_special_tokens=False)
    token_ids = list(model.prompts.build(RawPrompt(text)).token_ids)
    assert whole.encode(text).ids == [vocab_size]
    assert max(token_ids) < vocab_size
    assert whole.decode(token_ids) == text
    assert model.stop_token_ids == {2}
    matcher = GrammarCompiler(Checkpoint(tmp_path), vocab_size).compile('start: "yes"', model.stop_token_ids)
    assert matcher.failure is None


def test_a_tokenizer_that_does_not_fit_is_refused(smol_folder, tmp_path):
    with pytest.raises(LoadError, match="the model knows only 32000"):
        serve(smol_folder, tmp_path, 32_000)
    with pytest.raises(LoadError, match="no embedding for <turn>"):
        serve(smol_folder, tmp_path, SMOL_SIZE, ["<turn>"], "{% for m in messages %}<turn>{{ m.content }}{% endfor %}")
