"""Times each way of calling the server, at a usual size and at ten times that. Prompts are cached beforehand."""

import argparse
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import httpx

from benchmarks.servers import preheat_command, running
from benchmarks.workloads import Prompts

Json = dict[str, Any]
Case = Callable[[int], tuple[str, Json]]

_QUESTION = "Write a long story about a lighthouse."
_ASKED = [{"role": "user", "content": _QUESTION}]


def generating(path: str, **fields: object) -> Case:
    return lambda size: (
        path,
        {"max_tokens": 16 * size, "max_output_tokens": 16 * size, "ignore_eos": True, "temperature": 0} | fields,
    )


def cases(data: Path) -> dict[str, Case]:
    prompts, tools = Prompts(data), json.loads((data / "tau_airline_tools.json").read_text())
    recorded = [message for conversation in prompts.conversations() for message in conversation[1:]] * 2
    words = " ".join(prompts.questions("summarization")).split()
    dialects: dict[str, tuple[str, Json]] = {
        "Chat": ("/v1/chat/completions", {"messages": _ASKED}),
        "Completions": ("/v1/completions", {"prompt": _QUESTION}),
        "Responses": ("/v1/responses", {"input": _QUESTION}),
        "Messages": ("/v1/messages", {"messages": _ASKED}),
    }
    found = {
        f"{name}{', streamed' * streams}, 16 tokens": generating(path, stream=streams, **fields)
        for name, (path, fields) in dialects.items()
        for streams in (False, True)
    }
    chat, scoring = "/v1/chat/completions", {"echo": True, "logprobs": 1, "max_tokens": 1}
    return found | {
        "Chat with 20 top logprobs, 16 tokens": generating(chat, messages=_ASKED, logprobs=True, top_logprobs=20),
        "Chat with `n=16`, 16 tokens each": generating(chat, messages=_ASKED, n=16),
        "Scoring a prompt of 100 words": lambda size: (
            "/v1/completions",
            {"prompt": " ".join(words[: 100 * size])} | scoring,
        ),
        "Rendering 200 messages with 14 tools": lambda size: (
            "/tokenize",
            {"messages": recorded[: 200 * size], "tools": tools},
        ),
    }


def milliseconds(http: httpx.Client, path: str, body: Json) -> float:
    times, data = list[float](), json.dumps(body)
    while len(times) < 2 or (sum(times) < 1 and len(times) < 10):
        started_at = time.perf_counter()
        http.post(path, content=data).raise_for_status()
        times.append(time.perf_counter() - started_at)
    return 1000 * median(times[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = parser.parse_args().model
    command = preheat_command(model, "--data-dir {scratch} --no-speculation --no-preheat")
    with running(command) as server, httpx.Client(base_url=server.base_url.removesuffix("/v1"), timeout=None) as http:
        print("| | Milliseconds | At ten times the size |\n|---|---|---|")
        for name, case in cases(Path(os.environ["PREHEAT_TEST_DATA"]) / "prompts").items():
            usual, large = (milliseconds(http, *case(size)) for size in (1, 10))
            print(f"| {name} | {usual:,.0f} | {large:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
