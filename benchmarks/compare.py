"""Run the reference workloads on Preheat and on peers, one server at a time, and print the ratios.

python -m benchmarks.compare --model model.gguf --peer 'llama.cpp=llama-server -m {model} --port {port}'

A name may be followed by the only workloads that its command is for, as in 'llama.cpp:batch,agent=...'. It may then be
given again, with other settings for other workloads. Where two of its commands run the same one, the better counts.
"""

import argparse
import asyncio
import os
import shlex
import sys
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import NamedTuple

from tokenizers import Tokenizer

from benchmarks.client import connected
from benchmarks.servers import Server, preheat_command, running
from benchmarks.workloads import WORKLOADS, Figure, Prompts, Results
from preheat_model.checkpoint import Checkpoint

Rounds = dict[Figure, dict[str, list[float]]]


class Entry(NamedTuple):
    name: str
    workloads: list[str]
    command: str


def parse_entry(text: str, workloads: list[str]) -> Entry:
    label, is_complete, command = text.partition("=")
    name, _, listed = label.partition(":")
    own = listed.split(",") if listed else workloads
    if not is_complete or not set(own) <= set(WORKLOADS):
        raise SystemExit(f"{text!r} is not NAME=VALUE or NAME:WORKLOADS=VALUE. The workloads: {','.join(WORKLOADS)}")
    return Entry(name, [each for each in workloads if each in own], command)


async def measure(server: Server, workloads: list[str], prompts: Prompts) -> Results:
    async with connected(server.base_url) as client:
        results: Results = {}
        for name in workloads:
            results |= await WORKLOADS[name](client, prompts)
    if server.start_seconds:
        results[Figure("start, s", False)] = server.start_seconds
        results[Figure("memory at the end, MB", False)] = server.resident_bytes() / 1e6
        results[Figure("memory at the peak, MB", False)] = server.peak_bytes() / 1e6
    return results


def run_round(entries: list[Entry], prompts: Prompts, rounds: Rounds) -> None:
    """A name's start and memory are those of its first command."""
    best: dict[tuple[Figure, str], float] = {}
    for name, workloads, command in entries:
        with running(command) as server:
            results = asyncio.run(measure(server, workloads, prompts))
        print(name, {figure.name: round(value, 3) for figure, value in results.items()}, file=sys.stderr)
        for figure, value in results.items():
            earlier = best.setdefault((figure, name), value)
            if not figure.name.startswith(("start", "memory")):
                best[figure, name] = (max if figure.higher_is_better else min)(earlier, value)
    for (figure, name), value in best.items():
        rounds[figure][name].append(value)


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
    usual = [name for name in WORKLOADS if name != "long"]
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=usual)
    parser.add_argument("--rounds", type=int, default=3, help="each round has its own prompts and fresh servers")
    parser.add_argument("--first-variant", type=int, default=0, help="which prompts the first round gets")
    parser.add_argument("--data", type=Path, default=os.environ.get("PREHEAT_TEST_DATA"), help="holds prompts/")
    options = parser.parse_args()
    if options.data is None:
        parser.error("name the folder that holds prompts/ with --data or PREHEAT_TEST_DATA")

    ours = [parse_entry(each, options.workloads) for each in options.ours or ["Preheat="]]
    ours = [
        each._replace(command=preheat_command(options.model, f"--data-dir {{scratch}} {each.command}")) for each in ours
    ]
    peers = [parse_entry(each, options.workloads) for each in options.peer]
    peers = [each._replace(command=each.command.replace("{model}", shlex.quote(options.model))) for each in peers]
    entries = [entry for entry in (*ours, *peers) if entry.workloads]
    tokenizer = Tokenizer.from_str(Checkpoint.fetch_any(options.model).read_text("tokenizer.json"))
    with running(ours[0].command):
        pass  # Only a first start compiles and checks the kernels, and reads the file from the disk.

    rounds: Rounds = defaultdict(lambda: defaultdict(list))
    for variant in range(options.first_variant, options.first_variant + options.rounds):
        run_round(entries, Prompts(options.data / "prompts", variant, tokenizer), rounds)
    our_names, peer_names = (list(dict.fromkeys(entry.name for entry in each)) for each in (ours, peers))
    print(medians(rounds, our_names + peer_names))
    for name in our_names if peers else ():
        print(ratios(rounds, name, peer_names))


if __name__ == "__main__":
    main()
