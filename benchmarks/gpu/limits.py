"""Measures what the device can do, and works out the least time that each workload could take on it."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch

from benchmarks.gpu.workloads import Request
from preheat_model.config import ModelConfig


def best_seconds(work: Callable[[], object], device: torch.device, repeats: int = 8) -> float:
    times = []
    for _ in range(repeats):
        torch.get_device_module(device).synchronize()
        started_at = time.perf_counter()
        work()
        torch.get_device_module(device).synchronize()
        times.append(time.perf_counter() - started_at)
    return min(times)


@dataclass(frozen=True)
class Limits:
    read_rate: float
    upload_rate: float
    """From pinned RAM. Both are in bytes a second."""
    flops: float

    @classmethod
    def measure(cls, device: torch.device, shrink: int) -> Self:
        stored = torch.rand((1 << 30) // shrink, device=device)
        pinned = torch.empty(len(stored) // 4, pin_memory=device.type == "cuda").uniform_()
        square = torch.randn(8192 // shrink, 8192 // shrink, device=device, dtype=torch.bfloat16)
        return cls(
            stored.nbytes / best_seconds(stored.sum, device),
            pinned.nbytes / best_seconds(lambda: stored[: len(pinned)].copy_(pinned), device),
            2 * len(square) ** 3 / best_seconds(lambda: square @ square, device),
        )

    def decode_seconds(
        self, model: ModelConfig, requests: list[Request], shared: list[int], weight_size: float
    ) -> float:
        """For streams side by side. A step reads the weights, each `shared` prefix once, and the rest of the KV."""
        num_steps, prefix = max(each.max_tokens for each in requests), max(shared, default=0)
        weights = model.num_layers * model.layer_parameters + model.vocab_size * model.hidden_size
        own = sum(each.max_tokens * (len(each.prompt) - prefix + each.max_tokens / 2) for each in requests)
        kv_bytes = (own + num_steps * sum(shared)) * model.kv_bytes_per_token(2)
        return (num_steps * weights * weight_size + kv_bytes) / self.read_rate

    def prefill_seconds(self, model: ModelConfig, num_tokens: int) -> float:
        work = num_tokens * (1 + num_tokens / 2 / model.attention_break_even)
        return 2 * model.num_layers * model.layer_parameters * work / self.flops
