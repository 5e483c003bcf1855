"""Run the reference workloads on Preheat and on peers, one server at a time, and print the ratios.

python -m benchmarks.compare --peer 'llama.cpp=llama-server -m model.gguf --port {port}'
"""

import argparse
import asyncio
import os
import sys
from collections import defaultdict
from pathlib import Path
from statistics import median

from benchmarks.client import connected
from benchmarks.servers import Server, preheat_command, running
from benchmarks.workloads import WORKLOADS, Figure, Prompts, Results

Rounds = dict[Figure, dict[str, list[float]]]


async def measure(server: Server, workloads: list[str], prompts: Prompts) -> Results:
    async with connected(server.base_url) as client:
        results: Results = {}
        for name in workloads:
            results |= await WORKLOADS[name](client, prompts)
    if server.start_seconds:
        results[Figure("start, s", False)] = server.start_seconds
        results[Figure("memory at the end, MB", False)] = server.resident_bytes() / 1e6
    return results


def medians(rounds: Rounds, names: list[str]) -> str:
    def cell(values: list[float]) -> str:
        return f"{median(values):.{3 if median(values) < 1000 else 5}g}" if values else ""

    return markdown(
        [["", *names], *([figure.name, *(cell(by[name]) for name in names)] for figure, by in rounds.items())]
    )


def ratios(rounds: Rounds, ours: str, peers: list[str]) -> str:
    """How many times better ours is: the median of the rounds' ratios."""

    def cell(figure: Figure, mine: list[float], theirs: list[float]) -> str:
        each = [
            (first / second) ** (1 if figure.higher_is_better else -1)
            for first, second in zip(mine, theirs, strict=False)
        ]
        return f"{median(each):.2f}x" if each else ""

    lines = [[figure.name, *(cell(figure, by[ours], by[peer]) for peer in peers)] for figure, by in rounds.items()]
    return markdown([[f"{ours} against", *peers], *lines])


def markdown(lines: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(line)} |\n" for line in [lines[0], ["---"] * len(lines[0]), *lines[1:]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--ours", action="append", metavar="NAME=FLAGS", help="flags for `preheat serve`; repeatable")
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=COMMAND", help="or NAME=URL; repeatable")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3, help="each round has its own prompts and fresh servers")
    parser.add_argument("--first-variant", type=int, default=0, help="which prompts the first round gets")
    parser.add_argument("--data", type=Path, default=os.environ.get("PREHEAT_TEST_DATA"), help="holds prompts/")
    options = parser.parse_args()
    if options.data is None:
        parser.error("name the folder that holds prompts/ with --data or PREHEAT_TEST_DATA")
    if not all("=" in peer for peer in [*options.peer, *(options.ours or ())]):
        parser.error("--peer and --ours take NAME=VALUE")

    ours = dict(each.split("=", 1) for each in options.ours or ["Preheat="])
    peers = dict(each.split("=", 1) for each in options.peer)
    commands = {
        name: preheat_command(options.model, f"--data-dir {{scratch}} {flags}") for name, flags in ours.items()
    } | peers
    rounds: Rounds = defaultdict(lambda: defaultdict(list))
    for variant in range(options.first_variant, options.first_variant + options.rounds):
        for name, command in commands.items():
            with running(command) as server:
                results = asyncio.run(measure(server, options.workloads, Prompts(options.data / "prompts", variant)))
            print(name, {figure.name: round(value, 3) for figure, value in results.items()}, file=sys.stderr)
            for figure, value in results.items():
                rounds[figure][name].append(value)
    print(medians(rounds, list(commands)), *(ratios(rounds, name, list(peers)) for name in ours if peers), sep="\n")


if __name__ == "__main__":
    main()
