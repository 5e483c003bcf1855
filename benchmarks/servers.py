"""Starts a server for one round, and stops it again."""

import contextlib
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import httpx
import psutil

_START_TIMEOUT_SECONDS = 900


class Server(NamedTuple):
    base_url: str
    start_seconds: float | None = None
    process: psutil.Process | None = None

    def resident_bytes(self) -> int:
        """Over all of its processes, with shared pages counted once."""
        infos = (member.memory_full_info() for member in self._family())
        return sum(getattr(info, "pss", info.uss) for info in infos)

    def peak_bytes(self) -> int:
        """The sum of its processes' peaks, as Linux records them. It counts shared libraries once for each."""
        statuses = (Path(f"/proc/{member.pid}/status").read_text() for member in self._family())
        return sum(int(status.split("VmHWM:")[1].split()[0]) * 1024 for status in statuses)

    def _family(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)] if self.process else []


def preheat_command(model: str, flags: str) -> str:
    return f"{shlex.join([sys.executable, '-m', 'preheat', 'serve', model])} --port {{port}} {flags}"


@contextlib.contextmanager
def running(command: str) -> Iterator[Server]:
    """`command` holds `{port}` and `{scratch}`, an empty folder. Or it is the base URL of a server that is up."""
    if command.startswith(("http://", "https://")):
        yield Server(command)
        return
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryFile("w+") as log, tempfile.TemporaryDirectory() as scratch:
        started_at = time.perf_counter()
        arguments = shlex.split(command.replace("{port}", str(port)).replace("{scratch}", scratch))
        process = subprocess.Popen(arguments, stdout=log, stderr=log, start_new_session=True)
        try:
            with httpx.Client(base_url=f"http://127.0.0.1:{port}") as http:
                while not _is_healthy(http):
                    if process.poll() is not None or time.perf_counter() > started_at + _START_TIMEOUT_SECONDS:
                        log.seek(0)
                        raise SystemExit(f"{command} did not start:\n{log.read()[-2000:]}")
                    time.sleep(0.1)
            yield Server(f"http://127.0.0.1:{port}/v1", time.perf_counter() - started_at, psutil.Process(process.pid))
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _is_healthy(http: httpx.Client) -> bool:
    try:
        return http.get("/health").is_success
    except httpx.TransportError:
        return False
