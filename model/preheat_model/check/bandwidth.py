"""Measures how fast a device reads its memory, which is what limits decoding."""

import time
from collections.abc import Callable

import torch

_ROW_LENGTH = 4096


def best_seconds(work: Callable[[], object], device: torch.device, repeats: int = 8) -> float:
    times = []
    for _ in range(repeats):
        torch.get_device_module(device).synchronize()
        started_at = time.perf_counter()
        work()
        torch.get_device_module(device).synchronize()
        times.append(time.perf_counter() - started_at)
    return min(times)


def measure_read_rate(device: torch.device, num_bytes: int) -> float:
    """Measure reads in bytes a second. `num_bytes` should be several times the size of the device's caches."""
    stored = torch.ones(num_bytes // (4 * _ROW_LENGTH), _ROW_LENGTH, device=device)
    # A product reads several rows at once, which a CPU's memory delivers faster than one stream.
    ways: list[Callable[[], object]] = [stored.sum, lambda: stored @ stored[0]]
    return stored.nbytes / min(best_seconds(way, device) for way in ways)
