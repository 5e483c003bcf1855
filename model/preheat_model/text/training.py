"""Trains a tokenizer on a corpus, with the `tokenizers` library."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, NamedTuple

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from preheat_model.errors import PreheatError, first_line
from preheat_model.text.merges import merged, rules_of

Algorithm = Literal["bpe", "wordpiece", "unigram"]

_NAMED_TOKENS: dict[Algorithm, dict[str, str]] = {
    "bpe": {"eos_token": "<|endoftext|>"},
    "wordpiece": {"unk_token": "[UNK]", "pad_token": "[PAD]"},
    "unigram": {"unk_token": "<unk>", "eos_token": "</s>"},
}


class Round(NamedTuple):
    left: str
    right: str
    occurrences: int


def train(algorithm: Algorithm, lines: Iterable[str], vocab_size: int, *, shows_progress: bool) -> Tokenizer:
    special = list(_NAMED_TOKENS[algorithm].values())
    options: dict[str, Any] = {"vocab_size": vocab_size, "special_tokens": special, "show_progress": shows_progress}
    trainer: trainers.Trainer
    if algorithm == "bpe":  # BPE works on bytes, so that no text is unknown.
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), **options)
    elif algorithm == "wordpiece":
        tokenizer = Tokenizer(models.WordPiece(unk_token=special[0]))
        tokenizer.normalizer = normalizers.BertNormalizer(lowercase=False)
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        tokenizer.decoder = decoders.WordPiece()
        trainer = trainers.WordPieceTrainer(**options)
    else:
        tokenizer = Tokenizer(models.Unigram())
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
        tokenizer.decoder = decoders.Metaspace()
        trainer = trainers.UnigramTrainer(unk_token=special[0], **options)
    try:
        tokenizer.train_from_iterator(lines, trainer)
    except Exception as error:  # The library raises nothing narrower.
        raise PreheatError(f"Training failed: {first_line(error)}") from None
    return tokenizer


def save(tokenizer: Tokenizer, algorithm: Algorithm, folder: Path) -> None:
    """Write the tokenizer, along with the algorithm's own files, such as vocab.json and merges.txt."""
    config = {"tokenizer_class": "PreTrainedTokenizerFast", **_NAMED_TOKENS[algorithm]}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2) + "\n")
        tokenizer.save(str(folder / "tokenizer.json"))
        tokenizer.model.save(str(folder))
    except Exception as error:
        raise PreheatError(f"Cannot write to {folder}: {first_line(error)}") from None


def replay_rounds(tokenizer: Tokenizer, lines: Iterable[str]) -> Iterator[Round]:
    """A trained BPE's merges, each with the count that made it the winner of its round."""
    counts = Counter(word for line in lines for word, _ in tokenizer.pre_tokenizer.pre_tokenize_str(line))
    pieces = {word: list(word) for word in counts}
    for pair in rules_of(tokenizer.to_str()):
        holders = [word for word in counts if "".join(pair) in word]
        yield Round(*pair, sum(counts[word] * list(pairwise(pieces[word])).count(pair) for word in holders))
        pieces |= {word: merged(pieces[word], pair) for word in holders}
