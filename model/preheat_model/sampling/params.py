"""What to sample, and what came of it. Needs no torch, so the API process and the scheduler can use it."""

import hashlib
from array import array
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self, get_args

from preheat_model.sampling.grammar import Matcher
from preheat_model.sampling.token_filter import TokenFilter

DRAW_BITS = 24
MAX_TOP_LOGPROBS = 20
LOWEST_TEMPERATURE = 1e-5

Stage = Literal[
    "penalties", "dry", "temperature", "top_n_sigma", "top_k", "top_p", "top_a", "min_p", "tfs", "eta_cutoff",
    "epsilon_cutoff", "typical_p", "quadratic", "xtc", "mirostat",
]  # fmt: skip
DEFAULT_ORDER: tuple[Stage, ...] = get_args(Stage)
PENALTY_STAGES: frozenset[Stage] = frozenset({"penalties", "dry"})

_MAY_DEMOTE_THE_BEST = PENALTY_STAGES | {"typical_p", "quadratic", "xtc"}
_CHECKPOINT_FIELDS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_SHORTLISTS = (64, 256, 1024)
_ROOM_FOR_TIES = 16


class Dry(NamedTuple):
    """Penalises a token that would lengthen a repeat of the context's ending."""

    multiplier: float
    base: float = 1.75
    allowed_length: int = 2
    breaker_ids: frozenset[int] = frozenset()
    window: int = 0
    """How many of the latest tokens are searched. Zero means all."""
    max_length: int = 12
    max_occurrences: int = 8
    early_exit_length: int = 8


class Plan(NamedTuple):
    """The work that a draw needs. Draws with equal plans are computed together."""

    stages: tuple[Stage, ...]
    is_greedy: bool
    shortlist: int | None = None
    """How many candidates top-k passes on. None keeps the whole vocabulary."""


@dataclass(frozen=True)
class SamplingParams:
    """Each default turns its sampler off."""

    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    repetition_window: int = 0
    dry: Dry | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    temperature: float = 1.0
    dynatemp_range: float = 0.0
    dynatemp_exponent: float = 1.0
    top_n_sigma: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    top_a: float = 0.0
    min_p: float = 0.0
    tfs: float = 1.0
    eta_cutoff: float = 0.0
    epsilon_cutoff: float = 0.0
    typical_p: float = 1.0
    smoothing_factor: float = 0.0
    smoothing_curve: float = 1.0
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    mirostat_tau: float | None = None
    mirostat_eta: float = 0.1
    order: tuple[Stage, ...] = DEFAULT_ORDER
    seed: int = 0
    top_logprobs: int | None = None
    """None asks for no logprobs, and 0 for the drawn token's alone."""
    reports_chances: bool = False

    @classmethod
    def of_checkpoint(cls, generation_config: Mapping[str, Any]) -> Self:
        stated: dict[str, Any] = {
            name: generation_config[name] for name in _CHECKPOINT_FIELDS if generation_config.get(name) is not None
        }
        if generation_config.get("do_sample") is False:
            stated["temperature"] = 0
        return cls(**stated)

    @cached_property
    def plan(self) -> Plan:
        is_on = self._switches()
        stages = [stage for stage in self.order if is_on[stage]]
        leaves_one = {
            "temperature": self.temperature + self.dynatemp_range < LOWEST_TEMPERATURE,
            "top_k": self.top_k == 1,
        }
        if ends := [index for index, stage in enumerate(stages) if leaves_one.get(stage)]:
            del stages[ends[0] :]
            while stages and stages[-1] not in _MAY_DEMOTE_THE_BEST:
                stages.pop()
        shortlist = None
        # Penalties index the logits by token id, so they cannot run on a shortlist.
        if "top_k" in stages and PENALTY_STAGES.isdisjoint(stages[stages.index("top_k") :]):
            shortlist = next((size for size in _SHORTLISTS if size >= self.top_k + _ROOM_FOR_TIES), None)
        return Plan(tuple(stages), bool(ends), shortlist)

    @property
    def needs_history(self) -> bool:
        """Whether the host must know the last draw to prepare the next. The penalties read it on the device."""
        return "dry" in self.plan.stages or "mirostat" in self.plan.stages

    def _switches(self) -> dict[Stage, object]:
        return {
            "penalties": self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1,
            "dry": self.dry,
            "temperature": self.temperature != 1 or self.dynatemp_range,
            "top_n_sigma": self.top_n_sigma > 0,
            "top_k": self.top_k > 0,
            "top_p": self.top_p < 1,
            "top_a": self.top_a,
            "min_p": self.min_p,
            "tfs": self.tfs < 1,
            "eta_cutoff": self.eta_cutoff,
            "epsilon_cutoff": self.epsilon_cutoff,
            "typical_p": self.typical_p < 1,
            "quadratic": self.smoothing_factor,
            # Two tokens must be able to reach the threshold.
            "xtc": self.xtc_probability and self.xtc_threshold <= 0.5,
            "mirostat": self.mirostat_tau is not None,
        }


class Draw(NamedTuple):
    """A request for one token. It holds all that the sampler reads, so there is no state to roll back."""

    params: SamplingParams
    choice: int
    position: int
    history: "array[int]"
    """Only its first `position` tokens count."""
    prompt_length: int
    forced: int | None = None
    banned: Collection[int] = ()
    matcher: Matcher | None = None
    excess_surprise: float = 0.0
    """For Mirostat: the sum over the earlier draws of their surprise less its target, in bits."""
    sequence_key: Hashable = None
    """This is the same in all draws of one sequence, so that its tokens need not be counted again for each."""
    num_drafted: int = 0
    """How many of the tokens before `position` are a draft, which may yet be rejected."""
    pending_row: int | None = None
    """The row of the last step that draws the token before `position`, if `history` does not have it yet."""
    token_filter: TokenFilter | None = None

    def random_bits(self, purpose: bytes = b"") -> tuple[int, int]:
        name = b"%d %d %d" % (self.params.seed, self.choice, self.position)
        digest = hashlib.blake2b(name, digest_size=2 * DRAW_BITS // 8, person=purpose).digest()
        return divmod(int.from_bytes(digest), 1 << DRAW_BITS)

    def last(self, count: int) -> "array[int]":
        """The end of the history. Zero means all of it."""
        return self.history[max(self.position - count, 0) if count else 0 : self.position]

    @property
    def num_accepted(self) -> int:
        return self.position - self.num_drafted - (self.pending_row is not None)

    @property
    def draft(self) -> "array[int]":
        return self.history[self.num_accepted : self.num_accepted + self.num_drafted]

    @property
    def output(self) -> "array[int]":
        return self.history[self.prompt_length : self.position]


class Logprobs(NamedTuple):
    """Of the model's own distribution, before any grammar, bias, penalty, temperature or filter."""

    drawn: float
    top: list[tuple[int, float]]
    chances: Sequence[float] = ()
    """If asked for, the chance that each token of `top` had of being drawn, after all sampling stages."""


class Guessed(NamedTuple):
    """A draft model's token."""

    token_id: int
    confidence: float
    """That model's own probability for it. It is NaN if the model's output is not finite."""


class Sample(NamedTuple):
    token_id: int
    is_finite: bool = True
    logprobs: Logprobs | None = None
    excess_surprise: float = 0.0
