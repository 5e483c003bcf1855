"""Measures what the device can do, and works out the least time that each workload could take on it."""

from dataclasses import dataclass
from typing import Self

import torch

from benchmarks.gpu.workloads import Request
from preheat_model.check.bandwidth import best_seconds, measure_read_rate
from preheat_model.spec import ModelSpec


@dataclass(frozen=True)
class Limits:
    read_rate: float
    upload_rate: float
    """From pinned RAM. Both are in bytes a second."""
    flops: float

    @classmethod
    def measure(cls, device: torch.device, shrink: int) -> Self:
        pinned = torch.empty((1 << 28) // shrink, pin_memory=device.type == "cuda").uniform_()
        stored = torch.empty_like(pinned, device=device)
        square = torch.randn(8192 // shrink, 8192 // shrink, device=device, dtype=torch.bfloat16)
        return cls(
            measure_read_rate(device, (4 << 30) // shrink),
            pinned.nbytes / best_seconds(lambda: stored.copy_(pinned), device),
            2 * len(square) ** 3 / best_seconds(lambda: square @ square, device),
        )

    def __str__(self) -> str:
        memory = f"reads {self.read_rate / 1e9:,.0f} GB/s, loads {self.upload_rate / 1e9:.0f} GB/s from RAM"
        return f"The device {memory}, and multiplies at {self.flops / 1e12:,.0f} TFLOP/s."

    def decode_seconds(self, model: ModelSpec, requests: list[Request], shared: list[int], weight_size: float) -> float:
        """For streams side by side. A step reads the weights, each `shared` prefix once, and the rest of the KV."""
        num_steps = max(each.max_tokens for each in requests)
        prefix = max(shared, default=0)
        weights = model.active_parameters
        own = sum(each.max_tokens * (len(each.prompt) - prefix + each.max_tokens / 2) for each in requests)
        kv_bytes = (own + num_steps * sum(shared)) * model.kv_bytes_per_token(2)
        return (num_steps * weights * weight_size + kv_bytes) / self.read_rate

    def prefill_seconds(self, model: ModelSpec, num_tokens: int) -> float:
        work = num_tokens * (1 + num_tokens / 2 / model.attention_break_even)
        return 2 * model.active_layer_parameters * work / self.flops
