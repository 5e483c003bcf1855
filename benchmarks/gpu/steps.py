"""Where the time of single steps goes, by kernel, with no server around them."""

from pathlib import Path

import numpy as np
from torch.profiler import ProfilerActivity, profile

from benchmarks.gpu.workloads import read_config
from preheat_model.backends.choose import choose_backend
from preheat_model.batch import Batch, Chunk, pages_for
from preheat_model.check.bandwidth import best_seconds
from preheat_model.decoder import Decoder
from preheat_model.sampling.choose import choose_sampler
from preheat_model.sampling.params import SamplingParams
from preheat_model.sampling.sampler import made_up_draw
from preheat_model.weights.random import RandomWeights

_REPEATS = 10


def _streams(count: int, context: int, shared: int = 0) -> list[Chunk]:
    first = pages_for(shared)
    size = pages_for(context) - pages_for(shared)
    own = (range(first + index * size, first + (index + 1) * size) for index in range(count))
    return [Chunk(context - 1, context, [*range(first), *pages]) for pages in own]


def print_profiles(folder: Path, device: str, shrink: int) -> None:
    config = read_config(folder)
    long = 8192 // shrink
    cases = {
        "1 stream": _streams(1, 512 // shrink),
        "16 streams": _streams(16, 512 // shrink),
        "Many streams": _streams(256 // shrink, 768 // shrink),
        "Streams on one prefix": _streams(64 // shrink, long + 128, long),
        "A long prompt": [Chunk(0, long, range(pages_for(long)))],
    }
    backend = choose_backend(config, device)
    decoder = Decoder(config, RandomWeights(backend.device), backend)
    sampler = choose_sampler(backend)
    backend.reserve_memory_for(lambda: sampler.run_costliest(decoder.run_costliest()), 2 * long)
    backend.allocate(1 + max(max(chunk.pages) for chunks in cases.values() for chunk in chunks), 2 * long)
    backend.pool.tensors[0].normal_()
    decoder.warm_up()
    for name, chunks in cases.items():
        batch = Batch.of(chunks)
        draws = [made_up_draw(SamplingParams(temperature=0.6))] * len(chunks)

        def run() -> None:
            for _ in range(_REPEATS):
                sampler.sample(decoder.forward(batch, np.ones_like(batch.positions)), draws)  # noqa: B023

        print(f"\n{name}: {1000 * best_seconds(run, backend.device, 3) / _REPEATS:.3f} ms a step")
        with profile(activities=[ProfilerActivity.CUDA if device == "cuda" else ProfilerActivity.CPU]) as profiler:
            best_seconds(run, backend.device, 1)
        # Under dependent launch, a kernel's time includes its wait for the one ahead.
        times = {each.key: each.self_device_time_total or each.self_cpu_time_total for each in profiler.key_averages()}
        for kernel in sorted(times, key=times.__getitem__, reverse=True)[:12]:
            print(f"  {times[kernel] / _REPEATS:9.1f} µs  {kernel[:100]}")
