"""KV that earlier CPU kernels wrote. If this fails, they compute other values: raise `numerics_version`."""

import shutil
from array import array
from pathlib import Path
from queue import SimpleQueue

import pytest

from preheat.cache.keys import Scope
from preheat.engine import loading
from preheat.engine.messages import Admitted, CacheConfig, Job, Submit, Token, WorkerConfig
from preheat_model.checkpoint import Checkpoint
from preheat_model.families.registry import read_spec
from preheat_model.sampling.params import SamplingParams
from tests.support.worker import events_in, run_until_idle

STORED = Path(__file__).with_name("real_kv")
PINNED = range(10, 50)


@pytest.mark.parametrize(
    ("folder", "options", "num_cached"),
    [
        ("data", {}, len(PINNED)),
        ("data", {"quantize": "int8"}, len(PINNED)),
        ("int8_kv_data", {"quantize_kv": "int8"}, len(PINNED)),
        ("data", {"quantize_kv": "int8"}, 0),
    ],
    ids=["16-bit", "int8 weights", "int8 KV", "another type of KV misses"],
)
def test_stored_pages_hit_and_give_the_cold_answer(tmp_path, folder, options, num_cached):
    checkpoint = Checkpoint(STORED / "model")
    model = read_spec(checkpoint.read_json("config.json"))
    cache = CacheConfig(device_bytes=1 << 20, data_dir=shutil.copytree(STORED / folder, tmp_path / "data"))
    config = WorkerConfig(checkpoint=checkpoint, model=model, max_context=1024, device="cpu", cache=cache, **options)
    inbox = SimpleQueue()
    runner, scheduler, _ = loading.load(config, inbox.put)
    hits, logprobs = [], []
    for job_id, scope in enumerate([Scope(), Scope(salt="cold")]):
        sampling = SamplingParams(temperature=0, top_logprobs=20)
        inbox.put(Submit({job_id: Job(prompt=array("i", [*PINNED, 1]), max_tokens=1, sampling=sampling, scope=scope)}))
        reports = run_until_idle(runner, scheduler, inbox)
        hits.append(events_in(reports, Admitted)[0].reuse.cached_tokens)
        logprobs.append(dict(events_in(reports, Token)[0].logprobs.top))
    scheduler.cache.close(5)
    assert hits == [num_cached, 0]
    assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-4)
