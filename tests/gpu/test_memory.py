"""The size of the pool, and pages on their way to and from it."""

from array import array
from queue import SimpleQueue

import numpy as np
import pytest
import torch

from preheat.engine import loading
from preheat.engine.cache_setup import count_pages
from preheat.engine.messages import CacheConfig, Job, Submit, Token, WorkerConfig
from preheat_model.backends.mover import KvMover
from preheat_model.backends.reference import TorchBackend
from preheat_model.checkpoint import Checkpoint
from preheat_model.errors import LoadError
from preheat_model.families.registry import read_spec
from preheat_model.sampling.params import SamplingParams
from tests.support.worker import events_in, run_until_idle

SIZES = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16, "num_key_value_heads": 8}
MODEL = read_spec(
    SIZES | {"model_type": "qwen3", "vocab_size": 151_936, "num_hidden_layers": 2, "max_position_embeddings": 32_768}
)
GIB = 1 << 30


def test_pages_come_back_as_they_left(device):
    backend = TorchBackend(MODEL, device, torch.bfloat16)
    backend.allocate(40_000 if device.type == "cuda" else 9, 16)  # past 32-bit offsets
    mover, last, before = (
        KvMover(backend.pool),
        backend.pool.tensors[0].shape[3] - 1,
        backend.pool.tensors[0].normal_()[:, :, :, -2:].cpu().clone(),
    )
    torch.get_device_module(device).synchronize()
    whole, partial = mover.host_buffers(2)
    mover.read_page(last - 1, 16, whole)
    mover.read_page(last, 5, partial)
    mover.begin_load()
    mover.write_pages([3, 1], [whole, partial])
    backend.pool.copy_pages([(3, 0), (1, 3)])
    assert np.array_equal(whole, before[:, :, :, 0].contiguous().view(torch.uint8).flatten())
    before[:, :, :, 1, 5:] = 0
    assert torch.equal(backend.pool.tensors[0][:, :, :, [0, 3]].cpu(), before)


def test_the_pool_leaves_room_for_the_measured_peak(monkeypatch):
    """With a made-up allocator, on a card that has 20 GiB free."""
    backend, reserved = TorchBackend(MODEL, torch.device("cuda"), torch.bfloat16), {"now": GIB, "peak": 9 * GIB}
    answers = {
        "empty_cache": lambda: None,
        "mem_get_info": lambda _: (20 * GIB, 24 * GIB),
        "memory_reserved": lambda _: reserved["now"],
        "max_memory_reserved": lambda _: reserved["peak"],
        "reset_peak_memory_stats": lambda _: reserved.update(peak=reserved["now"]),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, answer)
    monkeypatch.setattr(backend, "allocate", lambda *_: None)
    backend.memory.is_dedicated = True
    backend.reserve_memory_for(lambda: reserved.update(peak=reserved["peak"] + 3 * GIB), 100)
    assert 16 * GIB < count_pages(backend, None, 1024) * 1024 <= 16.5 * GIB
    with pytest.raises(LoadError, match="--cache-device"):
        count_pages(backend, 17 * GIB, 1024)


@pytest.mark.gpu
def test_the_costliest_requests_fit_beside_the_default_pool(tmp_path):
    inbox = SimpleQueue()
    fields = {"model": MODEL, "max_context": 32_768, "random_weights": True, "cache": CacheConfig(ram_bytes=0)}
    runner, scheduler, ready = loading.load(WorkerConfig(checkpoint=Checkpoint(tmp_path), **fields), inbox.put)
    assert ready.capacity_tokens["device"] * ready.bytes_per_token > 4 * torch.cuda.mem_get_info()[0]
    costly = SamplingParams(tfs=0.9, typical_p=0.9, top_k=100_000, repetition_penalty=1.1, top_logprobs=20)
    jobs = [Job(prompt=array("i", [1] * 30_000), max_tokens=9, sampling=costly, num_choices=125) for _ in range(2)]
    jobs += [Job(prompt=array("i", [index] * 32_760), max_tokens=2, sampling=costly) for index in range(2, 6)]
    inbox.put(Submit(dict(enumerate(jobs))))
    reports = run_until_idle(runner, scheduler, inbox)
    num_tokens = len(events_in(reports, Token))
    assert num_tokens == sum(job.max_tokens * job.num_choices for job in jobs)
