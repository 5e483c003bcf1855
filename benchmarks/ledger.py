"""What the ledger takes from throughput, and how long usage queries take over a million rows."""

import argparse
import asyncio
import os
import random
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.client import connected
from benchmarks.servers import preheat_command, running
from benchmarks.workloads import Prompts
from preheat.billing import ledger, statements
from preheat.billing.database import Database
from preheat.billing.keys import Key, KeyRing
from preheat.billing.prices import Prices
from preheat.billing.receipt import PromptUse, Receipt
from preheat.billing.usage import UsageQuery, read_usage

_NUM_KEYS, _NUM_USERS, _NUM_DAYS = 50, 5000, 365


async def cost_of_ledger(model: str, database: Database, flags: str, questions: list[str], rounds: int) -> list[float]:
    """At 1 and 16 streams: a key with a budget, against a server that has no folder to keep a ledger in."""
    secret = KeyRing(database).create(Key("benchmark", "benchmark", budget=10**15))
    common, shares = "--cache-disk 0 --no-speculation --no-preheat", []
    with (
        running(preheat_command(model, f"{common} --data-dir {os.devnull}/none")) as bare,
        running(preheat_command(model, f"{common} {flags}")) as metered,
    ):
        async with connected(bare.base_url) as without, connected(metered.base_url, secret) as with_ledger:
            for count, repeats in ((1, 4 * rounds), (16, rounds)):
                pairs = [
                    [
                        await each.time_together(questions[:count], 32, ignore_eos=True)
                        for each in (without, with_ledger)
                    ]
                    for _ in range(repeats)
                ]
                shares.append(median(1 - first / second for first, second in pairs[1:]))
    return shares


def fill(database: Database, num_rows: int) -> None:
    rng, receipt = random.Random(0), Receipt(prices=Prices(), prompt=PromptUse(1200, 1000), output_tokens=50)
    keys = [Key(f"key-{index}", f"tenant-{index}") for index in range(_NUM_KEYS)]
    for first in range(0, num_rows, 10_000):
        entries = [
            ledger.Entry(
                f"{rng.getrandbits(96):x}",
                keys[user % _NUM_KEYS],
                f"user-{user}",
                "model",
                "completed",
                receipt,
                row / num_rows * _NUM_DAYS * 86_400,
            )
            for row, user in enumerate(rng.choices(range(_NUM_USERS), k=10_000), first)
        ]
        with database.transaction(writes="ledger") as connection:
            ledger.record(connection, entries)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--database-url", help="an empty PostgreSQL database, which this fills")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    questions = Prompts(Path(os.environ["PREHEAT_TEST_DATA"]) / "prompts").questions("qa")
    with tempfile.TemporaryDirectory() as folder:
        database = Database(Path(folder), options.database_url)
        flags = f"--data-dir {folder}" + (f" --database-url {options.database_url}" if options.database_url else "")
        alone, together = asyncio.run(cost_of_ledger(options.model, database, flags, questions, options.rounds))
        print(f"The ledger costs {alone:.1%} of one stream's throughput, and {together:.1%} of 16 streams'.")
        fill(database, 1_000_000)
        for groups in (["key"], ["day"], ["key", "day", "model"], ["user"]):
            started_at, query = time.perf_counter(), UsageQuery(groups)
            num_rows = len(statements.as_json(query, list(read_usage(database, query)))["data"])
            print(f"By {', '.join(groups)}: {time.perf_counter() - started_at:.2f} s for {num_rows:,} rows")


if __name__ == "__main__":
    main()
