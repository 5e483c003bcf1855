"""A long text is tokenized in slices, and must get the tokens that the library gives it whole."""

import json
import random

import pytest
import tokenizers
from tokenizers import normalizers, pre_tokenizers

from preheat_model.checkpoint import Checkpoint
from preheat_model.errors import PromptTooLongError
from preheat_model.text import slicing
from preheat_model.text.tokenizer import Tokenizer

RUNS = ["a", "ab", " ", "\n", " \n", "7", "1234567", "=", "🙂", "中文", "e\u0301", "word ", "<|im_end|>"]
IN_THREES = tokenizers.Regex(r"\p{N}{1,3}| ?\p{L}+|\s+|[^\s\p{L}\p{N}]+")


@pytest.fixture(scope="module")
def prose(test_data):
    lines = (test_data / "prompts/spec_bench.jsonl").read_text().splitlines()
    return "\n".join(turn for line in lines[::6] for turn in json.loads(line)["turns"])


@pytest.fixture(params=["qwen", "smol", "digits in threes", "metaspace", "prepended space"])
def folder(request, prose, tmp_path):
    if request.param in ("qwen", "smol"):
        return request.getfixturevalue(f"{request.param}_folder")
    trained = tokenizers.Tokenizer(tokenizers.models.BPE())
    if request.param == "digits in threes":
        trained.pre_tokenizer = pre_tokenizers.Split(IN_THREES, "isolated")
    elif request.param == "metaspace":
        trained.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        trained.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=600, show_progress=False)
    trained.train_from_iterator([*prose.splitlines(), *[run * 16 for run in RUNS] * 50], trainer)
    trained.save(str(tmp_path / "tokenizer.json"))
    return tmp_path


def test_slices_change_no_token(folder, prose, monkeypatch):
    ours = Tokenizer(Checkpoint(folder))
    chance = random.Random(0)
    mixed = "".join(chance.choice(RUNS) * chance.choice([1, 3, 40]) for _ in range(600))
    texts = [prose[:40_000], mixed, *("x" + run * (13_000 // len(run)) for run in RUNS)]
    runs = [(text, index % 2 == 1) for index, text in enumerate(texts)]
    whole = ours.encode_runs(runs)
    library = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert whole[0].token_ids.tolist() == library.encode(texts[0], add_special_tokens=False).ids

    monkeypatch.setattr(slicing, "SLICE_CHARACTERS", 5000)
    for expected, sliced in zip(whole, slicing.encode_in_slices(ours, runs), strict=True):
        assert sliced.token_ids == expected.token_ids
        assert sliced.offsets.tolist() == expected.offsets.tolist()


def test_it_gives_up_soon_after_the_limit(smol_folder):
    with pytest.raises(PromptTooLongError, match="at least") as caught:
        slicing.encode_in_slices(Tokenizer(Checkpoint(smol_folder)), [("7" * 8_000_000, False)], max_tokens=1000)
    assert 1000 < caught.value.num_tokens < 200_000
