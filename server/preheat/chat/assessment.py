"""The prompt's side of the bill and the cache report, once it is known what the worker reused."""

from dataclasses import dataclass
from typing import NamedTuple

from preheat.billing.pins import Pinning, PinStatus, PinStore, Prefixes
from preheat.billing.prices import Prices
from preheat.billing.receipt import PROMPT_SOURCES, PromptUse, Receipt
from preheat.cache.keys import Retention
from preheat.cache.prefix_cache import TIER_NAMES
from preheat.chat.misses import Miss, diagnose
from preheat.chat.request import ChatRequest
from preheat.chat.served_model import ServedModel
from preheat.engine.client import Engine
from preheat.engine.messages import Pin, Reuse
from preheat.thread_pools import STORAGE
from preheat_model.text.prompt import Prompt


class PinReport(NamedTuple):
    path: str
    tokens: int
    ttl_seconds: int
    status: PinStatus


@dataclass(frozen=True)
class Assessment:
    receipt: Receipt
    tiers: dict[str, int]
    miss: Miss | None
    pins: list[PinReport]

    @classmethod
    def of_nothing(cls, prices: Prices) -> "Assessment":
        return cls(Receipt(prices=prices), dict.fromkeys(TIER_NAMES, 0), None, [])

    def __add__(self, other: "Assessment") -> "Assessment":
        tiers = {name: count + other.tiers[name] for name, count in self.tiers.items()}
        miss = max(filter(None, (self.miss, other.miss)), key=lambda miss: miss.tokens_lost, default=None)
        return Assessment(self.receipt + other.receipt, tiers, miss, self.pins + other.pins)


class Assessor:
    def __init__(self, model: ServedModel, engine: Engine, pins: PinStore) -> None:
        self._model = model
        self._engine = engine
        self._pins = pins

    async def assess(
        self,
        request: ChatRequest,
        prompt: Prompt,
        reuse: Reuse,
        prices: Prices,
        arrived_at: float,
        *,
        is_quote: bool = False,
    ) -> Assessment:
        """Unless it is a quote, the request's pins are on disk when this returns."""
        assert self._engine.info
        max_pinned = _room_for_pins(self._engine.info.capacity_tokens, request.scope.retention)

        def work() -> tuple[Assessment, list[Pin]]:
            pin_requests = [marker.pin_request(prompt) for marker in request.markers]
            if request.scope.uses_cache:
                prefixes = Prefixes(request.scope.owner, self._model.name, prompt.token_ids)
                pinning = self._pins.settle(
                    prefixes, pin_requests, arrived_at=arrived_at, max_tokens=max_pinned, is_quote=is_quote
                )
            else:  # It asked for the work to be done again, so an earlier pin does not refund that work either.
                pinning = Pinning(statuses=["cache_off"] * len(pin_requests))
            counts = prompt.count_by_kind()
            receipt = Receipt(
                prices=prices,
                prompt=PromptUse.of(len(prompt.token_ids), reuse.cached_tokens, pin_requests, pinning),
                prompt_breakdown={kind: counts[kind] for kind in PROMPT_SOURCES},
            )
            outcomes = zip(request.markers, pin_requests, pinning.statuses, strict=True)
            reports = [PinReport(marker.path, *pin_request, status) for marker, pin_request, status in outcomes]
            # A pin that a longer one outlasts, or nearly, adds nothing to the KV's protection.
            commands: list[Pin] = []
            for pin in sorted(pinning.live, key=lambda pin: -pin.num_tokens):
                if not commands or pin.expires_at > commands[-1].until + 1:
                    commands.append(Pin(request.scope, prompt.token_ids[: pin.num_tokens], pin.expires_at))
            miss = diagnose(prompt, reuse, self._model, request.conversation)
            miss = miss and miss._replace(path=request.origins.get(miss.path, miss.path))
            return Assessment(receipt, reuse.tokens_by_tier, miss, reports), commands

        assessment, commands = await STORAGE.run(work)
        if not is_quote:
            for command in commands:
                self._engine.pin(command)
        return assessment


def _room_for_pins(capacity_tokens: dict[str, int], retention: Retention) -> int:
    """Half of the largest tier that the prompt may be kept in."""
    usable = [tokens for name, tokens in capacity_tokens.items() if name != "disk" or retention == Retention.DISK]
    return max(usable) // 2
