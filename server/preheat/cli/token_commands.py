"""`preheat tokens`. Only `neighbours` and `glitches` read any weights."""

import json
import sys
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from preheat.cli.options import AsJson, with_settings
from preheat.errors import SettingsError
from preheat.files import read_lines, valid_text
from preheat.startup.settings import Settings
from preheat.tables import aligned, printable

if TYPE_CHECKING:
    from preheat.chat.lexicon import Lexicon

app = typer.Typer(no_args_is_help=True, help="See how text becomes tokens, and what that costs.")

Json = dict[str, Any]
Columns = dict[str, Callable[[Json], str]]

_MODEL_HELP = "A Hugging Face name, a folder, or a GGUF file. By default, the server's."
Model = Annotated[str | None, typer.Option("--model", "-m", help=_MODEL_HELP)]
Models = Annotated[list[str] | None, typer.Option("--model", "-m", help=f"{_MODEL_HELP} Can be repeated.")]
Files = Annotated[list[Path] | None, typer.Argument(help="Text, or a request as JSON. - is standard input.")]
Texts = Annotated[list[str] | None, typer.Option("--text", help="Text in place of a file. Can be repeated.")]
FileFormat = Annotated[
    Literal["auto", "text", "chat", "messages", "responses", "completions"],
    typer.Option("--format", help="How to read the files: as text, or as requests in one of the server's dialects."),
]
Count = Annotated[int, typer.Option(min=1, help="How many to list.")]

_COUNT_SETTINGS = ("config", "prices", "chat_template", "template_kwargs")
_SMALL_CORPUS_BYTES = 1 << 20
_TOKEN_COLUMNS: Columns = {"token": lambda row: _quoted(row["text"]), "id": lambda row: str(row["id"])}
_LIKENESS_COLUMNS: Columns = _TOKEN_COLUMNS | {"similarity": lambda row: f"{row['similarity']:.3f}"}
_COUNT_COLUMNS: Columns = {
    "model": lambda row: printable(row["model"]),
    "input": lambda row: printable(row["input"]),
    "read as": lambda row: row["format"],
    "tokens": lambda row: f"{row['tokens']:,}" + f" ({row['unknown_tokens']:,} unknown)" * bool(row["unknown_tokens"]),
    "characters": lambda row: f"{row['characters']:,}",
    "cost": lambda row: f"${row['cost']:.6f}",
    "if cached": lambda row: f"${row['cached_cost']:.6f}",
    "of context": lambda row: _figure(row["context_share"], ".1%"),
    "template": lambda row: _figure(row["template_share"], ".1%"),
}
_VOCABULARY_COLUMNS: Columns = {
    "model": lambda row: printable(row["model"]),
    "vocabulary": lambda row: f"{row['tokens']:,}",
    "embedding rows": lambda row: _figure(row["embedding_rows"], ","),
    "width": lambda row: _figure(row["width"], ","),
    "embedding parameters": lambda row: _figure(row["embedding_parameters"], ","),
}


@app.command()
@with_settings("config")
def explain(settings: Settings, text: str, model: Model = None, as_json: AsJson = False) -> None:
    """Show a text's tokens, and the merges that build each."""
    lexicon = _lexicon(model or settings.model, with_weights=False)
    tokens = lexicon.explain(lexicon.tokens_of(valid_text(text)))
    if as_json:
        print(json.dumps({"tokens": tokens}))
        return
    for token in tokens:
        print(f"{_quoted(token['text'])} is token {token['id']}")
        steps = [
            [f"  rule {each['rule']}", f"{each['left']} + {each['right']}", " | ".join(each["pieces"])]
            for each in token["merges"]
        ]
        print(aligned([list(map(printable, step)) for step in steps], num_labels=3), end="")


@app.command()
@with_settings(*_COUNT_SETTINGS)
def count(
    settings: Settings,
    files: Files = None,
    texts: Texts = None,
    models: Models = None,
    file_format: FileFormat = "auto",
    as_json: AsJson = False,
) -> None:
    """Count the tokens of files or requests, with their cost and their share of the context."""
    from preheat.cli.counting import TokenCounter
    from preheat.cli.samples import samples_of

    if not (samples := samples_of(files or [], texts or [], file_format)):
        raise SettingsError("Name a file, or give --text.")
    counters = [TokenCounter(model, settings) for model in models or [settings.model]]
    rows = [counter.count(sample) for counter in counters for sample in samples]
    if as_json:
        print(json.dumps({"counts": rows}))
    else:
        print(_table(rows, _COUNT_COLUMNS, 3))


