"""What to sample, and what came of it. Needs no torch, so the API process and the scheduler can use it."""

import hashlib
from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

DRAW_BITS = 24
MAX_TOP_LOGPROBS = 20
_CHECKPOINT_FIELDS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class SamplingParams:
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int = 0
    top_logprobs: int | None = None
    """None asks for no logprobs, and 0 for the drawn token's alone."""

    @classmethod
    def of_checkpoint(cls, generation_config: Mapping[str, Any]) -> Self:
        stated: dict[str, Any] = {
            name: generation_config[name] for name in _CHECKPOINT_FIELDS if generation_config.get(name) is not None
        }
        if generation_config.get("do_sample") is False:
            stated["temperature"] = 0
        return cls(**stated)

    @property
    def is_greedy(self) -> bool:
        return self.temperature < 1e-5 or self.top_k == 1

    @property
    def needs_history(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


class Draw(NamedTuple):
    """A request for one token. It holds all that the sampler reads, so there is no state to roll back."""

    params: SamplingParams
    choice: int
    position: int
    history: "array[int]"
    prompt_length: int

    def random_bits(self) -> tuple[int, int]:
        name = f"{self.params.seed} {self.choice} {self.position}".encode()
        return divmod(int.from_bytes(hashlib.blake2b(name, digest_size=2 * DRAW_BITS // 8).digest()), 1 << DRAW_BITS)


class Logprobs(NamedTuple):
    """Of the model's own distribution, before any bias, penalty, temperature or filter."""

    drawn: float
    top: list[tuple[int, float]]


class Sample(NamedTuple):
    token_id: int
    is_finite: bool = True
    logprobs: Logprobs | None = None
