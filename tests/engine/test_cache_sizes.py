"""Sizes that could hold no page."""

import re
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

from preheat.cache.stores.disk import DiskSettings, DiskStore
from preheat.cache.stores.ram import RamStore
from preheat.engine.cache_setup import require_usable_sizes
from preheat.engine.messages import CacheConfig
from preheat_model.errors import LoadError

PAGE_BYTES = 368_640  # SmolLM2-135M's
MOVER = SimpleNamespace(page_bytes=PAGE_BYTES, host_buffers=lambda count: np.zeros((count, 1), np.uint8))
FLAGS = {
    "device_bytes": "--cache-device",
    "ram_bytes": "--cache-ram",
    "disk_bytes": "--cache-disk",
    "disk_write_rate": "--cache-write-rate",
}


def least_size(field):
    """As the refusal of 20 bytes names it."""
    with pytest.raises(LoadError, match=f"{FLAGS[field]} is too small: it is 20 bytes.*20GiB") as caught:
        require_usable_sizes(CacheConfig(**{field: 20}), PAGE_BYTES)
    return int(re.search(r"at least (\d+)KiB", str(caught.value))[1]) * 1024


def test_the_size_that_a_refusal_names_is_accepted_and_holds_a_page(tmp_path):
    sizes = {field: least_size(field) for field in FLAGS}
    require_usable_sizes(CacheConfig(**sizes), PAGE_BYTES)
    assert RamStore(sizes["ram_bytes"], MOVER)._allocate()
    disk = DiskStore(DiskSettings(tmp_path, sizes["disk_bytes"], 1), b"model", MOVER)
    with closing(disk.folder.catalog):
        assert disk.capacity_pages == 1


def test_zero_turns_off_only_a_lower_tier():
    require_usable_sizes(CacheConfig(ram_bytes=0, disk_bytes=0), PAGE_BYTES)
    with pytest.raises(LoadError, match="--cache-device is too small"):
        require_usable_sizes(CacheConfig(device_bytes=0), PAGE_BYTES)
