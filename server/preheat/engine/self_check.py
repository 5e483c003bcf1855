"""The worker's proof that it computes rightly on this hardware. A pass is remembered, so only a first start pays."""

import contextlib
import hashlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

import preheat_model
from preheat.cache.keys import Scope, digest_fields
from preheat.cache.nodes import TOKEN_BYTES, PageNode, Root
from preheat.cache.prefix_cache import WEEK_SECONDS
from preheat.cache.stores.base import Buffer, Store
from preheat.cache.stores.disk import DiskSettings, DiskStore
from preheat.cache.stores.ram import RamStore
from preheat_model import host
from preheat_model.backends.base import Backend
from preheat_model.backends.mover import KvMover
from preheat_model.batch import PAGE_SIZE, Batch, Chunk
from preheat_model.check.comparison import Comparison
from preheat_model.check.probe import Probe
from preheat_model.check.sampling import compare_sampler
from preheat_model.check.steps import Extent, StepCheck
from preheat_model.decoder import Decoder
from preheat_model.sampling.sampler import Sampler


def record_of_pass(backend: Backend, model_key: bytes, extent: Extent) -> Path:
    """The file that exists once this model has passed on this hardware, with these libraries and this code."""
    code = hashlib.sha256()
    for source in sorted(Path(preheat_model.__file__).parent.rglob("*.py")):
        code.update(source.read_bytes())
    name = digest_fields(
        model=model_key,
        stack=repr(backend.describe_stack()),
        code=code.digest(),
        extent=repr(extent),
        device=backend.describe_device(),
    )
    return host.cache_folder() / "checks" / name.hex()


def remember(record: Path, *, has_passed: bool) -> None:
    with contextlib.suppress(OSError):  # A read-only cache folder only costs time.
        record.unlink(missing_ok=True)
        if has_passed:
            record.parent.mkdir(parents=True, exist_ok=True)
            record.touch()


def compare_all(
    decoder: Decoder, sampler: Sampler, probe: Probe, extent: Extent, num_pages: int
) -> Iterator[Comparison]:
    """Run every comparison. This overwrites pages of the pool, but touches none of the cache's lower tiers."""
    backend = decoder.backend
    steps = StepCheck(decoder, probe, extent, num_pages)
    yield from steps.compare()
    mover = KvMover(backend.pool)
    room = 4 * mover.page_bytes + (1 << 20)
    yield _compare_trip(steps, backend, mover, RamStore(room, mover))
    # Without a temporary folder, the checksums of the disk cache's own pages still guard them.
    with contextlib.suppress(OSError), tempfile.TemporaryDirectory() as folder:
        disk = DiskStore(DiskSettings(Path(folder), room, WEEK_SECONDS), b"check", mover)
        if disk.capacity_pages > 2:
            yield _compare_trip(steps, backend, mover, disk)
    if backend.is_asynchronous or backend.device.type != "cpu":  # On a CPU, the sampler is the reference itself.
        chunks = [Chunk(0, 1, [page]) for page in steps.own_pages[:1]] * backend.max_logit_rows
        batch = Batch.of(chunks)
        yield compare_sampler(sampler, decoder.forward(batch, probe.token_ids[batch.positions]))


def _compare_trip(steps: StepCheck, backend: Backend, mover: KvMover, store: Store) -> Comparison:
    """A full page and a partial one leave the device, and come back to other pages."""
    source = steps.copies[0][0]
    targets = steps.own_pages[:2]
    root = Root(key=b"check", owner=Scope().owner)
    nodes = [
        PageNode(key=bytes([count]) * 32, root=root, parent=root, depth=1, tokens=bytes(count * TOKEN_BYTES))
        for count in (PAGE_SIZE, PAGE_SIZE // 3)
    ]

    def fetch(node: PageNode, buffer: Buffer) -> bool:
        mover.read_page(source, node.num_tokens, buffer)
        return True

    for page in targets:
        backend.pool.write_page(page, steps.first_slots(source, 0))
    torch.get_device_module(backend.device).synchronize()
    store.save(nodes, fetch)
    mover.begin_load()
    store.load(nodes, targets)
    is_intact = all(
        torch.equal(
            backend.pool.read_page(page).view(torch.uint8), steps.first_slots(source, node.num_tokens).view(torch.uint8)
        )
        for node, page in zip(nodes, targets, strict=True)
    )
    return Comparison(f"Pages through the {store.name} tier", is_intact, "same bytes" if is_intact else "other bytes")
