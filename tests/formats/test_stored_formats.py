"""What a release stored must open in every later one. Never rewrite the folders here: add one for a new format."""

import shutil
import time
from array import array
from pathlib import Path

import pytest

from preheat.billing.database import Database
from preheat.billing.key_file import stored_key_digest
from preheat.billing.keys import KeyRing, digest_key
from preheat.billing.pins import PinStore, Prefixes
from preheat.billing.usage import UsageQuery, read_usage, spending_of
from preheat.cache.keys import Scope
from preheat.cache.stores.disk import DiskSettings
from preheat.engine.loading import model_key
from preheat_model.backends.cpu.backend import CpuBackend
from preheat_model.families.registry import read_spec
from tests.support.checkpoints import TINY
from tests.support.simulation import Simulation

PROMPT, SCOPE = list(range(10, 50)), Scope("tenant", "salt")


@pytest.mark.parametrize("stored", sorted(Path(__file__).parent.glob("version_*")), ids=lambda path: path.name)
def test_the_key_the_pin_and_the_pinned_pages_open(stored, tmp_path):
    folder = shutil.copytree(stored, tmp_path / "data")
    assert stored_key_digest(folder) == (digest_key("ph-example"), None)
    prompt = Prefixes(SCOPE.owner, "model", array("i", PROMPT))
    assert PinStore(Database(folder)).settle(prompt, [], arrived_at=time.time(), max_tokens=1000).covered_tokens == 40
    simulation = Simulation(disk=DiskSettings(folder, 1 << 20, 1))
    simulation.flush()
    assert simulation.run([*PROMPT, 1], scope=SCOPE) == 40
    simulation.close()


def test_keys_and_the_ledger_open(tmp_path):
    database = Database(shutil.copytree(Path(__file__).with_name("version_2"), tmp_path / "data"))
    key = KeyRing(database).look_up([digest_key("ph-ledger-example")]).key
    assert (key.name, key.tenant, key.budget, spending_of(database, [key])[0].total) == (
        "app",
        "acme",
        5 * 10**12,
        550 * 10**6,
    )
    for groups in (["request"], ["user"]):
        (row,) = read_usage(database, UsageQuery(groups))
        assert (row["user"], row["cached_tokens"], row["cost"]) == ("user-1", 1000, 550 * 10**6)


def test_a_models_key_stays_the_same():
    """Any change to it turns all stored KV into misses, so it must not happen by accident."""
    backend = CpuBackend(read_spec(TINY | {"model_type": "llama"}), 1)
    assert model_key(backend, b"weights").hex() == "fbf117d96444b815b8b96a23759fe50b157ccfa24e2faa947a04f325c134fe57"
