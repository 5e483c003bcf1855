"""The figures behind /metrics."""

from collections.abc import Iterable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from preheat.billing.ledger import Outcome
from preheat.billing.prices import dollars
from preheat.billing.receipt import TOKEN_KINDS
from preheat.cache.prefix_cache import DEVICE, TIER_NAMES
from preheat.chat.assessment import Assessment
from preheat.chat.misses import HINTS
from preheat.engine.client import Engine
from preheat.engine.fallback import CAUSES
from preheat.engine.messages import Counted

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_OUTCOMES = ("completed", "cancelled", "failed", "refused")
_WORKER_COUNTS: dict[Counted, str] = {
    "computed_tokens": "Tokens that went through the model for requests, wrong drafts aside.",
    "preheated_tokens": "Tokens computed in idle time, and not billed.",
    "drafted_tokens": "Guessed tokens that a step checked.",
    "accepted_draft_tokens": "Those that were right.",
    "draft_model_drafted_tokens": "The checked guesses that came from the draft model.",
    "draft_model_accepted_tokens": "Those of the draft model's that were right.",
    "draft_model_computed_tokens": "Tokens of prompts and replies whose KV the draft model computed.",
    "draft_model_cached_tokens": "Tokens whose KV the draft model found in the cache.",
    "preemptions": "Sequences preempted for lack of KV memory.",
}


class Metrics(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.registry = registry = CollectorRegistry()

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(f"preheat_{name}_seconds", meaning, buckets=_SECONDS, registry=registry)

        self.queue_seconds = histogram("queue", "From a request's arrival until the worker reports it admitted.")
        self.first_token_seconds = histogram("first_token", "From a request's arrival until its first token.")
        self.token_gap_seconds = histogram("token_gap", "Between one request's tokens.")

        def counter(name: str, meaning: str, label: str, values: Iterable[str]) -> Counter:
            labelled = Counter(f"preheat_{name}", meaning, [label], registry=registry)
            for value in values:
                labelled.labels(value)
            return labelled

        self.requests = counter("requests", "Requests to generate, by how they ended.", "outcome", _OUTCOMES)
        self._hit_tokens = counter("cache_hit_tokens", "Cached tokens, by where they were.", "tier", TIER_NAMES)
        self._misses = counter("cache_misses", "Requests that lost cached work.", "reason", HINTS)
        self._lost_tokens = counter("cache_lost_tokens", "The tokens that those requests lost.", "reason", HINTS)
        # These are whole numbers, so that the totals are exactly the sums of the receipts.
        self._tokens = dict.fromkeys(TOKEN_KINDS, 0)
        self._costs = dict.fromkeys(TOKEN_KINDS, 0)
        self._saved = self._credited = self._num_hits = 0
        registry.register(self)

    def add(self, outcome: Outcome, assessment: Assessment) -> None:
        self.requests.labels(outcome).inc()
        receipt = assessment.receipt
        for tier, count in assessment.tiers.items():
            self._hit_tokens.labels(tier).inc(count)
        if miss := assessment.miss:
            self._misses.labels(miss.reason).inc()
            self._lost_tokens.labels(miss.reason).inc(miss.tokens_lost)
        for totals, amounts in ((self._tokens, receipt.tokens), (self._costs, receipt.costs)):
            for kind, amount in amounts.items():
                totals[kind] += amount
        self._saved += receipt.saved
        self._credited += receipt.pin_credit
        self._num_hits += receipt.prompt.cached > 0

    def collect(self) -> Iterator[Metric]:
        tokens = CounterMetricFamily("preheat_tokens", "Billed tokens.", labels=["kind"])
        costs = CounterMetricFamily("preheat_cost_dollars", "Billed cost.", labels=["kind"])
        for kind in TOKEN_KINDS:
            tokens.add_metric([kind], self._tokens[kind])
            costs.add_metric([kind], dollars(self._costs[kind]))
        yield from (tokens, costs)
        yield from self._path_metrics()

        engine = self._engine
        load = self._engine.load
        for name, meaning, value in (
            ("saved_dollars", "What cached tokens would have cost in addition.", dollars(self._saved)),
            ("pin_credit_dollars", "Refunds for pinned tokens that were computed again.", dollars(self._credited)),
            ("cache_hits", "Billed requests with any cached tokens.", self._num_hits),
            *((name, meaning, engine.counts[name]) for name, meaning in _WORKER_COUNTS.items()),
            ("worker_restarts", "Workers that died or hung.", engine.num_restarts),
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
                engine.info.capacity_tokens[DEVICE] if engine.info else 0,
            ),
            ("cache_stored_tokens", "Room in the pool that holds KV.", load.stored_tokens),
            ("cache_active_tokens", "Room in the pool that running choices hold.", load.active_tokens),
        ):
            yield GaugeMetricFamily(f"preheat_{name}", meaning, value)

    def _path_metrics(self) -> Iterator[Metric]:
        engine = self._engine
        meaning = "The path that computes, and why no faster one does."
        path = GaugeMetricFamily("preheat_path_info", meaning, labels=["path", "reason"])
        if engine.info:
            path.add_metric([engine.info.path, "; ".join(engine.reasons_for_path)], 1)
        yield path
        steps = GaugeMetricFamily("preheat_paths_given_up", "Faster paths that failed.", labels=["cause"])
        for cause in CAUSES:
            steps.add_metric([cause], sum(step.cause == cause for step in engine.fallback.steps))
        yield steps