@app.command()
@with_settings(*_COUNT_SETTINGS)
def compare(
    settings: Settings,
    files: Files = None,
    texts: Texts = None,
    models: Models = None,
    file_format: FileFormat = "auto",
    as_json: AsJson = False,
) -> None:
    """Compare inputs with the first one, under several tokenizers. With none, an English passage with its Chinese."""
    from preheat.cli.counting import BUILT_IN_SAMPLES, TokenCounter
    from preheat.cli.samples import samples_of

    samples = samples_of(files or [], texts or [], file_format) or BUILT_IN_SAMPLES
    rows = list[Json]()
    counters = [TokenCounter(model, settings) for model in models or [settings.model]]
    for counter in counters:
        counts = list(map(counter.count, samples))
        rows += (row | {"surcharge": row["tokens"] / max(counts[0]["tokens"], 1) - 1} for row in counts)
    vocabularies = [counter.vocabulary() for counter in counters]
    if as_json:
        print(json.dumps({"counts": rows, "vocabularies": vocabularies}))
    else:
        print(_table(rows, _COUNT_COLUMNS | {"surcharge": lambda row: f"{row['surcharge']:+.0%}"}, 3), end="\n\n")
        print(_table(vocabularies, _VOCABULARY_COLUMNS, 1))


@app.command()
@with_settings()
def train(
    _: Settings,
    corpus: Annotated[list[Path], typer.Argument(help="Text files.", exists=True, dir_okay=False)],
    output: Annotated[Path, typer.Option("--output", "-o", help="A new folder for the tokenizer's files.")] = Path(
        "tokenizer"
    ),
    algorithm: Literal["bpe", "wordpiece", "unigram"] = "bpe",
    vocab_size: Annotated[int, typer.Option(min=1, max=1_000_000, help="At most. BPE starts with 257 tokens.")] = 8000,
    rounds: Annotated[
        int | None, typer.Option(min=0, help="How many of BPE's merges to show. By default, 10 for a small corpus.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Train a tokenizer, and write files that `tokenizers` and `transformers` load."""
    from tqdm import tqdm

    from preheat_model.text import training

    def lines() -> Iterable[str]:
        return (line for file in corpus for line in read_lines(file))

    if output.exists() and not (output.is_dir() and not any(output.iterdir())):
        raise SettingsError(f"{output} exists. Remove it, or choose another --output.")
    if not any(map(str.strip, lines())):
        raise SettingsError("The corpus is empty.")
    progress = tqdm(lines(), desc="Reading", unit=" lines", delay=1)
    tokenizer = training.train(algorithm, progress, vocab_size, shows_progress=sys.stdout.isatty() and not as_json)
    training.save(tokenizer, algorithm, output)
    if rounds is None:
        rounds = 10 * (sum(file.stat().st_size for file in corpus) < _SMALL_CORPUS_BYTES)
    shown = list(islice(training.replay_rounds(tokenizer, lines()), rounds)) if algorithm == "bpe" else []
    if as_json:
        print(
            json.dumps(
                {
                    "folder": str(output),
                    "vocab_size": tokenizer.get_vocab_size(),
                    "rounds": [each._asdict() for each in shown],
                }
            )
        )
        return
    for number, (left, right, occurrences) in enumerate(shown, 1):
        print(f"Round {number}: {left} + {right} -> {left}{right} ({occurrences:,})")
    print(f"Wrote {tokenizer.get_vocab_size():,} tokens to {output}.")


@app.command()
@with_settings("config")
def neighbours(
    settings: Settings,
    token: Annotated[str, typer.Argument(help="Its text, with any leading space.")],
    is_id: Annotated[bool, typer.Option("--id", help="TOKEN is an id.")] = False,
    count: Count = 12,
    model: Model = None,
    as_json: AsJson = False,
) -> None:
    """List the tokens that lie nearest to one in embedding space."""
    lexicon = _lexicon(model or settings.model, with_weights=True)
    if is_id and not token.isdecimal():
        raise SettingsError(f"{token!r} is not a token id.")
    token_ids = [int(token)] if is_id else lexicon.tokens_of(valid_text(token))
    if len(token_ids) != 1:
        parts = ", ".join(f"{_quoted(part['text'])} ({part['id']})" for part in map(lexicon.describe, token_ids[:8]))
        raise SettingsError(f"That is {len(token_ids)} tokens, not one: {parts}. Pick one with --id.")
    place = lexicon.locate(token_ids[0], count)
    if as_json:
        print(json.dumps(place))
    else:
        print(_table(place["neighbours"], _LIKENESS_COLUMNS, 1))


@app.command()
@with_settings("config")
def glitches(settings: Settings, count: Count = 20, model: Model = None, as_json: AsJson = False) -> None:
    """List the tokens that look most like those which training can never have seen."""
    rows = _lexicon(model or settings.model, with_weights=True).glitches(count)
    if as_json:
        print(json.dumps({"glitches": rows}))
    else:
        print(_table(rows, _LIKENESS_COLUMNS, 1))


def _lexicon(model: str, *, with_weights: bool) -> "Lexicon":
    from preheat.chat.lexicon import Lexicon
    from preheat_model.checkpoint import Checkpoint
    from preheat_model.text.tokenizer import Tokenizer

    checkpoint = Checkpoint.fetch_any(model, with_weights=with_weights)
    return Lexicon(checkpoint, Tokenizer(checkpoint))


def _table(rows: list[Json], columns: Columns, num_labels: int) -> str:
    return aligned([list(columns), *([cell(row) for cell in columns.values()] for row in rows)], num_labels).rstrip()


def _figure(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _quoted(text: str) -> str:
    return f'"{printable(text)}"'
