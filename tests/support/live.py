"""A real `preheat serve` process."""

import inspect
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import anthropic
import httpx
import openai
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

COMMAND = [sys.executable, "-m", "preheat", "serve"]
_UNUSED_DATA_DIR = tempfile.TemporaryDirectory()  # so that no test can touch the user's own


def environment(**extra):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PREHEAT_")}
    return inherited | {"PREHEAT_DATA_DIR": _UNUSED_DATA_DIR.name} | extra


def require(program, name):
    if not program:
        (pytest.fail if os.environ.get("PREHEAT_TEST_ALL") else pytest.skip)(f"needs {name}")
    return program


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return result


def user(text):
    return [{"role": "user", "content": text}]


class LiveServer:
    def __init__(self, *arguments, api_key="unused", **variables):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name) / "log"
        with self._log.open("w") as log:
            command = [
                *COMMAND,
                "--port",
                "0",
                "--device",
                "cpu",
                "--data-dir",
                self._folder.name + "/data",
                *map(str, arguments),
            ]
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=environment(**variables))
        wait_for(lambda: "curl" in self.log or self.process.poll() is not None)
        assert self.process.poll() is None, self.log
        self.url = re.search(r"at (http://\S+)/v1", self.log)[1]
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=api_key, max_retries=0, timeout=120)
        self.anthropic = anthropic.Anthropic(base_url=self.url, api_key=api_key, max_retries=0, timeout=120)
        self.http = httpx.Client(base_url=self.url, timeout=120)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self.http.close()
        self.client.close()
        self.anthropic.close()
        self._folder.cleanup()

    def kill(self):
        """As a power cut would: neither process gets to write anything more."""
        if self.process.poll() is None:
            for process in [*psutil.Process(self.process.pid).children(), self.process]:
                process.kill()
        self.process.wait()

    def stop(self):
        self.process.terminate()
        assert self.process.wait(60) == 0

    @property
    def log(self):
        return self._log.read_text()

    @property
    def worker(self):
        (child,) = psutil.Process(self.process.pid).children()
        return child

    def ask(self, messages, **options):
        """Greedy and short unless told otherwise. Options that the SDK does not know go into the body."""
        options = {"temperature": 0, "max_tokens": 12} | options
        extra = {name: options.pop(name) for name in options.keys() - _IN_THE_SDK}
        messages = user(messages) if isinstance(messages, str) else messages
        return self.client.chat.completions.create(model="any", messages=messages, extra_body=extra, **options)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return next(sample.value for sample in samples if sample.name == f"preheat_{name}" and sample.labels == labels)


_IN_THE_SDK = inspect.signature(openai.resources.chat.Completions.create).parameters.keys()


def events_of(response):
    return [
        json.loads(line[5:]) for line in response.raise_for_status().text.splitlines() if line.startswith("data: {")
    ]


def cached(reply):
    return reply.usage.prompt_tokens_details.cached_tokens


def answer(reply):
    """Text and logprobs, to be compared bit for bit."""
    return [(choice.message.content, choice.logprobs) for choice in reply.choices]


def streamed_text(chunks):
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)


def output_of(module, *arguments):
    """Runs a module with Triton's compiler, not its interpreter."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run([sys.executable, "-m", module, *arguments], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout
