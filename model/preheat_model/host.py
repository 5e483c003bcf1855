"""What this machine offers: memory and cores within a container's limits, and a folder for derived files."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import platformdirs
import psutil

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")

# The limit, the use, and the line of memory.stat for page cache that the kernel can drop: cgroup v2, then v1.
_MEMORY_FILES = [
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
]


def cache_folder() -> Path:
    """The folder for what can be made again, such as compiled kernels. It never holds users' data."""
    return platformdirs.user_cache_path("preheat")


def free_memory() -> int:
    free = psutil.virtual_memory().available
    for group in _cgroups("memory"):
        for limit_file, usage_file, inactive in _MEMORY_FILES:
            limit = _words(group / limit_file)
            usage = _words(group / usage_file)
            if limit and usage and limit != ["max"]:
                words = _words(group / "memory.stat")
                stats = dict(zip(words[::2], words[1::2], strict=True))
                droppable = sum(int(stats.get(line, 0)) for line in (inactive, inactive.replace("inactive", "active")))
                free = min(free, int(limit[0]) - int(usage[0]) + droppable)
    return max(free, 0)


def usable_cores() -> int:
    """Physical cores that this process may use. A core's second thread adds nothing to the kernels."""
    cores = psutil.cpu_count(logical=False) or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    for group in _cgroups("cpu"):
        quota = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if quota and quota[0].isdigit():
            cores = min(cores, math.ceil(int(quota[0]) / int(quota[1])))
    return cores


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's group and all above it, since any of them may set the limit."""
    if not _OWN_CGROUPS.exists():
        return
    for line in _OWN_CGROUPS.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (_CGROUP_ROOT / controllers / group for group in (own, *own.parents))


def _words(file: Path) -> list[str]:
    return file.read_text().split() if file.exists() else []
