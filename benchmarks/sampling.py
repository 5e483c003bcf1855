"""What samplers and grammars take from the decoding speed. Each setting takes turns with plain greedy decoding."""

import argparse
import asyncio
import os
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.client import Client, connected, said_by
from benchmarks.servers import preheat_command, running
from benchmarks.workloads import Prompts

_NUM_TOKENS = 48
_PENALTIES = {"dry_multiplier": 0.8, "repetition_penalty": 1.05, "presence_penalty": 0.2, "frequency_penalty": 0.2}
_FILTERS = {"temperature": 0.8, "top_p": 0.95, "min_p": 0.05}
_FACT = {
    "type": "object",
    "properties": {"topic": {"type": "string"}, "year": {"type": "integer"}, "fact": {"type": "string"}},
}
_SCHEMA = {"type": "array", "minItems": 20, "items": _FACT | {"required": ["topic", "year", "fact"]}}
SETTINGS: dict[str, dict[str, Any]] = {
    "A JSON schema": {"guided_json": _SCHEMA},
    "Temperature 0.8": {"temperature": 0.8},
    "DRY, penalties, temperature, top-k, top-p, min-p": _PENALTIES | _FILTERS | {"top_k": 40},
    "The same without top-k": _PENALTIES | _FILTERS,
}


async def decoding_seconds(client: Client, questions: list[str], options: dict[str, Any]) -> float:
    asked = (client.time(said_by("user", each), _NUM_TOKENS, ignore_eos=True, **options) for each in questions)
    return median(timing.decode_seconds / (timing.output_tokens - 1) for timing in await asyncio.gather(*asked))


async def measure(base_url: str, prompts: Prompts, rounds: int) -> None:
    print("| | 1 stream | 16 streams |\n|---|---|---|")
    async with connected(base_url) as client:
        for name, options in SETTINGS.items():
            cells = []
            for num_streams, repeats in ((1, 3 * rounds), (16, rounds)):
                questions, losses = prompts.questions("qa")[:num_streams], []
                await decoding_seconds(client, questions, options)  # from here on the prompts are cached
                for _ in range(repeats):
                    plain = await decoding_seconds(client, questions, {})
                    losses.append(1 - plain / await decoding_seconds(client, questions, options))
                cells.append(f"{median(losses):.1%}")
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    with running(preheat_command(options.model, "--data-dir {scratch} --no-speculation --no-preheat")) as server:
        prompts = Prompts(Path(os.environ["PREHEAT_TEST_DATA"]) / "prompts")
        asyncio.run(measure(server.base_url, prompts, options.rounds))


if __name__ == "__main__":
    main()
