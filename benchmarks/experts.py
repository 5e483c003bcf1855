"""How near a model with experts comes to the memory limit in decoding, and to a dense model's rate of arithmetic."""

import argparse
import time
from collections.abc import Callable
from statistics import median

import numpy as np
import torch

from preheat_model.backends.choose import choose_backend, host_threads
from preheat_model.batch import Batch, Chunk, pages_for
from preheat_model.check.bandwidth import measure_read_rate
from preheat_model.check.weight_bytes import bytes_read_per_token
from preheat_model.checkpoint import Checkpoint
from preheat_model.decoder import Decoder
from preheat_model.families.registry import read_spec
from preheat_model.weights.stored import StoredWeights


def load(model: str, options: argparse.Namespace) -> Decoder:
    checkpoint = Checkpoint.fetch(model)
    spec = read_spec(checkpoint.read_json("config.json"))
    backend = choose_backend(spec, "cpu", threads=options.threads, quantize=options.quantize)
    decoder = Decoder(spec, StoredWeights(checkpoint, spec), backend)
    backend.allocate(pages_for(backend.max_step_tokens), backend.max_step_tokens)
    decoder.warm_up()
    return decoder


def step_seconds(decoder: Decoder, num_tokens: int, rng: np.random.Generator, clock: Callable[[], float]) -> float:
    batch = Batch.of([Chunk(0, num_tokens, range(pages_for(num_tokens)))])
    token_ids = rng.integers(1000, 20_000, num_tokens)
    started_at = clock()
    decoder.forward(batch, token_ids)
    return clock() - started_at


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--dense", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--quantize", choices=["int8"])
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    clock = time.thread_time if options.threads == 1 else time.perf_counter
    rng = np.random.default_rng(0)
    sparse = load(options.model, options)
    dense = load(options.dense, options)

    def read_rate(decoder: Decoder) -> float:
        seconds = median(step_seconds(decoder, 1, rng, clock) for _ in range(20))
        return bytes_read_per_token(decoder) / seconds

    def arithmetic_rate(decoder: Decoder, num_tokens: int) -> float:
        work = num_tokens * (1 + num_tokens / 2 / decoder.spec.attention_break_even)
        return work * decoder.spec.active_layer_parameters / step_seconds(decoder, num_tokens, rng, clock)

    with host_threads(options.threads):
        plain_rate = measure_read_rate(torch.device("cpu"), 1 << 30)
    rounds = [(read_rate(sparse), read_rate(dense)) for _ in range(options.rounds)]
    ours, theirs = np.median(rounds, axis=0)
    print(f"Decoding reads {ours / 1e9:.1f} GB/s: {ours / max(plain_rate, theirs):.0%} of the memory limit,", end=" ")
    print(f"the better of the dense model's {theirs / 1e9:.1f} and torch's {plain_rate / 1e9:.1f}.")
    for num_tokens in (64, 128, 256, 512):
        rounds = [
            (arithmetic_rate(sparse, num_tokens), arithmetic_rate(dense, num_tokens)) for _ in range(options.rounds)
        ]
        ours, theirs = np.median(rounds, axis=0)
        print(f"Steps of {num_tokens} tokens make {ours / 1e9:.0f} billion multiply-adds a second:", end=" ")
        print(f"{ours / theirs:.0%} of the dense model's {theirs / 1e9:.0f}.", flush=True)


if __name__ == "__main__":
    with torch.inference_mode():
        main()
