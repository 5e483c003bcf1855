"""Brings the model up in the worker: weights, the KV pool, kernels, and a scheduler to match."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from preheat.cache.keys import digest_fields
from preheat.cache.prefix_cache import DEVICE, TIER_NAMES, PrefixCache
from preheat.cache.stores.disk import DiskStore
from preheat.cache.tier import Post
from preheat.engine import self_check
from preheat.engine.budget import PrefillBudget
from preheat.engine.cache_setup import count_pages, open_cache, require_memory, require_usable_sizes
from preheat.engine.drafts.drafter import Drafter
from preheat.engine.drafts.model_loading import LoadedDraftModel, config_of_draft_model
from preheat.engine.heartbeat import watching_progress
from preheat.engine.messages import Deadline, DraftModelInfo, Ready, Starting, WorkerConfig
from preheat.engine.runner import Runner
from preheat.engine.scheduler import Limits, Scheduler
from preheat.sizes import format_bytes
from preheat_model import host
from preheat_model.backends.base import Backend
from preheat_model.backends.choose import choose_backend, host_threads
from preheat_model.backends.reference import TorchBackend
from preheat_model.batch import PAGE_SIZE
from preheat_model.check.comparison import Comparison
from preheat_model.check.probe import Probe
from preheat_model.check.steps import Extent
from preheat_model.check.weight_bytes import bytes_held
from preheat_model.decoder import Decoder
from preheat_model.errors import MismatchError
from preheat_model.fingerprint import fingerprint
from preheat_model.sampling.grammar import GrammarCompiler
from preheat_model.weights.base import Weights
from preheat_model.weights.choose import open_weights
from preheat_model.weights.footprint import Footprint, footprint, stored_shares
from preheat_model.weights.int4 import Int4Weights
from preheat_model.weights.random import RandomWeights

Tell = Callable[[Starting | Deadline | Comparison], None]


class Placed(NamedTuple):
    """A model, and the back end that is to run it."""

    config: WorkerConfig
    backend: Backend

    @property
    def bytes_per_token(self) -> int:
        return self.config.model.kv_bytes_per_token(self.backend.kv_dtype.itemsize)

    def footprint(self, quantize: str | None) -> Footprint:
        """That of its weights, with this setting of `--quantize`."""
        checkpoint = None if self.config.random_weights else self.config.checkpoint
        shares = stored_shares(checkpoint, self.config.model)
        return footprint(shares, self.config.model, quantize, self.backend.bytes_per_weight)


def load(config: WorkerConfig, post: Post, tell: Tell = lambda _: None) -> tuple[Runner, Scheduler, Ready]:
    """No tier of the cache is opened before the back end has passed its check."""
    model = config.model
    models = place_models(config)
    backend = models[0].backend
    tell(Starting(backend.path, backend.uses_dependent_launch, backend.describe_stack(), backend.obstacles))
    bytes_per_token = sum(each.bytes_per_token for each in models)
    require_usable_sizes(config.cache, bytes_per_token * PAGE_SIZE)
    weight_bytes = require_room_for_weights(models)
    weights = weights_for(config, backend)
    with ThreadPoolExecutor(1) as background:
        grammars = background.submit(GrammarCompiler, config.checkpoint, model.vocab_size)
        decoder, key = _load_decoder(backend, weights, background)
        draft = None
        if config.draft_model:
            draft = LoadedDraftModel(*_load_decoder(models[1].backend, weights_for(*models[1]), background), config)

    def run_costliest() -> None:
        runner.run_costliest()
        if draft:
            draft.run_costliest()

    with watching_progress(tell, weight_bytes, is_last_path=backend.path == "torch"):
        runner = Runner(decoder, grammars.result())
        backend.reserve_memory_for(run_costliest, config.max_context)
        num_pages = count_pages(backend, config.cache.device_bytes, bytes_per_token * PAGE_SIZE)
        max_context = min(config.max_context, num_pages * PAGE_SIZE)
        extent = Extent.fitting(backend, num_pages, max_context)
        record = self_check.record_of_pass(backend, key, extent)
        probe = None
        if config.always_checks or not record.exists():
            with host_threads(config.threads):
                probe = Probe(backend, weights, extent.num_tokens)
        backend.allocate(num_pages, max_context)
        runner.warm_up()
        if probe:
            _require_agreement(self_check.compare_all(decoder, runner.sampler, probe, extent, num_pages), record, tell)
        draft_runner = draft.start(runner, num_pages, max_context) if draft else None

    share = models[0].bytes_per_token / bytes_per_token
    cache = open_cache(config.cache, backend, num_pages, key, post, share)
    drafter = Drafter() if config.speculates else None
    draft_info = None
    if drafter and draft and draft_runner:
        draft_cache = open_cache(config.cache, models[1].backend, num_pages, draft.key, post, 1 - share)
        drafter.model = draft.assemble(draft_runner, draft_cache, drafter.costs)
        draft_info = DraftModelInfo(models[1].backend.path, draft_runner.max_context, models[1].bytes_per_token)
    limits = Limits(backend.max_logit_rows, backend.max_step_tokens, config.cache.min_tokens)
    scheduler = Scheduler(cache, PrefillBudget(model.attention_break_even), limits, drafter)
    ready = Ready(
        path=backend.path,
        device=backend.describe_device(),
        obstacles=backend.obstacles,
        record_of_pass=record,
        quantization=models[0].footprint(config.quantize).quantization,
        weight_bytes=bytes_held(decoder),
        max_context=max_context,
        bytes_per_token=models[0].bytes_per_token,
        capacity_tokens=_capacity_tokens(cache, share),
        disk_folder=next((t.store.folder.path for t in cache.tiers if isinstance(t.store, DiskStore)), None),
        draft_model=draft_info,
    )
    return runner, scheduler, ready


def _load_decoder(backend: Backend, weights: Weights, background: ThreadPoolExecutor) -> tuple[Decoder, bytes]:
    """The decoder, and the key of its KV."""
    weights_digest = background.submit(weights.digest)
    decoder = Decoder(backend.spec, weights, backend)
    return decoder, model_key(backend, weights_digest.result())


def _capacity_tokens(cache: PrefixCache, share_of_disk: float) -> dict[str, int]:
    pages = dict.fromkeys(TIER_NAMES, 0) | {DEVICE: cache.pool.num_pages}
    pages |= {tier.name: tier.store.capacity_pages for tier in cache.tiers}
    pages[DiskStore.name] = int(pages[DiskStore.name] * share_of_disk)
    return {name: count * PAGE_SIZE for name, count in pages.items()}


def place_models(config: WorkerConfig) -> list[Placed]:
    """The target model, and then the draft model if there is one."""
    backend = backend_for(config)
    if not config.draft_model:
        return [Placed(config, backend)]
    draft_config = config_of_draft_model(config, is_tuned=backend.name != TorchBackend.name)
    # Choosing a back end sets torch's thread count, and only the target's choice may decide that.
    with host_threads(config.threads):
        return [Placed(config, backend), Placed(draft_config, backend_for(draft_config))]


def backend_for(config: WorkerConfig) -> Backend:
    return choose_backend(
        config.model,
        config.device,
        threads=config.threads,
        plain_torch=config.plain_torch,
        dependent_launch=config.dependent_launch,
        quantize="int8" if config.quantize == "int8" else None,  # The back ends get int4 as a stored format.
        quantize_kv=config.quantize_kv,
    )


def weights_for(config: WorkerConfig, backend: Backend) -> Weights:
    weights: Weights = (
        RandomWeights(backend.device) if config.random_weights else open_weights(config.checkpoint, config.model)
    )
    if config.quantize == "int4":
        return Int4Weights(weights, config.model, backend.device, config.threads or host.usable_cores())
    return weights


def require_room_for_weights(models: list[Placed]) -> int:
    """Refuse weights that do not fit, and return their size in bytes."""
    backend = models[0].backend
    sizes = [each.footprint(each.config.quantize).num_bytes for each in models]
    free_bytes = backend.memory.free_bytes()
    advice = ""
    if sum(sizes) > free_bytes and (smaller := models[0].footprint("int4").num_bytes + sum(sizes[1:])) <= free_bytes:
        advice = f" With --quantize int4, they need {format_bytes(smaller)}."
    whose = "the model's" if len(models) == 1 else "the model's and the draft model's"
    require_memory(sum(sizes), free_bytes, f"on {backend.device} for {whose} weights", advice)
    return sum(sizes)


def _require_agreement(comparisons: Iterator[Comparison], record: Path, tell: Tell) -> None:
    failures = []
    for comparison in tqdm(comparisons, desc="Checking against plain torch", unit=" parts", leave=False, delay=1):
        tell(comparison)
        if not comparison.passed:
            failures.append(comparison)
    self_check.remember(record, has_passed=not failures)
    if failures:
        raise MismatchError(f"failed its check ({failures[0].name}: {failures[0].detail})")


def model_key(backend: Backend, weights_digest: bytes) -> bytes:
    fields = {
        "config": fingerprint(backend.spec),
        "quantization": backend.quantization,
        "dtype": str(backend.dtype),
        "kv_layout": f"{backend.kv_dtype} in pages of {PAGE_SIZE}",
        "backend": f"{backend.path} on {backend.device.type}",
        "numerics": str(backend.numerics_version),
    }
    # The CPU kernels are all our own. On other paths, an upgrade of the stack must leave a faulty one's KV behind.
    if backend.path != "cpu":
        fields["stack"] = repr(backend.describe_stack())
    return digest_fields(weights=weights_digest, **fields)
