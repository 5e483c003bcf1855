"""Brings the model up in the worker: weights, the KV pool, kernels, and a scheduler to match."""

from concurrent.futures import ThreadPoolExecutor

from preheat.cache.keys import digest_fields
from preheat.cache.prefix_cache import DEVICE, TIER_NAMES
from preheat.cache.stores.disk import DiskStore
from preheat.cache.tier import Post
from preheat.engine.budget import PrefillBudget
from preheat.engine.cache_setup import count_pages, open_cache, require_memory
from preheat.engine.drafts.drafter import Drafter
from preheat.engine.messages import Ready, WorkerConfig
from preheat.engine.runner import Runner
from preheat.engine.scheduler import Limits, Scheduler
from preheat_model.backends.base import Backend
from preheat_model.backends.choose import choose_backend
from preheat_model.batch import PAGE_SIZE
from preheat_model.decoder import Decoder
from preheat_model.sampling.grammar import GrammarCompiler
from preheat_model.weights import RandomWeights, StoredWeights, Weights


def load(config: WorkerConfig, post: Post) -> tuple[Runner, Scheduler, Ready]:
    model = config.model
    backend = choose_backend(
        model, config.device, threads=config.threads, plain_torch=config.plain_torch, quantize=config.quantize
    )
    weights: Weights = RandomWeights(backend.device) if config.random_weights else StoredWeights(config.checkpoint)
    weight_bytes = int(model.num_parameters * backend.bytes_per_weight)
    require_memory(weight_bytes, backend.free_bytes(), f"on {backend.device} for the model's weights")
    with ThreadPoolExecutor(1) as background:
        weights_digest = background.submit(weights.digest)
        grammars = background.submit(GrammarCompiler, config.checkpoint, model.vocab_size)
        decoder = Decoder(model, weights, backend)

    runner = Runner(decoder, grammars.result())
    backend.set_aside_memory_for(runner.run_costliest, config.max_context)
    bytes_per_token = model.kv_bytes_per_token(backend.kv_dtype.itemsize)
    num_pages = count_pages(backend, config.cache.device_bytes, bytes_per_token * PAGE_SIZE)
    max_context = min(config.max_context, num_pages * PAGE_SIZE)
    backend.allocate(num_pages, max_context)
    runner.warm_up()

    cache = open_cache(config.cache, backend, num_pages, model_key(backend, weights_digest.result()), post)
    limits = Limits(backend.max_logit_rows, backend.max_step_tokens, config.cache.min_tokens)
    scheduler = Scheduler(
        cache, PrefillBudget(model.attention_break_even), limits, Drafter() if config.speculates else None
    )
    capacity = (
        dict.fromkeys(TIER_NAMES, 0) | {DEVICE: num_pages} | {t.name: t.store.capacity_pages for t in cache.tiers}
    )
    ready = Ready(
        backend=backend.name + f" with {config.quantize} weights" * bool(config.quantize),
        device=backend.describe_device(),
        max_context=max_context,
        bytes_per_token=bytes_per_token,
        capacity_tokens={name: pages * PAGE_SIZE for name, pages in capacity.items()},
        disk_folder=next((t.store.folder.path for t in cache.tiers if isinstance(t.store, DiskStore)), None),
    )
    return runner, scheduler, ready


def model_key(backend: Backend, weights_digest: bytes) -> bytes:
    return digest_fields(
        weights=weights_digest,
        config=repr(backend.config),
        quantization=backend.quantization,
        dtype=str(backend.dtype),
        kv_layout=f"{backend.kv_dtype} in pages of {PAGE_SIZE}",
        backend=f"{backend.name} on {backend.device.type}",
        numerics=str(backend.numerics_version),
    )
