"""What the server's Python allows on a GPU of any speed: the GPU workloads, on a device that takes no time.

It needs no GPU. It leaves out the calls into CUDA, and the launching of steps too large for a graph.
"""

import argparse
import os
import tempfile
from collections.abc import Callable, Coroutine
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import psutil
import uvloop
from numpy.typing import NDArray

from benchmarks.gpu import workloads
from benchmarks.gpu.workloads import QWEN3_SAMPLING, Traffic, changed_worker
from benchmarks.servers import preheat_command, running
from benchmarks.workloads import Prompts

_CACHE = "--cache-device 2GiB --cache-ram 1GiB --cache-disk 0"
CASES: dict[str, Callable[[str, Traffic], Coroutine[Any, Any, float]]] = {
    "One stream, tokens/s": lambda url, traffic: workloads.stream_rate(url, traffic, {}),
    "One stream with Qwen3's sampling, tokens/s": lambda url, traffic: workloads.stream_rate(
        url, traffic, QWEN3_SAMPLING
    ),
    "256 requests, tokens/s": lambda url, traffic: workloads.output_rate(url, traffic.batch()),
    "64 streams on one prefix, tokens/s": lambda url, traffic: workloads.shared_rate(url, traffic, 1),
    "Cold first token, ms": workloads.cold_milliseconds,
    "Warm first token, ms": workloads.warm_milliseconds,
}


def _cpu_seconds(processes: list[psutil.Process]) -> NDArray[np.float64]:
    return np.array([sum(process.cpu_times()[:2]) for process in processes])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("PREHEAT_TEST_DATA"), help="holds qwen3-0.6b/")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--flags", default="", help="for `preheat serve`")
    options = parser.parse_args()
    if options.data is None:
        parser.error("name the folder of test data with --data or PREHEAT_TEST_DATA")
    traffic = Traffic(Prompts(options.data / "prompts"))
    with tempfile.TemporaryDirectory() as scratch:
        folder = workloads.checkpoint(options.data, "qwen3-0.6b", Path(scratch), {"num_hidden_layers": 1})
        flags = f"--random-weights --data-dir {{scratch}} {_CACHE} {options.flags}"
        with running(changed_worker("without_device", preheat_command(str(folder), flags))) as server:
            assert server.process
            processes = [server.process, *server.process.children()]
            print("| | Median | Range | API's CPU, s | Worker's CPU, s |\n|---|---|---|---|---|")
            for name, case in CASES.items():
                before = _cpu_seconds(processes)
                figures = [uvloop.run(case(server.base_url, traffic)) for _ in range(options.rounds)]
                api, worker = (_cpu_seconds(processes) - before) / options.rounds
                spread = f"{min(figures):,.1f} to {max(figures):,.1f}"
                print(f"| {name} | {median(figures):,.1f} | {spread} | {api:.2f} | {worker:.2f} |", flush=True)


if __name__ == "__main__":
    main()
