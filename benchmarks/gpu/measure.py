"""One stage of the GPU run, in a process of its own. It prints each figure as soon as it has it."""

import argparse
import gc
import re
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby
from pathlib import Path

import httpx
import torch
import uvloop

from benchmarks.gpu import workloads
from benchmarks.gpu.limits import Limits
from benchmarks.gpu.peer import Peer
from benchmarks.gpu.rows import MODELS, SMALL, Row, all_rows
from benchmarks.gpu.steps import print_profiles
from benchmarks.servers import Server, preheat_command, running
from benchmarks.workloads import Prompts

_TINY = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "moe_intermediate_size": 16,
    "num_hidden_layers": 1,
    "head_dim": 16,
}


def _report(name: str, measure: Callable[[], float | None], notes: list[str]) -> bool:
    """One failure must not cost the rest of the run."""
    try:
        print(f"{name}: {_number(measure())} ({'; '.join(notes)})", flush=True)
    except Exception:
        traceback.print_exc()
        print(f"{name}: FAILED", flush=True)
        return False
    return True


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:,.{0 if value >= 100 else 1}f}"


def _ask(row: Row, server: Server) -> float | None:
    return uvloop.run(row.ours(server.base_url)) if row.ours else server.start_seconds


def _notes(row: Row, server: Server) -> list[str]:
    """They name the path, since a server that has stepped down still answers."""
    health = httpx.get(server.base_url.removesuffix("v1") + "health").json()
    notes = [f"path {health.get('path', health['status'])}"]
    if row.limit:
        notes.append(f"limit {_number(row.limit)}")
    if row.target:
        notes.append(f"target on an H100: {row.target}")
    return notes


def measure_ours(rows: list[Row], models: Path, device: torch.device) -> Iterator[bool]:
    for setup, some in groupby(rows, lambda row: row.setup):
        # Random weights soon repeat themselves, which would flatter drafts.
        flags = f"--random-weights --no-speculation --device {device} --data-dir {{scratch}} {setup.flags}"
        command = preheat_command(str(models / setup.model), flags)
        with running(workloads.changed_worker(setup.change, command) if setup.change else command) as server:
            for row in some:
                yield _report(row.name, partial(_ask, row, server), _notes(row, server))
        time.sleep(2)  # the driver takes a moment to free a killed worker's memory


def measure_peer(rows: list[Row], models: Path, device: torch.device) -> Iterator[bool]:
    for model, some in groupby((row for row in rows if row.peer), lambda row: row.setup.model):
        peer = Peer(models / model, device)
        for row in some:
            assert row.peer
            yield _report(row.name, partial(row.peer, peer), ["transformers"])
            _free_memory()


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=["models", "ours", "peer", "profile"])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--models", type=Path, required=True, help="where the stage `models` puts the configs")
    parser.add_argument("--rows", type=re.compile, action="append", default=[], help="each row must match them all")
    parser.add_argument("--trial", action="store_true")
    options = parser.parse_args()
    device = torch.device("cpu" if options.trial else "cuda")
    shrink = 16 if options.trial else 1
    if options.stage == "models":
        for name in MODELS:
            workloads.checkpoint(options.data, name, options.models, _TINY if options.trial else {})
        return
    if options.stage == "profile":
        with torch.inference_mode():
            print_profiles(options.models / SMALL, device.type, shrink)
        return

    limits = Limits.measure(device, shrink)
    _free_memory()
    traffic = workloads.Traffic(Prompts(options.data / "prompts"), shrink)
    configs = {name: workloads.read_config(options.models / name) for name in MODELS}
    rows = [row for row in all_rows(traffic, configs, limits) if all(each.search(row.name) for each in options.rows)]
    if options.stage == "ours":
        print(limits, flush=True)
    measure = measure_ours if options.stage == "ours" else measure_peer
    outcomes = list(measure(rows, options.models, device))
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
