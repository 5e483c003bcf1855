"""`transformers` on the same workloads. It is called in this process, so it pays for no HTTP."""

import time
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.gpu.workloads import Request
from preheat_model.check.bandwidth import best_seconds


class Peer:
    def __init__(self, folder: Path, device: torch.device) -> None:
        library: Any = transformers
        with device:
            config = library.AutoConfig.from_pretrained(folder)
            self._model = library.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        self._library = library
        self._device = device

    def stream_rate(self, request: Request) -> float:
        """With a static cache, for which `generate` compiles the model on a GPU. The first token is left out."""
        prompt = torch.tensor([request.prompt], device=self._device)
        count = request.max_tokens

        def seconds(count: int) -> float:
            lengths = {"min_new_tokens": count, "max_new_tokens": count}
            options = {"do_sample": False, "cache_implementation": "static", "pad_token_id": 0, **lengths}
            return best_seconds(lambda: self._model.generate(prompt, **options), self._device, 3)

        return (count - 1) / (seconds(count) - seconds(1))

    def output_rate(self, requests: list[Request], cached: list[Request]) -> float:
        """With continuous batching, after the `cached` prompts have run."""
        temperature = requests[0].temperature
        config = self._library.GenerationConfig(do_sample=True, temperature=temperature, top_k=0, eos_token_id=-1)
        # It must size its cache by itself on a GPU, but would take all of a CPU's memory.
        sizes = {} if self._device.type == "cuda" else {"num_blocks": 64, "max_batch_tokens": 256}
        batching = self._library.ContinuousBatchingConfig(**sizes)
        with self._model.continuous_batching_context_manager(config, continuous_batching_config=batching) as manager:

            def run(some: list[Request]) -> float:
                started_at = time.perf_counter()
                num_tokens = 0
                for request in some:
                    manager.add_request(request.prompt, max_new_tokens=request.max_tokens)
                for _ in some:
                    result = manager.get_result(timeout=600)
                    if result is None or result.error:
                        raise RuntimeError(result.error if result else "no result within 10 minutes")
                    num_tokens += len(result.generated_tokens)
                return num_tokens / (time.perf_counter() - started_at)

            run(cached)
            return run(requests)

    @torch.inference_mode()
    def first_token_milliseconds(self, prompt: list[int], num_cached: int = 0) -> float:
        """One forward pass."""
        token_ids = torch.tensor([prompt], device=self._device)
        cache = None
        if num_cached:
            cache = self._model(token_ids[:, :num_cached], logits_to_keep=1).past_key_values

        def forward() -> None:
            self._model(token_ids[:, num_cached:], past_key_values=cache, logits_to_keep=1)
            if cache:
                cache.crop(num_cached - len(prompt))

        return 1000 * best_seconds(forward, self._device, 4)
