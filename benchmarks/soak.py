"""Mixed dialects, hang-ups and a tiny cache, for a quarter of an hour. Each answer is checked against a cold one."""

import argparse
import asyncio
import json
import os
import random
import time
from collections import Counter
from pathlib import Path
from typing import Any

import httpx

from benchmarks.servers import Server, preheat_command, running
from benchmarks.workloads import Prompts

Json = dict[str, Any]

_NUM_USERS, _NUM_CASES, _NUM_READINGS = 6, 40, 10
_FLAGS = "--data-dir {scratch} --cache-device 16MiB --cache-disk 24MiB --no-request-log"
_PATHS = ("/v1/chat/completions", "/v1/responses", "/v1/messages")


def make_cases(prompts: Prompts) -> list[Json]:
    rng, openings = random.Random(0), [text[:400] for text in prompts.questions("summarization")[:5]]
    extras: list[Json] = [
        {},
        {},
        {"temperature": 0.8, "seed": 1, "dry_multiplier": 0.8},
        {"guided_regex": "[A-Za-z ,]{40}"},
    ]
    questions = prompts.questions("qa")[:_NUM_CASES]
    return [
        {"text": f"{rng.choice(openings)}\n\n{question}", "temperature": 0} | rng.choice(extras)
        for question in questions
    ]


def text_in(document: Json) -> str:
    """Of a whole reply or of an event, in any of the three dialects."""
    if choices := document.get("choices"):
        return str((choices[0].get("message") or choices[0]["delta"]).get("content") or "")
    if document.get("object") == "response":
        return "".join(part["text"] for item in document["output"] for part in item["content"])
    if document.get("type") == "message":
        return "".join(block["text"] for block in document["content"])
    delta = document.get("delta", "")
    return str(delta if isinstance(delta, str) else delta.get("text", ""))


async def answer(http: httpx.AsyncClient, case: Json, path: str, **fields: object) -> str:
    asked = {"input": case["text"], "messages": [{"role": "user", "content": case["text"]}]}
    body = case | asked | {"text": None, "max_tokens": 24, "max_output_tokens": 24} | fields
    response = (await http.post(path, json=body)).raise_for_status()
    lines = (line.removeprefix("data: ") for line in response.text.split("\n"))
    return "".join(text_in(json.loads(line)) for line in lines if line.startswith("{"))


async def soak(server: Server, cases: list[Json], seconds: float) -> None:
    rng, endings, megabytes = random.Random(1), Counter[str](), list[int]()
    async with httpx.AsyncClient(base_url=server.base_url.removesuffix("/v1"), timeout=300) as http:
        expected = [await answer(http, case, _PATHS[0], cache_salt=f"cold {index}") for index, case in enumerate(cases)]
        stop_at = time.monotonic() + seconds

        async def keep_asking() -> None:
            while time.monotonic() < stop_at:
                index, patience = rng.randrange(len(cases)), rng.uniform(0, 1.5) if rng.random() < 0.2 else None
                fields = {"stream": rng.random() < 0.5, "cache_salt": rng.choice(["", "", "", "other"])}
                try:
                    text = await asyncio.wait_for(answer(http, cases[index], rng.choice(_PATHS), **fields), patience)
                    endings["right" if text == expected[index] else "WRONG"] += 1
                except TimeoutError:
                    endings["hung up"] += 1
                except httpx.HTTPError as error:
                    endings[f"FAILED: {error}"] += 1

        async def watch_memory() -> None:
            for _ in range(_NUM_READINGS):
                await asyncio.sleep(seconds / _NUM_READINGS)
                megabytes.append(round(server.resident_bytes() / 1e6))

        await asyncio.gather(watch_memory(), *(keep_asking() for _ in range(_NUM_USERS)))
        counted = (
            "preheat_preemptions",
            "preheat_worker_restarts",
            "preheat_cache_hit_tokens_total",
            "preheat_cache_misses_total",
        )
        print(*(line for line in (await http.get("/metrics")).text.splitlines() if line.startswith(counted)), sep="\n")
    print(f"Requests: {dict(endings)}\nMemory in MB, at each tenth of the time: {megabytes}")
    if endings.keys() - {"right", "hung up"}:
        raise SystemExit(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--minutes", type=float, default=15)
    options = parser.parse_args()
    cases = make_cases(Prompts(Path(os.environ["PREHEAT_TEST_DATA"]) / "prompts"))
    with running(preheat_command(options.model, _FLAGS)) as server:
        asyncio.run(soak(server, cases, 60 * options.minutes))


if __name__ == "__main__":
    main()
