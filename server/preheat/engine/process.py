"""One worker process, as the API process sees it: its messages, its deadline and its end."""

import asyncio
import contextlib
import math
import os
import pickle
import signal
import sys
from typing import Any, Literal, NamedTuple, Self

from preheat.engine.messages import EXIT_SECONDS, HEADER_BYTES, KERNEL_FAILURE, Deadline, frame

_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT, signal.SIGTRAP}


class Ending(NamedTuple):
    kind: Literal["mismatch", "crash", "hang", "killed", "exit"]
    description: str
    """What the worker did, as in "crashed with SIGSEGV"."""


class WorkerProcess:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin
        assert process.stdout
        self._process = process
        self._input = process.stdin
        self._output = process.stdout
        self._deadline_seconds = math.inf
        self._silent_seconds = 0
        self._is_listening = False
        self._has_hung = False
        self._watchdog = asyncio.create_task(self._kill_when_hung())

    @classmethod
    async def spawn(cls) -> Self:
        """Its first message must be its config."""
        pipe = asyncio.subprocess.PIPE
        # With -P, Python imports nothing from the current folder.
        command = [sys.executable, "-P", "-m", "preheat.engine.worker"]
        environment = {"TOKENIZERS_PARALLELISM": "false"} | dict(
            os.environ
        )  # Its threads would take the kernels' cores.
        return cls(
            await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe, env=environment, limit=1 << 20)
        )

    def send(self, message: object) -> None:
        if not self._input.is_closing():
            self._input.write(frame(message))

    async def receive(self) -> Any:
        """The worker's next message, or None once it has exited or hung."""
        read = self._output.readexactly
        self._is_listening = True
        try:
            while True:
                message = pickle.loads(await read(int.from_bytes(await read(HEADER_BYTES))))
                self._silent_seconds = 0
                if not isinstance(message, Deadline):
                    return message
                self._deadline_seconds = message.seconds
        except (asyncio.IncompleteReadError, TimeoutError):
            return None
        finally:
            self._is_listening = False

    async def end(self) -> Ending:
        """A worker that still runs gets the time to write its cache out."""
        self._watchdog.cancel()
        self._input.close()
        try:
            await asyncio.wait_for(self._process.wait(), EXIT_SECONDS + 5)
        except TimeoutError:
            self._kill()
            await self._process.wait()
        return self._ending(self._process.returncode or 0)

    def _ending(self, status: int) -> Ending:
        if self._has_hung:
            return Ending("hang", f"hung for {self._silent_seconds} s")
        if -status in _FAULTS:
            return Ending("crash", f"crashed with {signal.Signals(-status).name}")
        if status == KERNEL_FAILURE:
            return Ending("crash", "crashed with an error in its back end")
        return Ending("killed" if status == -signal.SIGKILL else "exit", f"exited with status {status}")

    async def _kill_when_hung(self) -> None:
        """Count wake-ups instead of reading the clock, so that a pause of both processes is not taken for a hang."""
        while self._silent_seconds < self._deadline_seconds:
            await asyncio.sleep(1)
            self._silent_seconds += self._is_listening
        self._has_hung = True
        self._kill()
        # A process that is stuck in a GPU's driver may be slow to die, and its requests must not wait for that.
        self._output.set_exception(TimeoutError())

    def _kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            self._process.kill()
