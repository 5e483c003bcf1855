"""What the largest requests take of the API process's memory, and how long /health waits meanwhile. Needs Linux.

The server has MODEL's tokenizer and template around a tiny random model, since only the API process is measured.
"""

import argparse
import re
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import httpx
import psutil
import transformers

from benchmarks.large_shapes import CONTEXT, Case, cases, wide
from benchmarks.servers import preheat_command, running
from preheat.api.usage_routes import MAX_ROWS, MAX_USER_CHARACTERS
from preheat.billing import ledger
from preheat.billing.database import Database
from preheat.billing.keys import Key
from preheat.billing.prices import Prices
from preheat.billing.receipt import PromptUse, Receipt
from preheat_model.checkpoint import Checkpoint
from preheat_model.text.tokenizer import Tokenizer

_GOAL_MB = 300
_GOAL_SECONDS = 1
_CAP_MB = 600  # The cap is on address space for data, of which threads and allocators reserve more than they touch.


class Result(NamedTuple):
    status: int
    reply_mb: float
    seconds: float
    peak_mb: float
    """Above the idle server's memory, so it includes what earlier requests have left with the allocator."""
    health_seconds: float

    @property
    def meets_goal(self) -> bool:
        return self.status < 500 and self.peak_mb < _GOAL_MB and self.health_seconds < _GOAL_SECONDS


def save_tiny_model(model: str, folder: Path) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(Checkpoint.fetch_any(model).folder)
    tokenizer.save_pretrained(folder)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        max_position_embeddings=CONTEXT,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    config.architectures = ["LlamaForCausalLM"]
    config.eos_token_id = tokenizer.eos_token_id
    config.save_pretrained(folder)


def fill_ledger(database: Database) -> None:
    receipt = Receipt(prices=Prices(), prompt=PromptUse(1200, 1000), output_tokens=50)
    for name, length in ("short", MAX_USER_CHARACTERS // MAX_ROWS - 1), ("long", 511):
        entries = [
            ledger.Entry(f"{name}-{row}", Key(name, name), wide("a", length), "model", "completed", receipt, row)
            for row in range(MAX_ROWS)
        ]
        with database.transaction(writes="ledger") as connection:
            ledger.record(connection, entries)


def megabytes(process: psutil.Process, field: str) -> float:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) * 1024 / 1e6


def slowest_health(url: str, is_done: threading.Event) -> float:
    slowest = 0.0
    with httpx.Client(base_url=url, timeout=None) as http:
        while not is_done.wait(0.01):
            started_at = time.perf_counter()
            http.get("/health").raise_for_status()
            slowest = max(slowest, time.perf_counter() - started_at)
    return slowest


def measure(case: Case, http: httpx.Client, process: psutil.Process, idle_mb: float) -> Result:
    body = case.body()
    http.delete("/v1/cache").raise_for_status()  # Or remembered text would spare the server its work.
    Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # This resets the peak.
    is_done = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        health = pool.submit(slowest_health, str(http.base_url), is_done)
        started_at = time.perf_counter()
        try:
            with http.stream(case.method, case.route, content=body) as response:
                reply_bytes = sum(map(len, response.iter_raw()))
        finally:
            is_done.set()
        seconds = time.perf_counter() - started_at
    peak_mb = megabytes(process, "VmHWM") - idle_mb
    return Result(response.status_code, reply_bytes / 1e6, seconds, peak_mb, health.result())


def report(case: Case, result: Result) -> None:
    figures = f"{result.status} | {result.reply_mb:.1f} | {result.seconds:.1f} | {result.peak_mb:.0f}"
    verdict = "" if result.meets_goal else " MISSED"
    print(f"| `{case.route}` | {case.shape} | {figures} | {result.health_seconds:.2f}{verdict} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", default="", help="A pattern for the route and shape, such as 'tokenize.*digits'.")
    parser.add_argument("--flags", default="", help="More flags for the server, such as a --chat-template.")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        save_tiny_model(arguments.model, folder / "model")
        tokenizer = Tokenizer(Checkpoint(folder / "model"))
        longest = max(range(tokenizer.size), key=lambda token_id: len(tokenizer.token_bytes(token_id)))
        listed = cases(longest, len(tokenizer.token_bytes(longest)))
        chosen = [case for case in listed if re.search(arguments.only, f"{case.route} {case.shape}")]
        if any(case.route.startswith("/v1/usage") for case in chosen):
            fill_ledger(Database(folder / "data"))
        flags = f"--random-weights --device cpu --threads 1 --cache-disk 0 --no-preheat --data-dir {folder / 'data'}"
        with running(preheat_command(str(folder / "model"), f"{flags} {arguments.flags}")) as server:
            assert server.process
            results = run_cases(chosen, server.base_url.removesuffix("/v1"), server.process)

    peak_mb = max(result.peak_mb for result in results)
    health_seconds = max(result.health_seconds for result in results)
    num_missed = sum(not result.meets_goal for result in results)
    print(f"\n{len(results)} requests: at most {peak_mb:.0f} MB above idle, and {health_seconds:.2f} s for /health.")
    if num_missed:
        raise SystemExit(f"{num_missed} missed the goal of {_GOAL_MB} MB and {_GOAL_SECONDS} s.")


def run_cases(chosen: list[Case], url: str, process: psutil.Process) -> list[Result]:
    results = []
    with httpx.Client(base_url=url, timeout=None, headers={"connection": "close"}) as http:
        http.post("/v1/completions", json={"prompt": "Hi"}).raise_for_status()
        idle_mb = megabytes(process, "VmRSS")
        cap = int((megabytes(process, "VmData") + _CAP_MB) * 1e6)
        process.rlimit(psutil.RLIMIT_DATA, (cap, cap))
        print(f"The idle API process takes {idle_mb:.0f} MB, and may reserve {_CAP_MB} MB more.\n")
        print("| Route | Shape | Status | Reply, MB | Time, s | Peak above idle, MB | Slowest /health, s |")
        print("|---|---|---|---|---|---|---|")
        for case in chosen:
            results.append(measure(case, http, process, idle_mb))
            report(case, results[-1])
    return results


if __name__ == "__main__":
    main()
