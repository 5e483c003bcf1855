"""Brings the model up in the worker: weights, the KV pool, kernels, and a scheduler to match."""

from array import array
from concurrent.futures import ThreadPoolExecutor

from preheat.cache.keys import digest_fields
from preheat.cache.pool import PagePool
from preheat.engine.budget import PrefillBudget
from preheat.engine.messages import Ready, WorkerConfig
from preheat.engine.runner import Runner
from preheat.engine.scheduler import Limits, Scheduler, Step
from preheat.sizes import format_bytes
from preheat_model.backends.base import Backend
from preheat_model.backends.choose import choose_backend
from preheat_model.batch import PAGE_SIZE, Chunk
from preheat_model.decoder import Decoder
from preheat_model.errors import LoadError
from preheat_model.sampling.params import Draw, SamplingParams
from preheat_model.weights import RandomWeights, StoredWeights, Weights

_MIN_PAGES = 4


def load(config: WorkerConfig) -> tuple[Runner, Scheduler, Ready]:
    model = config.model
    backend = choose_backend(model, config.device, threads=config.threads, plain_torch=config.plain_torch)
    weights: Weights = RandomWeights(backend.device) if config.random_weights else StoredWeights(config.checkpoint)
    _require(backend, int(model.num_parameters * backend.bytes_per_weight), "the model's weights")
    with ThreadPoolExecutor(1) as background:
        weights_digest = background.submit(weights.digest)
        decoder = Decoder(model, weights, backend)

    bytes_per_token = model.kv_bytes_per_token(backend.kv_dtype.itemsize)
    num_pages = _count_pages(backend, config.pool_bytes, bytes_per_token * PAGE_SIZE)
    max_context = min(config.max_context, num_pages * PAGE_SIZE)
    backend.allocate(num_pages, max_context)
    runner = Runner(decoder)
    decoder.warm_up()
    _warm_up_sampler(runner)

    limits = Limits(backend.max_logit_rows, backend.max_step_tokens)
    model_key = _model_key(backend, weights_digest.result())
    scheduler = Scheduler(PagePool(num_pages), PrefillBudget(model.attention_break_even), limits, model_key)
    ready = Ready(
        backend=backend.name,
        device=backend.describe_device(),
        max_context=max_context,
        bytes_per_token=bytes_per_token,
        pool_tokens=num_pages * PAGE_SIZE,
    )
    return runner, scheduler, ready


def _count_pages(backend: Backend, pool_bytes: int | None, page_bytes: int) -> int:
    least = _MIN_PAGES * page_bytes
    if pool_bytes is None:
        pool_bytes = backend.default_pool_bytes()
        if pool_bytes < least:
            raise LoadError(f"Too little memory on {backend.device} is left for the cache. Use a smaller model.")
    elif pool_bytes < least:
        raise LoadError(f"--cache-device is too small: this model needs at least {format_bytes(least)}.")
    _require(backend, pool_bytes, "--cache-device")
    return pool_bytes // page_bytes


def _require(backend: Backend, num_bytes: int, purpose: str) -> None:
    if num_bytes > (free := backend.free_bytes()):
        needed, available = format_bytes(num_bytes), format_bytes(free)
        raise LoadError(f"Too little memory on {backend.device} for {purpose}: {needed} needed, {available} free.")


def _warm_up_sampler(runner: Runner) -> None:
    """Behind the scheduler's back, so that nothing is published."""
    params = SamplingParams(top_p=0.9, repetition_penalty=1.1, top_logprobs=1)
    token_ids = array("i", [0])
    runner.launch(Step([], [], [Chunk(0, 1, [0])], [Draw(params, 0, 1, token_ids, 1)], token_ids)).read()


def _model_key(backend: Backend, weights_digest: bytes) -> bytes:
    return digest_fields(
        weights=weights_digest,
        config=repr(backend.config),
        quantization="none",
        dtype=str(backend.dtype),
        kv_layout=f"{backend.kv_dtype} in pages of {PAGE_SIZE}",
        backend=f"{backend.name} on {backend.device.type}",
        numerics=str(backend.numerics_version),
    )
