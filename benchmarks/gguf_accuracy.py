"""How far we and llama.cpp are from `transformers` in float32, on the same GGUF file and the same tokens."""

import argparse
import os
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor

from benchmarks.accuracy import TEXT_TOKENS, Sample, logits_of
from benchmarks.workloads import Prompts
from preheat_model.backends.choose import choose_backend
from preheat_model.checkpoint import Checkpoint
from preheat_model.decoder import Decoder
from preheat_model.families.registry import read_spec
from preheat_model.text.tokenizer import Tokenizer
from preheat_model.weights.choose import open_weights

SCORED = slice(TEXT_TOKENS // 2, TEXT_TOKENS - 1)  # llama.cpp saves only these positions of each text.
RANGE = 16  # It raises each logprob to no less than this below the best one, so the same is done to ours.


class Saved(NamedTuple):
    """The file that `llama-perplexity` writes."""

    token_ids: Tensor  # [texts, tokens]
    rows: NDArray[np.uint16]  # [texts, scored positions, a float32 step and minimum, then a step count for each token]
    vocab_size: int

    @classmethod
    def read(cls, file: Path) -> "Saved":
        start = len(b"_logits_")
        length, vocab_size, count = np.fromfile(file, np.int32, 3, offset=start).tolist()
        token_ids = np.fromfile(file, np.int32, count * length, offset=start + 12).reshape(count, length)
        rows = np.memmap(file, np.uint16, "r", start + 12 + token_ids.nbytes)
        return cls(torch.from_numpy(token_ids).long(), rows.reshape(count, SCORED.stop - SCORED.start, -1), vocab_size)

    def logprobs(self, text: int) -> Tensor:
        step, minimum = np.hsplit(self.rows[text, :, :4].copy().view(np.float32), 2)
        return torch.from_numpy(np.array(self.rows[text, :, 4 : 4 + self.vocab_size] * step + minimum))


def run_llama_cpp(program: str, model: Path, text: str, count: int, folder: Path) -> Saved:
    (folder / "text").write_text(text)
    # From 32 tokens on, a build with BLAS expands the weights and leaves out the kernels with which it generates.
    sizes = f"--ctx-size {TEXT_TOKENS} --batch-size {TEXT_TOKENS} --ubatch-size 16 --chunks {count}".split()
    files = ["--model", str(model), "--file", str(folder / "text"), "--save-all-logits", str(folder / "logits")]
    subprocess.run([program, *sizes, *files], check=True, capture_output=True)
    return Saved.read(folder / "logits")


@torch.no_grad()
def make_samples(source: str, token_ids: Tensor) -> list[Sample]:
    model = transformers.AutoModelForCausalLM.from_pretrained(Checkpoint.fetch(source).folder, dtype=torch.float32)
    return [Sample(text, model(text[None]).logits[0, SCORED].log_softmax(-1)) for text in token_ids]


def mean_kl(expected: Tensor, logprobs: Tensor) -> float:
    floored = logprobs.maximum(logprobs.amax(-1, keepdim=True) - RANGE)
    terms = expected.exp() * (expected - floored)
    return terms.sum(-1, dtype=torch.float64).mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="a GGUF model")
    parser.add_argument("source", help="the checkpoint that it was made from")
    parser.add_argument("--llama-perplexity", default="llama-perplexity", help="the path of that program")
    parser.add_argument("--texts", type=int, default=8, help=f"how many, of {TEXT_TOKENS} tokens each")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--plain-torch", action="store_true", help="shows what the weights alone cost")
    parser.add_argument("--data", type=Path, default=os.environ.get("PREHEAT_TEST_DATA"), help="holds prompts/")
    options = parser.parse_args()
    if options.data is None:
        parser.error("name the folder that holds prompts/ with --data or PREHEAT_TEST_DATA")
    checkpoint = Checkpoint.fetch(options.file)
    prompts = Prompts(options.data / "prompts")
    questions = zip(*map(prompts.questions, ("summarization", "rag", "math_reasoning", "translation")), strict=False)
    text = "\n\n".join(question for each_category in questions for question in each_category)
    with tempfile.TemporaryDirectory() as folder:
        saved = run_llama_cpp(options.llama_perplexity, checkpoint.weight_files()[0], text, options.texts, Path(folder))
        for token_id in Tokenizer(checkpoint).opening_ids:  # It starts each text with this, but does not save it.
            saved.token_ids[:, 0] = token_id
        samples = make_samples(options.source, saved.token_ids)
        theirs = np.mean([mean_kl(sample.expected, saved.logprobs(index)) for index, sample in enumerate(samples)])
    spec = read_spec(checkpoint.read_json("config.json"))
    backend = choose_backend(spec, options.device, plain_torch=options.plain_torch)
    pairs = zip(samples, logits_of(Decoder(spec, open_weights(checkpoint, spec), backend), samples), strict=True)
    ours = np.mean([mean_kl(sample.expected, logits[SCORED].log_softmax(-1)) for sample, logits in pairs])
    print(f"mean KL from float32: llama.cpp {theirs:.5f}, Preheat {ours:.5f} ({ours / theirs - 1:+.1%})")


if __name__ == "__main__":
    main()
