"""Sizes the device's pool, and opens the tiers below it."""

import logging
import math
import sqlite3

from preheat.cache.index import PrefixIndex
from preheat.cache.pool import PagePool
from preheat.cache.prefix_cache import PrefixCache
from preheat.cache.stores.catalog import NewerFormatError
from preheat.cache.stores.disk import DiskSettings, DiskStore, entry_bytes
from preheat.cache.stores.ram import RamStore
from preheat.cache.tier import Post, Tier
from preheat.engine.memory_claims import claim_memory
from preheat.engine.messages import CacheConfig
from preheat.sizes import UNIT_HINT, format_bytes
from preheat_model import host
from preheat_model.backends.base import Backend
from preheat_model.backends.devices import count_nvidia_gpus
from preheat_model.backends.mover import KvMover
from preheat_model.errors import LoadError, first_line

logger = logging.getLogger(__name__)

_MIN_PAGES = 4
_MAX_SECONDS_PER_PAGE = 10


def require_usable_sizes(config: CacheConfig, page_bytes: int) -> None:
    """Refuse a tier that is too small for one page, since it would store nothing. Zero turns a lower tier off."""
    ram_slab_bytes = 1 << (page_bytes - 1).bit_length()  # RAM is taken in powers of two.
    limits = (
        ("--cache-device", config.device_bytes, _MIN_PAGES * page_bytes),
        ("--cache-ram", config.ram_bytes or None, ram_slab_bytes),
        ("--cache-disk", config.disk_bytes or None, entry_bytes(page_bytes)),
        ("--cache-write-rate", config.disk_write_rate, math.ceil(page_bytes / _MAX_SECONDS_PER_PAGE)),
    )
    for flag, size, least in limits:
        if size is not None and size < least:
            raise LoadError(
                f"{flag} is too small: it is {format_bytes(size)}, "
                f"and this model needs at least {math.ceil(least / 1024)}KiB. {UNIT_HINT}"
            )


def count_pages(backend: Backend, pool_bytes: int | None, page_bytes: int) -> int:
    if pool_bytes is None:
        pool_bytes = backend.memory.free_bytes()
        if not backend.memory.is_dedicated:
            pool_bytes = min(pool_bytes, claim_memory(None))
        if pool_bytes < _MIN_PAGES * page_bytes:
            raise LoadError(f"Too little memory on {backend.device} is left for the cache. Use a smaller model.")
        return pool_bytes // page_bytes
    require_memory(pool_bytes, backend.memory.free_bytes(), f"on {backend.device} for --cache-device")
    if not backend.memory.is_dedicated:
        claim_memory(pool_bytes)
    return pool_bytes // page_bytes


def require_memory(needed: int, free: int, purpose: str, advice: str = "") -> None:
    if needed > free:
        sizes = f"{format_bytes(needed)} needed, {format_bytes(free)} free"
        raise LoadError(f"Too little memory {purpose}: {sizes}.{advice}")


def open_cache(
    config: CacheConfig, backend: Backend, num_pages: int, model_key: bytes, post: Post, share: float = 1
) -> PrefixCache:
    """`share` is this model's part of the RAM tier and of the write rate. On disk, all models are under one cap."""
    index = PrefixIndex(model_key)
    mover = KvMover(backend.pool)
    tiers: list[Tier] = []
    cache = PrefixCache(PagePool(num_pages, index), tiers, expiry_seconds=config.expiry_seconds)

    ram_bytes = config.ram_bytes or 0
    if backend.memory.is_dedicated:
        ram_bytes = claim_memory(config.ram_bytes, num_gpus=count_nvidia_gpus())
    ram_bytes = int(ram_bytes * share)
    if ram_bytes >= mover.page_bytes:
        require_memory(ram_bytes, host.free_memory(), "for --cache-ram")
        tiers.append(Tier(RamStore(ram_bytes, mover), index, mover, post, math.inf))

    if config.data_dir and config.disk_bytes != 0:
        try:
            disk = DiskStore(DiskSettings(config.data_dir, config.disk_bytes, config.expiry_seconds), model_key, mover)
        except (OSError, sqlite3.Error, NewerFormatError) as error:
            logger.warning(
                "Running with no disk cache, since %s cannot be used: %s", config.data_dir, first_line(error)
            )
        else:
            cache.adopt(disk.take_rows(), disk.name)
            tiers.append(Tier(disk, index, mover, post, config.disk_write_rate * share))
    return cache
