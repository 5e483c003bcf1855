"""The figures behind /metrics."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from preheat.billing.prices import dollars
from preheat.billing.receipt import Receipt
from preheat.engine.client import Engine

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_KINDS = ("uncached_input", "cached_input", "output")


class Metrics(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.registry = registry = CollectorRegistry()

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(f"preheat_{name}_seconds", meaning, buckets=_SECONDS, registry=registry)

        self.queue_seconds = histogram("queue", "From a request's arrival until the worker reports it admitted.")
        self.first_token_seconds = histogram("first_token", "From a request's arrival until its first token.")
        self.token_gap_seconds = histogram("token_gap", "Between one request's tokens.")
        self.requests = Counter("preheat_requests", "Chat requests, by how they ended.", ["outcome"], registry=registry)
        for outcome in ("completed", "cancelled", "failed", "refused"):
            self.requests.labels(outcome)
        # Whole numbers, so that the totals are exactly the sums of the receipts.
        self._tokens, self._costs = dict.fromkeys(_KINDS, 0), dict.fromkeys(_KINDS, 0)
        self._saved = self._num_hits = 0
        registry.register(self)

    def add(self, receipt: Receipt) -> None:
        for totals, amounts in ((self._tokens, receipt.tokens), (self._costs, receipt.costs)):
            for kind, amount in amounts.items():
                totals[kind] += amount
        self._saved += receipt.saved
        self._num_hits += receipt.cached_tokens > 0

    def collect(self) -> Iterator[Metric]:
        tokens = CounterMetricFamily("preheat_tokens", "Billed tokens.", labels=["kind"])
        costs = CounterMetricFamily("preheat_cost_dollars", "Billed cost.", labels=["kind"])
        for kind in _KINDS:
            tokens.add_metric([kind], self._tokens[kind])
            costs.add_metric([kind], dollars(self._costs[kind]))
        yield from (tokens, costs)

        engine, load = self._engine, self._engine.load
        for name, meaning, value in (
            ("saved_dollars", "What cached tokens would have cost in addition.", dollars(self._saved)),
            ("cache_hits", "Billed requests with any cached tokens.", self._num_hits),
            ("computed_tokens", "Tokens that went through the model.", engine.num_computed_tokens),
            ("preemptions", "Sequences set aside for lack of KV memory.", engine.num_preemptions),
            ("worker_restarts", "Workers that died.", engine.num_restarts),
        ):
            yield CounterMetricFamily(f"preheat_{name}", meaning, value)
        for name, meaning, value in (
            ("ready", "Whether the model can answer.", engine.state == "ready"),
            ("requests_open", "Requests that are queued or running.", engine.num_jobs),
            ("sequences_running", "Choices that hold KV pages.", load.num_running),
            ("sequences_waiting", "Choices that wait for memory, or for another's prefix.", load.num_waiting),
            (
                "cache_capacity_tokens",
                "Tokens that fit into the KV pool.",
                engine.info.pool_tokens if engine.info else 0,
            ),
            ("cache_stored_tokens", "Room in the pool that holds KV.", load.stored_tokens),
            ("cache_active_tokens", "Room in the pool that running choices hold.", load.active_tokens),
        ):
            yield GaugeMetricFamily(f"preheat_{name}", meaning, value)
