"""Divides main memory among the workers of one host.

A cache takes its memory only as it fills. So each worker notes how large it means to grow, and those that start later
leave it that room.
"""

import contextlib
import fcntl
import socket
from pathlib import Path

import psutil

from preheat_model import host

_DEFAULT_SHARE = 0.25


def claim_memory(num_bytes: int | None, *, num_gpus: int = 0) -> int:
    """Claims and returns so many bytes. With None, that is a quarter of what is free and unclaimed.

    Where each of many GPUs may get a worker, their caches together take at most half of what is free.
    """
    free = host.free_memory()
    most = free // (2 * max(num_gpus, 2))
    folder = host.cache_folder() / "claims" / socket.gethostname()
    with contextlib.suppress(OSError):  # If the cache folder is read-only, workers cannot see each other's claims.
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / ".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            own = folder / _name_of(psutil.Process())
            unfilled = sum(_unfilled_bytes(claim) for claim in folder.glob("[0-9]*") if claim != own)
            if num_bytes is None:
                num_bytes = min(most, int(max(free - unfilled, 0) * _DEFAULT_SHARE))
            own.write_text(str(psutil.Process().memory_info().rss + num_bytes))
    return most if num_bytes is None else num_bytes


def _name_of(process: psutil.Process) -> str:
    """The name includes more than the process id, which may have passed to another process."""
    return f"{process.pid}-{process.create_time():.0f}"


def _unfilled_bytes(claim: Path) -> int:
    with contextlib.suppress(psutil.Error, ValueError):
        process = psutil.Process(int(claim.name.partition("-")[0]))
        if _name_of(process) == claim.name and process.status() != psutil.STATUS_ZOMBIE:
            return max(int(claim.read_text()) - int(process.memory_info().rss), 0)
    claim.unlink()
    return 0
