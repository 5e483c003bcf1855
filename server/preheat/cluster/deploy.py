"""Hands the deployments to Ray, which places, restarts and scales them."""

import contextlib
import logging
import math
import os
import secrets
import signal
import tempfile
from collections.abc import Iterator
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

from preheat.engine.messages import EXIT_SECONDS
from preheat.errors import SettingsError
from preheat.startup.authentication import operator_digest, require_guarded
from preheat.startup.settings import Settings
from preheat_model.errors import first_line

_RESOURCE_NAMES = {"num_cpus": "CPU", "num_gpus": "GPU"}
_REPLICAS_PER_INGRESS = 4
# A replica runs this many requests at once.
_REQUESTS_PER_CPU_REPLICA = 64
_REQUESTS_PER_GPU_REPLICA = 256


class Layout(NamedTuple):
    address: str | None
    replicas: int | None
    max_replicas: int | None


def run_cluster(settings: Settings, layout: Layout) -> None:
    if not settings.database_url:
        raise SettingsError("Replicas share keys, budgets and the ledger through PostgreSQL. Set --database-url.")
    if not settings.port:
        raise SettingsError("--port: a cluster needs a fixed port.")
    settings.read_prices()
    require_guarded(settings, is_loopback=settings.host in ("127.0.0.1", "::1", "localhost"))
    with settings.database().transaction():  # This migrates the database once, and reports a wrong URL early.
        digest = operator_digest(settings)
    # Ray's processes inherit this, and a closing terminal signals them all.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with _connected(layout.address) as ray:
        count = _deploy(ray, settings.model_copy(update={"api_key": None}), layout, digest)
        print(
            f"Preheat is serving {settings.model} on {count} replicas at http://{settings.host}:{settings.port}/v1",
            flush=True,
        )
        if layout.address is None:
            _obey_signals(ray)


def _obey_signals(ray: Any) -> None:
    received = SimpleQueue[int]()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: received.put(number))
    while received.get() == signal.SIGHUP:
        replicas = ray.serve.get_deployment_handle("Replica", "preheat")
        replicas.broadcast("reload_prices").results(return_exceptions=True)
    ray.serve.shutdown()


@contextlib.contextmanager
def _connected(address: str | None) -> Iterator[Any]:
    """Connect to Ray. With no address, start a private Ray that stays on this machine."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address is None:
        # Ray reads this on import. It then uses loopback, and probes no address.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    try:
        import ray.serve
    except ImportError:
        raise SettingsError('A cluster needs Ray: pip install ".[cluster]"') from None
    with tempfile.TemporaryDirectory() as decoy:
        options: dict[str, Any] = {"logging_level": logging.WARNING}
        home = str(Path.home())
        if address is None:
            # Unless its home has this file, Ray asks the clouds' metadata addresses where it is running.
            (Path(decoy) / "ray_bootstrap_config.yaml").write_text("{}")
            os.environ["HOME"] = decoy
            options |= {"include_dashboard": False, "runtime_env": {"env_vars": {"HOME": home}}}
        try:
            ray.init(address or "local", **options)
            yield ray
        except ConnectionError as error:
            raise SettingsError(f"Cannot reach Ray at {address}: {first_line(error)}") from None
        finally:
            ray.shutdown()
            os.environ["HOME"] = home


def _deploy(ray: Any, settings: Settings, layout: Layout, digest: str | None) -> int:
    from preheat.cluster.ingress import Ingress
    from preheat.cluster.replica import Replica

    resources = ray.cluster_resources()
    serve = ray.serve
    uses_gpus = settings.device.startswith("cuda") or (settings.device == "auto" and "GPU" in resources)
    count = layout.replicas or max(int(resources.get("GPU", 0)) * uses_gpus, 1)
    most = max(layout.max_replicas or count, count)
    if uses_gpus:
        claim = {"num_gpus": 1, "num_cpus": settings.threads or 2}
        at_once = _REQUESTS_PER_GPU_REPLICA
    else:
        largest = max(node["Resources"].get("CPU", 0) for node in ray.nodes())
        threads = settings.threads or max(int(min(resources.get("CPU", 0) // most, largest)), 1)
        claim = {"num_cpus": threads}
        at_once = _REQUESTS_PER_CPU_REPLICA
        settings = settings.model_copy(update={"threads": threads, "device": "cpu"})
    for name, amount in claim.items():
        resource = _RESOURCE_NAMES[name]
        needed = count * amount
        available = resources.get(resource, 0)
        if layout.address is None and needed > available:
            raise SettingsError(f"{count} replicas need {needed} {resource}s, and this machine has {available:g}.")

    common = {
        "graceful_shutdown_timeout_s": settings.drain_seconds + EXIT_SECONDS,
        "logging_config": {"enable_access_log": False},
    }
    scaling = {"min_replicas": count, "max_replicas": most, "target_ongoing_requests": at_once // 2}
    replicas = serve.deployment(
        Replica,
        **({"autoscaling_config": scaling} if most > count else {"num_replicas": count}),
        **common,
        ray_actor_options=claim,
        max_ongoing_requests=at_once,  # Past this, a conversation spills over to another replica.
        max_queued_requests=settings.max_queue,
        max_constructor_retry_count=3,
        request_router_config={
            "request_router_class": "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"
        },
    )
    ingress = serve.deployment(
        Ingress,
        **common,
        num_replicas=math.ceil(most / _REPLICAS_PER_INGRESS),
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=_REPLICAS_PER_INGRESS * at_once + settings.max_queue,
    )
    try:
        serve.start(http_options={"host": settings.host, "port": settings.port, "keep_alive_timeout_s": 75})
        serve.run(ingress.bind(replicas.bind(settings, digest)), name="preheat")
    except (RuntimeError, ray.exceptions.RayError) as error:
        raise SettingsError(f"Ray could not start the replicas: {str(error).strip().splitlines()[-1]}") from None
    return count
