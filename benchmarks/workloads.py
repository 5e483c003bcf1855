"""The reference workloads. docs/performance.md describes them."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from benchmarks.client import Client, Messages, said_by

LONG_TOKENS = 7950  # With a question and a template, this makes a prompt of about 8,000.


class Figure(NamedTuple):
    name: str
    higher_is_better: bool


Results = dict[Figure, float]


class Prompts:
    """Spec-Bench's questions and tau-bench's airline conversations. Another `variant` picks other ones."""

    def __init__(self, folder: Path, variant: int = 0, tokenizer: Tokenizer | None = None) -> None:
        self._folder = folder
        self.variant = variant
        self._tokenizer = tokenizer

    def questions(self, *categories: str) -> list[str]:
        return [row["turns"][0] for row in self._rows("spec_bench.jsonl") if row["category"] in categories]

    def conversations(self) -> list[Messages]:
        return [row["messages"] for row in self._rows("tau_airline.jsonl") if row["trial"] == 0]

    def document(self) -> str:
        return "\n\n".join(self.pick(self.questions("summarization"), 8))[:9000]

    def long_document(self) -> str:
        """It is cut with the model's tokenizer, and shares no text with `document`."""
        assert self._tokenizer
        text = "\n\n".join(self.pick(self.questions("rag"), 20))
        _, stop = self._tokenizer.encode(text).offsets[LONG_TOKENS]
        return text[:stop]

    def pick(self, items: list[Any], count: int) -> list[Any]:
        return [items[(self.variant * count + index) % len(items)] for index in range(count)]

    def _rows(self, name: str) -> list[Any]:
        with (self._folder / name).open(encoding="utf-8") as lines:
            return list(map(json.loads, lines))


async def chat(client: Client, prompts: Prompts) -> Results:
    tokens, seconds = 0, 0.0
    for question in prompts.questions("writing", "reasoning", "coding", "stem", "humanities")[prompts.variant % 5 :: 5]:
        timing = await client.time(said_by("user", question), 96)
        tokens, seconds = tokens + timing.output_tokens - 1, seconds + timing.decode_seconds
    return {Figure("chat, tokens/s", True): tokens / seconds}


async def batch(client: Client, prompts: Prompts) -> Results:
    async def answer(question: str) -> int:
        return (await client.time(said_by("user", question), 64)).output_tokens

    questions = prompts.pick(prompts.questions("qa"), 16)
    return {Figure("batch, tokens/s", True): await _output_rate(list(map(answer, questions)))}


async def document(client: Client, prompts: Prompts) -> Results:
    text = prompts.document()
    results = {}
    for state, task in (("cold", "Who is mentioned first?"), ("warm", "Give the text a title.")):
        timing = await client.time(said_by("user", f"{text}\n\n{task}"), 4)
        results[Figure(f"document {state}, s", False)] = timing.first_token_seconds
    return results


async def long(client: Client, prompts: Prompts) -> Results:
    timing = await client.time(said_by("user", f"{prompts.long_document()}\n\nSummarize all of this at length."), 48)
    return {
        Figure("long cold, s", False): timing.first_token_seconds,
        Figure("long, tokens/s", True): (timing.output_tokens - 1) / timing.decode_seconds,
    }


async def agent(client: Client, prompts: Prompts) -> Results:
    async def serve_customer(recording: Messages) -> int:
        history, tokens = [recording[0]], 0
        for said in [message["content"] for message in recording if message["role"] == "user"][:4]:
            history += said_by("user", said)
            timing = await client.time(history, 48)
            history += said_by("assistant", timing.text)
            tokens += timing.output_tokens
        return tokens

    recordings = prompts.pick(prompts.conversations(), 8)
    return {Figure("agent, tokens/s", True): await _output_rate(list(map(serve_customer, recordings)))}


async def _output_rate(users: list[Awaitable[int]]) -> float:
    started_at = time.perf_counter()
    return sum(await asyncio.gather(*users)) / (time.perf_counter() - started_at)


WORKLOADS: dict[str, Callable[[Client, Prompts], Awaitable[Results]]] = {
    "chat": chat,
    "batch": batch,
    "document": document,
    "agent": agent,
    "long": long,
}
