"""What is sent, and how a server is timed on it. Prompts are random token ids, but for the chat."""

import asyncio
import json
import os
import random
import shlex
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import NamedTuple

import transformers

from benchmarks.gpu.client import Json, Reply, stream
from benchmarks.workloads import Prompts
from preheat_model.families.registry import read_spec
from preheat_model.spec import ModelSpec

QWEN3_SAMPLING: Json = {"temperature": 0.6, "top_k": 20, "top_p": 0.95}
_TEXT_TOKENS = range(256, 150_000)


class Request(NamedTuple):
    prompt: list[int]
    max_tokens: int
    temperature: float = 0

    def as_json(self) -> Json:
        return self._asdict() | {"top_k": 0, "top_p": 1}


def checkpoint(data: Path, name: str, scratch: Path, changes: Json) -> Path:
    """A folder with that model's config, and with Qwen3's tokenizer."""
    folder = scratch / name
    transformers.AutoTokenizer.from_pretrained(data / "qwen3-0.6b").save_pretrained(folder)
    shutil.copyfile(data / "qwen3-0.6b/generation_config.json", folder / "generation_config.json")
    config = json.loads((data / name / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def read_config(folder: Path) -> ModelSpec:
    return read_spec(json.loads((folder / "config.json").read_text()))


def changed_worker(change: str, command: str) -> str:
    """The server's command, with that function of `workers` applied to its worker."""
    here = Path(__file__).parent
    path = os.pathsep.join(filter(None, [str(here / "hook"), str(here.parent.parent), os.environ.get("PYTHONPATH")]))
    return f"env BENCHMARK_WORKER={change} PYTHONPATH={shlex.quote(path)} {command}"


@dataclass
class Traffic:
    """No call repeats an earlier prompt. `shrink` divides all sizes, for trying the benchmark itself."""

    prompts: Prompts
    shrink: int = 1
    rng: random.Random = field(default_factory=random.Random)

    def ids(self, count: int) -> list[int]:
        return self.rng.choices(_TEXT_TOKENS, k=max(count // self.shrink, 1))

    def one_stream(self) -> Request:
        """Its context is 512 tokens on average."""
        return Request(self.ids(384), 256 // self.shrink)

    def batch(self) -> list[Request]:
        """The lengths are the same at every call."""
        length = random.Random(0).randint
        return [
            Request(self.ids(length(100, 1024)), length(100, 1024) // self.shrink, 0.6)
            for _ in range(256 // self.shrink)
        ]

    def on_prefixes(self, count: int) -> list[Request]:
        prefixes = [self.ids(8192) for _ in range(count)]
        return [
            Request(prefixes[i % count] + self.ids(8), 256 // self.shrink, 0.6)
            for i in range(max(64 // self.shrink, count))
        ]

    def long_prompt(self) -> Request:
        return Request(self.ids(8192), 1)

    def long_chat(self) -> list[Json]:
        """About 8,192 tokens in 40 messages."""
        words = " ".join(self.prompts.questions("summarization")).split()
        size = 155 // self.shrink
        first = self.rng.randrange(len(words) - 40 * size)
        texts = [" ".join(words[first + index * size :][:size]) for index in range(40)]
        return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


async def stream_rate(url: str, traffic: Traffic, sampling: Json) -> float:
    """Tokens a second after the first."""
    replies = [await stream(url, traffic.one_stream().as_json() | sampling) for _ in range(6)]
    return median((reply.num_tokens - 1) / (reply.ended_at - reply.first_token_at) for reply in replies[1:])


async def output_rate(url: str, requests: list[Request]) -> float:
    replies = await asyncio.gather(*(stream(url, request.as_json()) for request in requests))
    seconds = max(reply.ended_at for reply in replies) - min(reply.sent_at for reply in replies)
    return sum(reply.num_tokens for reply in replies) / seconds


async def streams_rate(url: str, traffic: Traffic, count: int) -> float:
    return median([await output_rate(url, [traffic.one_stream() for _ in range(count)]) for _ in range(3)])


async def shared_rate(url: str, traffic: Traffic, num_prefixes: int) -> float:
    """With the prefixes already cached."""
    requests = traffic.on_prefixes(num_prefixes)
    await output_rate(url, [request._replace(max_tokens=1) for request in requests[:num_prefixes]])
    return await output_rate(url, requests)


async def cold_milliseconds(url: str, traffic: Traffic) -> float:
    """The first two prompts teach the scheduler how quick the device is."""
    return _milliseconds([await _after_a_rest(url, traffic.long_prompt().as_json()) for _ in range(7)][2:])


async def warm_milliseconds(url: str, traffic: Traffic) -> float:
    """For each next turn of a long chat."""
    messages = traffic.long_chat()
    replies = []
    for question in traffic.prompts.questions("qa")[:12]:
        messages.append({"role": "user", "content": question})
        replies.append(await _after_a_rest(url, {"messages": messages, "max_tokens": 1}))
        messages.append({"role": "assistant", "content": "I do not know."})
    return _milliseconds(replies[1:])


async def from_ram_milliseconds(url: str, traffic: Traffic) -> float:
    """The device must have room for fewer than two such prompts."""
    requests = [traffic.long_prompt().as_json() for _ in range(3)]
    replies = []
    for request in requests * 3:
        replies.append(await stream(url, request))
        await asyncio.sleep(3)  # for its pages to be written behind
    for reply in replies[3:]:
        if (tiers := reply.receipt["cache_report"]["tiers"])["ram"] < 0.9 * reply.receipt["usage"]["prompt_tokens"]:
            raise RuntimeError(f"The prompt did not come from RAM: {tiers}")
    return _milliseconds(replies[3:])


async def _after_a_rest(url: str, request: Json) -> Reply:
    await asyncio.sleep(0.1)
    return await stream(url, request)


def _milliseconds(replies: list[Reply]) -> float:
    return 1000 * median(reply.first_token_at - reply.sent_at for reply in replies)
