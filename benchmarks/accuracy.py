"""How far a model's predictions on real text are from those of `transformers` in float32, in each format."""

import argparse
import math
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from torch import Tensor

from benchmarks.workloads import Prompts
from preheat.engine.loading import backend_for, weights_for
from preheat.engine.messages import WorkerConfig
from preheat_model.batch import Batch, Chunk, pages_for
from preheat_model.check.weight_bytes import bytes_held
from preheat_model.checkpoint import Checkpoint
from preheat_model.decoder import Decoder
from preheat_model.families.registry import read_spec

TEXT_TOKENS = 512
TEXTS_OF_CATEGORY = {"summarization": 3, "rag": 3, "math_reasoning": 1, "translation": 1}


class Sample(NamedTuple):
    token_ids: Tensor
    expected: Tensor  # [tokens, vocabulary], the logprobs from transformers


@torch.no_grad()
def make_samples(folder: Path, prompts: Prompts, text_tokens: int = TEXT_TOKENS) -> list[Sample]:
    """Each category's questions are joined and cut into texts, which are spread evenly over the whole."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    texts = []
    for category, count in TEXTS_OF_CATEGORY.items():
        token_ids = torch.tensor(tokenizer.encode("\n\n".join(prompts.questions(category)), verbose=False))
        texts += [part[:text_tokens] for part in token_ids.chunk(count)]
    return [Sample(text, model(text[None]).logits[0].log_softmax(-1)) for text in texts]


def logits_of(decoder: Decoder, samples: list[Sample]) -> Iterator[Tensor]:
    backend = decoder.backend
    length = max(len(sample.token_ids) for sample in samples)
    pages = range(pages_for(length))
    backend.allocate(len(pages), length)
    for sample in samples:
        rows, start = [], 0
        for token_ids in sample.token_ids.split(backend.max_logit_rows):
            batch = Batch.of([Chunk(start, start + len(token_ids), pages, len(token_ids))])
            rows.append(decoder.forward(batch, token_ids.numpy()).to("cpu", copy=True))
            start += len(token_ids)
        yield torch.cat(rows)


def report(name: str, samples: list[Sample], all_logits: Iterable[Tensor]) -> None:
    divergences, losses, agreements = [], [], []
    for (token_ids, expected), logits in zip(samples, all_logits, strict=True):
        wanted, actual = expected.double().log_softmax(-1), logits.double().log_softmax(-1)
        divergences.append((wanted.exp() * (wanted - actual)).sum(-1))
        losses.append(-actual[:-1].gather(1, token_ids[1:, None]))
        agreements.append((actual.argmax(-1) == wanted.argmax(-1)).double())
    divergence, loss, agreement = (torch.cat(parts).mean().item() for parts in (divergences, losses, agreements))
    print(f"{name:14} mean KL {divergence:.2e}   perplexity {math.exp(loss):.4f}   same top token {agreement:.2%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--quantize-kv", choices=["int8"], help="for every row but that of transformers")
    parser.add_argument("--formats", nargs="+", default=["default", "int8", "int4"], help="these, or GGUF files")
    parser.add_argument("--text-tokens", type=int, default=TEXT_TOKENS, help="the length of each of the eight texts")
    parser.add_argument("--data", type=Path, default=os.environ.get("PREHEAT_TEST_DATA"), help="holds prompts/")
    options = parser.parse_args()
    if options.data is None:
        parser.error("name the folder that holds prompts/ with --data or PREHEAT_TEST_DATA")
    checkpoint = Checkpoint.fetch(options.model)
    samples = make_samples(checkpoint.folder, Prompts(options.data / "prompts"), options.text_tokens)
    report("transformers", samples, (sample.expected for sample in samples))
    for name in options.formats:
        source = checkpoint if name in ("default", "int8", "int4") else Checkpoint.fetch(name)
        config = WorkerConfig(
            checkpoint=source,
            model=read_spec(source.read_json("config.json")),
            max_context=options.text_tokens,
            device=options.device,
            quantize=name if name in ("int8", "int4") else None,
            quantize_kv=options.quantize_kv,
        )
        backend = backend_for(config)
        started_at = time.perf_counter()
        decoder = Decoder(config.model, weights_for(config, backend), backend)
        seconds = time.perf_counter() - started_at
        print(f"{Path(name).name}: {bytes_held(decoder) / 1e6:,.0f} MB, loaded in {seconds:.1f} s")
        report(Path(name).name, samples, logits_of(decoder, samples))


if __name__ == "__main__":
    main()
