"""What drafts gain or cost. Two servers take turns at questions that neither has seen."""

import argparse
import asyncio
import os
import shlex
from pathlib import Path
from statistics import median

from benchmarks.client import connected
from benchmarks.servers import preheat_command, running
from benchmarks.workloads import Prompts

_TURNS_BY_STREAMS = {1: 15, 4: 7, 16: 7}


async def measure(plain_url: str, drafting_url: str, questions: list[str], turns_by_streams: dict[int, int]) -> None:
    print("| Streams | Greedy | Temperature 0.8 |\n|---|---|---|")
    async with connected(plain_url) as plain, connected(drafting_url) as drafting:
        for num_streams, num_turns in turns_by_streams.items():
            cells = []
            for temperature in (0, 0.8):
                gains = []
                for turn in range(num_turns):
                    asked = [questions[(turn * num_streams + index) % len(questions)] for index in range(num_streams)]
                    salt = f"{num_streams} {temperature} {turn}"  # so that no earlier answer is a source of drafts
                    seconds = {
                        client: await client.time_together(
                            asked, 48, temperature=temperature, seed=turn, cache_salt=salt
                        )
                        for client in ((plain, drafting) if turn % 2 else (drafting, plain))
                    }
                    gains.append(seconds[plain] / seconds[drafting] - 1)
                cells.append(f"{median(gains):+.1%}")
            print(f"| {num_streams} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--flags", default="", help="for both servers")
    parser.add_argument("--draft-model", help="compare with this draft model and without it, both with prompt lookup")
    parser.add_argument("--turns", type=int, help="for each cell, in place of the usual 7 to 15")
    options = parser.parse_args()
    flags = f"--data-dir {{scratch}} --cache-disk 0 --no-preheat {options.flags}"
    plain_flags = f"{flags} --no-speculation"
    if options.draft_model:
        plain_flags = flags
        flags += f" --draft-model {shlex.quote(options.draft_model)}"
    turns_by_streams = {num_streams: options.turns or usual for num_streams, usual in _TURNS_BY_STREAMS.items()}
    with (
        running(preheat_command(options.model, plain_flags)) as plain,
        running(preheat_command(options.model, flags)) as drafting,
    ):
        questions = Prompts(Path(os.environ["PREHEAT_TEST_DATA"]) / "prompts").questions("qa")
        asyncio.run(measure(plain.base_url, drafting.base_url, questions, turns_by_streams))


if __name__ == "__main__":
    main()
