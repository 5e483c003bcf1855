"""Builds the server's parts from its settings."""

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from typing import NamedTuple

from fastapi import FastAPI

from preheat.allocator import map_large_blocks
from preheat.api.access import AccessRules
from preheat.api.app import create_app
from preheat.billing.database import Database
from preheat.billing.prices import describe_prices
from preheat.cache.stores.leftovers import Leftovers
from preheat.chat import request_log
from preheat.chat.accounts import Accounts
from preheat.chat.served_model import ServedModel
from preheat.chat.service import ChatService
from preheat.console.routes import add_console
from preheat.engine.client import Engine
from preheat.engine.fit import require_fit
from preheat.engine.messages import CacheConfig, WorkerConfig
from preheat.engine.process import WorkerProcess
from preheat.errors import SettingsError, StorageError
from preheat.files import read_text_file
from preheat.startup.draft_model import draft_model_config, require_same_tokens
from preheat.startup.settings import Settings
from preheat_model.checkpoint import Checkpoint
from preheat_model.errors import LoadError
from preheat_model.families.registry import read_spec
from preheat_model.gguf.names import model_name

logger = logging.getLogger(__name__)


class Assembly(NamedTuple):
    app: FastAPI
    service: ChatService
    leftovers: Leftovers


@contextlib.asynccontextmanager
async def assembled(
    settings: Settings, config: WorkerConfig, operator_digest: str | None, worker: WorkerProcess | None = None
) -> AsyncIterator[Assembly]:
    """The worker is still loading. Leaving the context settles all bills, and stops it."""
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # Its thread pool would take the kernels' cores.
    map_large_blocks()
    request_log.logger.disabled = settings.no_request_log
    engine = Engine(config, max_jobs=settings.max_queue)
    await engine.spawn(worker)
    try:
        database = _opened(settings.database())
        model = _served_model(settings, config)
        accounts = Accounts(database, settings.read_prices(), min_pin_tokens=config.cache.min_tokens)
        _ = model.tokenizer.vocabulary  # It is built while the worker loads, so that no request waits for it.
        service = ChatService(model, engine, accounts, preheats=not settings.no_preheat)
        rules = AccessRules(operator_digest, not settings.allow_no_key, settings.cors_origins)
        leftovers = Leftovers(settings.data_dir.absolute(), config.cache.expiry_seconds)
        if settings.cache_disk == 0:
            await asyncio.to_thread(leftovers.expire)
        chores = asyncio.gather(
            accounts.ledger_writer.run(),
            accounts.erasures.follow_other_servers(),
            leftovers.keep_expiring(),
            return_exceptions=True,
        )
        try:
            app = create_app(service, rules, keep_alive_seconds=settings.keep_alive_seconds)
            add_console(app)
            yield Assembly(app, service, leftovers)
        finally:
            await accounts.finish_billing()
            await accounts.ledger_writer.flush()
            chores.cancel()
            await asyncio.gather(chores, return_exceptions=True)
    finally:
        await engine.stop()


def _opened(database: Database) -> Database:
    """Migrates it, or finds out now that it cannot be read. A folder that cannot be written has no keys to guard."""
    try:
        with database.transaction():
            pass
    except StorageError as error:
        if database.exists:
            raise
        logger.warning("%s Nothing will be recorded until that changes.", error)
    return database


def reload_prices(settings: Settings, accounts: Accounts) -> None:
    """Requests that have started keep the prices that they started with."""
    try:
        accounts.prices = settings.read_prices()
    except SettingsError as error:
        logger.error("The prices stay as they were. %s", error)
    else:
        logger.info("Reloaded the prices from %s, %s.", settings.prices, describe_prices(accounts.prices))


def worker_config(settings: Settings) -> WorkerConfig:
    if settings.draft_model and not settings.no_speculation:
        return _config_with_draft_model(settings, settings.draft_model)
    checkpoint = _fetch(settings, lambda small_files: require_fit(_config_for(small_files, settings)))
    return _config_for(checkpoint, settings)


def _config_with_draft_model(settings: Settings, name: str) -> WorkerConfig:
    """The draft model is small, so it is fetched whole before the target's weights, once the two are known to suit."""
    target = Checkpoint.fetch(settings.model, revision=settings.revision, with_weights=False)

    def config_for(checkpoint: Checkpoint, draft: Checkpoint) -> WorkerConfig:
        return replace(_config_for(checkpoint, settings), draft_model=draft_model_config(draft, settings))

    def refuse_unsuited(small_files: Checkpoint) -> None:
        require_same_tokens(target, small_files, settings)
        require_fit(config_for(target, small_files))

    try:
        draft = Checkpoint.fetch(name, with_weights=not settings.random_weights, before_download=refuse_unsuited)
    except LoadError as error:
        raise LoadError(f"--draft-model: {error}") from None
    require_same_tokens(target, draft, settings)
    return config_for(_fetch(settings, lambda small_files: require_fit(config_for(small_files, draft))), draft)


def _fetch(settings: Settings, before_download: Callable[[Checkpoint], None]) -> Checkpoint:
    with_weights = not settings.random_weights
    return Checkpoint.fetch(
        settings.model, revision=settings.revision, with_weights=with_weights, before_download=before_download
    )


def _config_for(checkpoint: Checkpoint, settings: Settings) -> WorkerConfig:
    model = read_spec(checkpoint.read_json("config.json"), settings.rope_scaling, served_context=settings.max_context)
    if settings.max_context and settings.max_context > model.max_context:
        raise SettingsError(f"--max-context: this model reads at most {model.max_context} tokens. See --rope-scaling.")
    return WorkerConfig(
        checkpoint=checkpoint,
        model=model,
        device=settings.device,
        threads=settings.threads,
        plain_torch=settings.plain_torch,
        dependent_launch=not settings.no_dependent_launch,
        random_weights=settings.random_weights,
        quantize=settings.quantize,
        quantize_kv=settings.quantize_kv,
        speculates=not settings.no_speculation,
        max_context=settings.max_context or model.max_context,
        cache=CacheConfig(
            device_bytes=settings.cache_device,
            ram_bytes=settings.cache_ram,
            disk_bytes=settings.cache_disk,
            data_dir=settings.data_dir.absolute(),
            disk_write_rate=settings.cache_write_rate,
            expiry_seconds=settings.cache_days * 24 * 3600,
            min_tokens=settings.min_cache_tokens,
        ),
    )


def _served_model(settings: Settings, config: WorkerConfig) -> ServedModel:
    return ServedModel(
        settings.model_name or model_name(settings.model),
        config.checkpoint,
        vocab_size=config.model.vocab_size,
        template=read_text_file(settings.chat_template) if settings.chat_template else None,
        template_variables=settings.template_kwargs,
    )
