"""How far a model's predictions on real text are from those of `transformers` in float32, with and without int8."""

import argparse
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from torch import Tensor

from benchmarks.workloads import Prompts
from preheat_model.backends.choose import choose_backend
from preheat_model.batch import Batch, Chunk, pages_for
from preheat_model.checkpoint import Checkpoint
from preheat_model.decoder import Decoder
from preheat_model.families.registry import read_spec
from preheat_model.weights.stored import StoredWeights

TEXT_TOKENS = 512
TEXTS_OF_CATEGORY = {"summarization": 3, "rag": 3, "math_reasoning": 1, "translation": 1}


class Sample(NamedTuple):
    token_ids: Tensor
    expected: Tensor  # [tokens, vocabulary], the logprobs from transformers


@torch.no_grad()
def make_samples(folder: Path, prompts: Prompts) -> list[Sample]:
    """Each category's questions are joined and cut into texts, which are spread evenly over the whole."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    texts = []
    for category, count in TEXTS_OF_CATEGORY.items():
        token_ids = torch.tensor(tokenizer.encode("\n\n".join(prompts.questions(category)), verbose=False))
        texts += [part[:TEXT_TOKENS] for part in token_ids.chunk(count)]
    return [Sample(text, model(text[None]).logits[0].log_softmax(-1)) for text in texts]


def logits_of(decoder: Decoder, samples: list[Sample]) -> Iterator[Tensor]:
    backend, pages = decoder.backend, range(pages_for(TEXT_TOKENS))
    backend.allocate(len(pages), TEXT_TOKENS)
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
    parser.add_argument("--data", type=Path, default=os.environ.get("PREHEAT_TEST_DATA"), help="holds prompts/")
    options = parser.parse_args()
    if options.data is None:
        parser.error("name the folder that holds prompts/ with --data or PREHEAT_TEST_DATA")
    checkpoint = Checkpoint.fetch(options.model)
    config = read_spec(checkpoint.read_json("config.json"))
    samples = make_samples(checkpoint.folder, Prompts(options.data / "prompts"))
    report("transformers", samples, (sample.expected for sample in samples))
    for name, backend in (
        ("default", choose_backend(config, options.device, quantize_kv=options.quantize_kv)),
        ("int8", choose_backend(config, options.device, quantize="int8", quantize_kv=options.quantize_kv)),
    ):
        report(name, samples, logits_of(Decoder(config, StoredWeights(checkpoint, config), backend), samples))


if __name__ == "__main__":
    main()
