import os

import pytest

from preheat_model import host
from preheat_model.checkpoint import Checkpoint
from preheat_model.families.registry import read_spec
from preheat_model.weights.stored import StoredWeights
from tests.support.checkpoints import TINY, random_model

MIB = 1 << 20
LAYOUTS = {
    "v2": (
        "0::/pod/container",
        {
            "pod/memory.max": 100 * MIB,
            "pod/memory.current": 70 * MIB,
            "pod/memory.stat": f"anon 1\ninactive_file {6 * MIB}\nactive_file {4 * MIB}",
            "pod/container/memory.max": "max",
            "pod/container/memory.current": 1,
            "pod/cpu.max": "max 100000",
            "pod/container/cpu.max": "50000 100000",
        },
    ),
    "v1": (
        "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc",
        {
            "memory/memory.limit_in_bytes": 100 * MIB,
            "memory/memory.usage_in_bytes": 70 * MIB,
            "memory/memory.stat": f"total_inactive_file {10 * MIB}",
            "cpu,cpuacct/cpu.cfs_quota_us": 100000,
            "cpu,cpuacct/cpu.cfs_period_us": 100000,
        },
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_container_limits(layout, tmp_path, monkeypatch):
    own, files = LAYOUTS[layout]
    for name, content in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(host, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(host, "_OWN_CGROUPS", tmp_path / "own")
    assert (host.free_memory(), host.usable_cores()) == (40 * MIB, 1)


def test_the_weights_digest_follows_the_content(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for name in "ab":
        random_model("llama").save_pretrained(tmp_path / name)
    first, second = (
        StoredWeights(Checkpoint(tmp_path / name), read_spec(TINY | {"model_type": "llama"})) for name in "ab"
    )
    assert first.digest() == second.digest() == second.digest()
    file = tmp_path / "b/model.safetensors"
    before = file.stat()
    file.write_bytes(file.read_bytes()[:-1] + b"\x01")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert first.digest() != second.digest()
