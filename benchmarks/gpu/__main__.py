"""Checks, tests and times a GPU within a limit of time, the most informative stage first.

Each result goes to report.txt as it comes, and all else to log.txt. So a run that is cut short loses nothing.
"""

import argparse
import contextlib
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple, TextIO

import psutil

_ROOT = Path(__file__).parents[2]
_SMALL_ROWS = "^0.6B"
_LARGE_ROWS = "^8B"
_MIXTURE_ROWS = "^30B"
_FAMILY_TESTS = "tests/gpu/test_every_family.py"


class Stage(NamedTuple):
    name: str
    arguments: list[str]
    """Python's."""
    share: float
    """The most that it may take of the run's time, so that one that hangs leaves room for the others."""


def all_stages(options: argparse.Namespace, models: Path) -> list[Stage]:
    def measure(stage: str, *patterns: str) -> list[str]:
        flags = [f"--data={options.data}", f"--models={models}", *(f"--rows={each}" for each in patterns)]
        return ["-m", "benchmarks.gpu.measure", stage, *flags, *["--trial"] * options.trial]

    def check(model: str) -> list[str]:
        device = "cpu" if options.trial else "cuda"
        return ["-m", "preheat", "check", str(models / model), "--random-weights", "--device", device]

    def pytest(*arguments: str) -> list[str]:
        # A trial would spend its time in Triton's interpreter.
        chosen = ["tests/gpu/test_memory.py"] if options.trial else arguments
        return ["-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider", *chosen]

    # Compiling for other cards needs no GPU, and each family has kernels of its own to compile.
    tests = pytest("tests/gpu", "--ignore=tests/gpu/test_compiling.py", f"--ignore={_FAMILY_TESTS}")
    stages = [
        Stage("check 0.6B", check("qwen3-0.6b"), 0.45),
        Stage("rows 0.6B", measure("ours", _SMALL_ROWS, options.rows), 0.35),
        Stage("tests", tests, 0.4),
        Stage("check 8B", check("qwen3-8b"), 0.3),
        Stage("rows 8B", measure("ours", _LARGE_ROWS, options.rows), 0.4),
        Stage("check 30B", check("qwen3-30b-a3b"), 0.4),
        Stage("rows 30B", measure("ours", _MIXTURE_ROWS, options.rows), 0.4),
        Stage("families", pytest(_FAMILY_TESTS), 0.4),
        Stage("profile", measure("profile"), 0.2),
        Stage("transformers", measure("peer", options.rows), 0.4),
    ]
    wanted = [stage for stage in stages if options.stages.search(stage.name)]
    if len(wanted) == 1:
        wanted = [wanted[0]._replace(share=1)]
    return [Stage("configs", measure("models"), 0.2), *wanted]


def run_stage(stage: Stage, seconds: float, report: TextIO, log: TextIO) -> str:
    """Returns how it ended."""
    command = [sys.executable, "-u", *stage.arguments]
    was_stopped = threading.Event()
    with psutil.Popen(command, cwd=_ROOT, stdout=subprocess.PIPE, stderr=log, text=True) as process:

        def stop() -> None:
            was_stopped.set()
            for member in [*process.children(recursive=True), process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()

        timer = threading.Timer(seconds, stop)
        timer.start()
        try:
            for line in process.stdout:
                _say(report, line.rstrip())
            status = process.wait()
        finally:
            timer.cancel()
    if was_stopped.is_set():
        return "OUT OF TIME"
    return "FAILED" if status else "done"


def _say(report: TextIO, line: str) -> None:
    print(line, flush=True)
    print(line, file=report, flush=True)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("PREHEAT_TEST_DATA"), help="holds qwen3-0.6b/")
    parser.add_argument("--out", type=Path, default="dist/gpu-results", help="the folder for the report and the log")
    parser.add_argument("--minutes", type=float, default=9, help="for the whole run")
    parser.add_argument("--stages", type=re.compile, default="", metavar="PATTERN", help="only the stages that match")
    parser.add_argument("--rows", default="", metavar="PATTERN", help="only the rows that match")
    parser.add_argument("--trial", action="store_true", help="try this command on a CPU, with everything tiny")
    options = parser.parse_args()
    if options.data is None:
        parser.error("name the folder of test data with --data or PREHEAT_TEST_DATA")
    options.data = options.data.resolve()
    return options


def main() -> None:
    options = parse_options()
    options.out.mkdir(parents=True, exist_ok=True)
    total_seconds = 60 * options.minutes
    ends_at = time.monotonic() + total_seconds
    outcomes: dict[str, str] = {}
    with (
        (options.out / "report.txt").open("w") as report,
        (options.out / "log.txt").open("w") as log,
        tempfile.TemporaryDirectory() as models,
    ):
        if options.trial:
            _say(report, "This is a trial on the CPU. Its figures mean nothing.")
        for stage in all_stages(options, Path(models)):
            started_at = time.monotonic()
            if started_at >= ends_at:
                outcomes[stage.name] = "NOT REACHED"
                continue
            for file in (report, log):
                print(f"\n== {stage.name}", file=file, flush=True)
            print(f"\n== {stage.name}", flush=True)
            outcome = run_stage(stage, min(stage.share * total_seconds, ends_at - started_at), report, log)
            outcomes[stage.name] = f"{outcome} after {time.monotonic() - started_at:.0f} s"
        _say(report, f"\n== Summary. The details are in {options.out / 'log.txt'}")
        for name, outcome in outcomes.items():
            _say(report, f"{name}: {outcome}")
    sys.exit(not all(outcome.startswith("done") for outcome in outcomes.values()))


if __name__ == "__main__":
    main()
