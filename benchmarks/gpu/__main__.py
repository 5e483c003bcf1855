"""Run the GPU tests, then print each GPU workload's figure beside its limit on this card and beside `transformers`."""

import argparse
import gc
import os
import re
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from functools import partial
from itertools import groupby
from pathlib import Path

import torch
import uvloop

from benchmarks.compare import markdown
from benchmarks.gpu import workloads
from benchmarks.gpu.limits import Limits
from benchmarks.gpu.peer import Peer
from benchmarks.gpu.rows import LARGE, SMALL, Row, all_rows
from benchmarks.gpu.steps import print_profiles
from benchmarks.servers import Server, preheat_command, running
from benchmarks.workloads import Prompts

_FAILED = "failed"


def _cell(name: str, measure: Callable[[], float | None]) -> str:
    """One failure must not cost the rest of the run."""
    try:
        cell = _number(measure())
    except Exception:
        traceback.print_exc()
        cell = _FAILED
    print(f"{name}: {cell}", file=sys.stderr, flush=True)
    return cell


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:,.{0 if value >= 100 else 1}f}"


def _ask(row: Row, server: Server) -> float | None:
    return uvloop.run(row.ours(server.base_url)) if row.ours else server.start_seconds


def measure_ours(rows: list[Row], folders: dict[str, Path], device: str) -> dict[str, str]:
    cells: dict[str, str] = {}
    for setup, some in groupby(rows, lambda row: row.setup):
        # Random weights soon repeat themselves, which would flatter drafts.
        flags = f"--random-weights --no-speculation --device {device} --data-dir {{scratch}} {setup.flags}"
        command = preheat_command(str(folders[setup.model]), flags)
        with running(workloads.changed_worker(setup.change, command) if setup.change else command) as server:
            cells |= {row.name: _cell(row.name, partial(_ask, row, server)) for row in some}
        time.sleep(2)  # the driver takes a moment to free a killed worker's memory
    return cells


def measure_peer(rows: list[Row], folder: Path, device: torch.device) -> dict[str, str]:
    peer, cells = Peer(folder, device), {}
    for row in rows:
        if row.peer:
            cells[row.name] = _cell(f"transformers, {row.name}", partial(row.peer, peer))
            _free_memory()
    return cells


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("PREHEAT_TEST_DATA"), help="holds qwen3-0.6b/")
    parser.add_argument("--rows", type=re.compile, default="", metavar="PATTERN", help="only the rows that match")
    parser.add_argument("--no-tests", action="store_true")
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--profile", action="store_true", help="also say where single steps spend their time")
    parser.add_argument("--trial", action="store_true", help="try this command on a CPU, with everything tiny")
    options = parser.parse_args()
    if options.data is None:
        parser.error("name the folder of test data with --data or PREHEAT_TEST_DATA")
    if not (options.trial or torch.cuda.is_available()):
        parser.error("torch finds no CUDA GPU. `python -m benchmarks.gpu.host` times all but the GPU's part.")
    return options


def main() -> None:
    options = parse_options()
    device, shrink = (torch.device("cpu"), 16) if options.trial else (torch.device("cuda"), 1)
    tests = [sys.executable, "-m", "pytest", "-q", str(Path(__file__).parents[2] / "tests/gpu")]
    has_failed = not options.no_tests and subprocess.run(tests).returncode != 0
    limits, traffic = Limits.measure(device, shrink), workloads.Traffic(Prompts(options.data / "prompts"), shrink)
    _free_memory()

    with tempfile.TemporaryDirectory() as scratch:
        tiny = (
            {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 16}
            if options.trial
            else {}
        )
        folders = {name: workloads.checkpoint(options.data, name, Path(scratch), tiny) for name in (SMALL, LARGE)}
        models = {name: workloads.read_config(folder) for name, folder in folders.items()}
        rows = [row for row in all_rows(traffic, models, limits) if options.rows.search(row.name)]
        ours, theirs = measure_ours(rows, folders, device.type), dict[str, str]()
        for name, folder in folders.items():
            if not options.no_peer and (some := [row for row in rows if row.setup.model == name]):
                theirs |= measure_peer(some, folder, device)
        if options.profile:
            _free_memory()
            with torch.inference_mode():
                print_profiles(folders[SMALL], device.type, shrink)

    card = "A trial on the CPU, whose figures mean nothing" if options.trial else torch.cuda.get_device_name()
    verdict = "FAILED" if has_failed else "did not run" if options.no_tests else "passed"
    print(f"\n{card}. Random weights, torch {torch.__version__}. The tests {verdict}.")
    print(f"It reads {limits.read_rate / 1e9:,.0f} GB/s, loads {limits.upload_rate / 1e9:.0f} GB/s from RAM,", end=" ")
    print(f"and multiplies at {limits.flops / 1e12:,.0f} TFLOP/s.\n")
    lines = [[row.name, ours[row.name], _number(row.limit), theirs.get(row.name, ""), row.target] for row in rows]
    print(markdown([["", "Preheat", "Limit", "transformers", "Target on an H100"], *lines]))
    sys.exit(has_failed or _FAILED in [*ours.values(), *theirs.values()])


if __name__ == "__main__":
    main()
