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

OURS = "Preheat"


async def measure(server: Server, workloads: list[str], prompts: Prompts) -> Results:
    async with connected(server.base_url) as client:
        results: Results = {}
        for name in workloads:
            results |= await WORKLOADS[name](client, prompts)
    if server.start_seconds:
        results[Figure("start, s", False)] = server.start_seconds
        results[Figure("memory at the end, MB", False)] = server.resident_bytes() / 1e6
    return results


def table(rounds: dict[Figure, dict[str, list[float]]], names: list[str]) -> str:
    """Medians in Markdown. In brackets: how many times better Preheat is, as the median of the rounds' ratios."""
    lines = [["", *names], ["---"] * (len(names) + 1)]
    for figure, by_server in rounds.items():
        cells = {name: f"{median(values):.{3 if median(values) < 1000 else 5}g}" for name, values in by_server.items()}
        for name in by_server.keys() - {OURS}:
            ratios = (ours / theirs for ours, theirs in zip(by_server[OURS], by_server[name], strict=True))
            cells[name] += f" ({median(ratios) ** (1 if figure.higher_is_better else -1):.2f}x)"
        lines.append([figure.name, *(cells.get(name, "") for name in names)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--flags", default="", help="more flags for `preheat serve`")
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=COMMAND", help="or NAME=URL; repeatable")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3, help="each round has its own prompts and fresh servers")
    parser.add_argument("--data", type=Path, default=os.environ.get("PREHEAT_TEST_DATA"), help="holds prompts/")
    options = parser.parse_args()
    if options.data is None:
        parser.error("name the folder that holds prompts/ with --data or PREHEAT_TEST_DATA")
    if not all("=" in peer for peer in options.peer):
        parser.error("--peer takes NAME=COMMAND or NAME=URL")

    commands = {OURS: preheat_command(options.model, f"--data-dir {{scratch}} {options.flags}")}
    commands |= dict(peer.split("=", 1) for peer in options.peer)
    rounds: dict[Figure, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for variant in range(options.rounds):
        for name, command in commands.items():
            with running(command) as server:
                results = asyncio.run(measure(server, options.workloads, Prompts(options.data / "prompts", variant)))
            print(name, {figure.name: round(value, 3) for figure, value in results.items()}, file=sys.stderr)
            for figure, value in results.items():
                rounds[figure][name].append(value)
    print(table(rounds, list(commands)))


if __name__ == "__main__":
    main()
