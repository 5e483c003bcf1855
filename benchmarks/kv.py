"""The time of a step at a long context, with 16-bit KV and with int8. The weights are random."""

import argparse
import time
from statistics import median
from typing import Literal

import numpy as np
import torch

from preheat_model.backends import kv_int8
from preheat_model.backends.choose import choose_backend
from preheat_model.batch import PAGE_SIZE, Batch, Chunk, pages_for
from preheat_model.checkpoint import Checkpoint
from preheat_model.decoder import Decoder
from preheat_model.families.registry import read_spec
from preheat_model.weights.random import RandomWeights

PROMPT_TOKENS = 128


def load(options: argparse.Namespace, quantize_kv: Literal["int8"] | None) -> Decoder:
    """Its pool is full of random KV, which saves a long prefill."""
    spec = read_spec(Checkpoint.fetch_any(options.model).read_json("config.json"))
    backend = choose_backend(spec, options.device, quantize=options.quantize, quantize_kv=quantize_kv)
    decoder = Decoder(spec, RandomWeights(backend.device), backend)
    backend.allocate(options.streams * pages_for(options.context), options.context)
    decoder.warm_up()
    for layer in backend.pool.layers.values():
        if quantize_kv:
            codes, scales = kv_int8.split_pages(layer)
            codes.copy_(torch.randint_like(codes[0, 0], -127, 128))
            scales.fill_(0.01)
        else:
            layer.copy_(torch.randn_like(layer[0, 0]))
    return decoder


def step_seconds(decoder: Decoder, batch: Batch) -> float:
    started_at = time.perf_counter()
    decoder.forward(batch, np.ones_like(batch.positions))[0, 0].item()  # Reading a logit waits for a GPU.
    return time.perf_counter() - started_at


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--quantize", choices=["int8"])
    parser.add_argument("--context", type=int, default=500 * PAGE_SIZE)
    parser.add_argument("--streams", type=int, default=4)
    options = parser.parse_args()
    decoders = [load(options, None), load(options, "int8")]
    stop = options.context
    tables = np.arange(options.streams * pages_for(stop)).reshape(options.streams, -1).tolist()
    streams = [Chunk(stop - 1, stop, pages) for pages in tables]
    for name, chunks, num_rounds in (
        ("One stream", streams[:1], 21),
        (f"{options.streams} streams", streams, 11),
        (f"{PROMPT_TOKENS} tokens of a prompt", [Chunk(stop - PROMPT_TOKENS, stop, tables[0])], 3),
    ):
        batch = Batch.of(chunks)
        rounds = [[step_seconds(decoder, batch) for decoder in decoders] for _ in range(num_rounds)]
        usual, int8 = (1000 * median(seconds) for seconds in zip(*rounds, strict=True))
        print(f"{name} at {stop:,}: {usual:.2f} ms with 16-bit KV, {int8:.2f} ms with int8", flush=True)


if __name__ == "__main__":
    with torch.inference_mode():
        main()
