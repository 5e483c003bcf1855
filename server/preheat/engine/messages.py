"""What the API process and the worker say to each other: pickles, each behind its length."""

import math
import pickle
from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

from preheat.cache.diagnosis import Evidence
from preheat.cache.keys import Scope, Selection
from preheat.cache.prefix_cache import WEEK_SECONDS
from preheat.engine.thinking import ThinkingBudget
from preheat_model.checkpoint import Checkpoint
from preheat_model.sampling.params import Logprobs, SamplingParams
from preheat_model.sampling.token_filter import TokenFilter
from preheat_model.spec import ModelSpec

HEADER_BYTES = 8
EXIT_SECONDS = 20
"""How long a worker whose input has closed may take to write its cache to disk."""
KERNEL_FAILURE = 70
"""The exit status of a worker that ends with an error in its back end."""
FinishReason = Literal["stop", "length"]
Counted = Literal[
    "computed_tokens",
    "preheated_tokens",
    "drafted_tokens",
    "accepted_draft_tokens",
    "draft_model_drafted_tokens",
    "draft_model_accepted_tokens",
    "draft_model_computed_tokens",
    "draft_model_cached_tokens",
    "preemptions",
]


def frame(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return len(body).to_bytes(HEADER_BYTES) + body


# To the worker: one WorkerConfig, then commands.


@dataclass(frozen=True, kw_only=True)
class CacheConfig:
    """A size of None is chosen from the room that there is."""

    device_bytes: int | None = None
    ram_bytes: int | None = None
    disk_bytes: int | None = None
    data_dir: Path | None = None
    disk_write_rate: float = math.inf
    expiry_seconds: float = WEEK_SECONDS
    min_tokens: int = 0


class DraftModelConfig(NamedTuple):
    checkpoint: Checkpoint
    model: ModelSpec
    uses_idle_time: bool = True


@dataclass(frozen=True, kw_only=True)
class WorkerConfig:
    checkpoint: Checkpoint
    model: ModelSpec
    max_context: int
    device: str = "auto"
    threads: int | None = None
    plain_torch: bool = False
    dependent_launch: bool = True
    always_checks: bool = False
    """Whether to compare with plain torch even if an earlier start has passed."""
    random_weights: bool = False
    quantize: Literal["int8", "int4"] | None = None
    quantize_kv: Literal["int8"] | None = None
    speculates: bool = True
    draft_model: DraftModelConfig | None = None
    cache: CacheConfig = field(default_factory=CacheConfig)


@dataclass(frozen=True, kw_only=True)
class Job:
    prompt: "array[int]"
    max_tokens: int
    """With zero, the prompt is only cached."""
    sampling: SamplingParams = field(default_factory=SamplingParams)
    scope: Scope = Scope()
    num_choices: int = 1
    stop_token_ids: frozenset[int] = frozenset()
    min_tokens: int = 0
    banned_token_ids: frozenset[int] = frozenset()
    token_filter: TokenFilter | None = None
    grammar: str | None = None
    thinking_budget: ThinkingBudget | None = None
    prediction: "array[int] | None" = None
    prompt_logprobs: int | None = None
    """Score the prompt, with this many top logprobs a token. Stored KV gives no logits, so none is reused."""
    is_background: bool = False
    """Our own guess at a later prompt. It runs in short steps, and tells nothing about the traffic."""

    @cached_property
    def needs_history(self) -> bool:
        """Whether a draw cannot be prepared before the last one is known."""
        bans_phrases = self.token_filter and self.token_filter.needs_history
        return bool(self.sampling.needs_history or self.grammar or self.thinking_budget or bans_phrases)


class Submit(NamedTuple):
    jobs: dict[int, Job]
    """The jobs by id. They travel together so that what they share, such as a grammar, is sent once."""


class Cancel(NamedTuple):
    job_id: int
    choice: int | None = None
    """None cancels all choices."""


class Pause(NamedTuple):
    """A paused job computes nothing, and gives up its batch slots and pages to any other that needs them."""

    job_id: int
    is_paused: bool


class Pin(NamedTuple):
    scope: Scope
    token_ids: "array[int]"
    until: float


class LookUp(NamedTuple):
    """Answered with the `Reuse` that this prompt would get."""

    scope: Scope
    prompt: "array[int]"


class MeasureUse(NamedTuple):
    """Answered with a `TierUse` for each tier. With no tenant, it is the use of all."""

    tenant: str | None
    of_draft_model: bool = False


class Erase(NamedTuple):
    """Answered with None when it is done, or with why it failed."""

    selection: Selection


class MeasureMemory(NamedTuple):
    """Answered with a `MemoryLimit`."""

    num_threads: int | None


class MemoryLimit(NamedTuple):
    read_rate: float
    """How fast the device reads its memory, in bytes a second."""
    weight_bytes: int
    """What one step reads of the weights."""


class Withdraw(NamedTuple):
    """Cancels a job. Answered with how many of its tokens have KV, or with None if it had ended."""

    job_id: int


Question = LookUp | MeasureUse | MeasureMemory | Erase | Withdraw


class Ask(NamedTuple):
    question_id: int
    question: Question


Command = Submit | Cancel | Pause | Pin | Ask


# From the worker: a Starting, the check's Comparisons, and a Ready or a LoadError. Then one Report for each step,
# and an Answer for each Ask. A Deadline may come at any time.


class Deadline(NamedTuple):
    seconds: float
    """From now on, a silence this long means that the worker hangs."""


class Starting(NamedTuple):
    path: str
    uses_dependent_launch: bool
    stack: dict[str, str]
    obstacles: list[str]
    """Why no faster device or path was chosen."""


class Answer(NamedTuple):
    question_id: int
    value: Any


class DraftModelInfo(NamedTuple):
    path: str
    max_context: int
    bytes_per_token: int


@dataclass(frozen=True, kw_only=True)
class Ready:
    path: str
    device: str
    obstacles: list[str]
    record_of_pass: Path
    quantization: str | None
    """The names of the weights' quantized formats."""
    weight_bytes: int
    max_context: int
    bytes_per_token: int
    capacity_tokens: dict[str, int]
    """The capacity of each tier. It is zero for one that is off."""
    disk_folder: Path | None
    draft_model: DraftModelInfo | None = None

    @property
    def total_bytes_per_token(self) -> int:
        """With the draft model's KV."""
        return self.bytes_per_token + (self.draft_model.bytes_per_token if self.draft_model else 0)


class Reuse(NamedTuple):
    tokens_by_tier: dict[str, int]
    evidence: Evidence

    @property
    def cached_tokens(self) -> int:
        return sum(self.tokens_by_tier.values())


class Admitted(NamedTuple):
    """Sent once for a job, ahead of its first token."""

    job_id: int
    reuse: Reuse


class Prefilled(NamedTuple):
    """Ends a job that asked for no tokens."""

    job_id: int


class Scored(NamedTuple):
    """For the prompt's next tokens, from its second on. All of these come ahead of the job's first token."""

    job_id: int
    logprobs: list[Logprobs]


class Token(NamedTuple):
    job_id: int
    choice: int
    token_id: int
    logprobs: Logprobs | None
    finish_reason: FinishReason | None
    was_predicted: bool = False


class Failed(NamedTuple):
    job_id: int
    cause: Literal["not_finite", "grammar"]
    reason: str


Progress = Admitted | Scored | Prefilled | Token
Event = Progress | Failed


class Load(NamedTuple):
    num_running: int = 0
    num_waiting: int = 0
    active_tokens: int = 0
    """The room in the pool that running sequences hold."""
    stored_tokens: int = 0
    """The room that holds any KV, theirs included."""


class Report(NamedTuple):
    events: list[Event]
    load: Load
    counts: Mapping[Counted, int]
    """What has been counted since the last report."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle would call into Python twice for each named tuple, and a report may hold hundreds of tokens."""
        events = [tuple(event) if type(event) is Token else event for event in self.events]
        return _unpickle_report, (events, tuple(self.load), dict(self.counts))


def _unpickle_report(events: list[Any], load: tuple[int, ...], counts: dict[Counted, int]) -> Report:
    events = [tuple.__new__(Token, event) if type(event) is tuple else event for event in events]
    return Report(events, Load(*load), counts)
