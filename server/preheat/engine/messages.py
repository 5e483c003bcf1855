"""What the API process and the worker say to each other: pickles, each behind its length."""

import pickle
from array import array
from dataclasses import dataclass
from typing import Literal, NamedTuple

from preheat.cache.keys import Scope
from preheat_model.checkpoint import Checkpoint
from preheat_model.config import ModelConfig
from preheat_model.sampling.params import Logprobs, SamplingParams

HEADER_BYTES = 8
FinishReason = Literal["stop", "length"]


def frame(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return len(body).to_bytes(HEADER_BYTES) + body


# To the worker: one WorkerConfig, then Submit and Cancel.


@dataclass(frozen=True, kw_only=True)
class WorkerConfig:
    checkpoint: Checkpoint
    model: ModelConfig
    max_context: int
    device: str = "auto"
    threads: int | None = None
    plain_torch: bool = False
    random_weights: bool = False
    pool_bytes: int | None = None


@dataclass(frozen=True, kw_only=True)
class Job:
    prompt: "array[int]"
    max_tokens: int
    sampling: SamplingParams
    scope: Scope = Scope()
    num_choices: int = 1
    stop_token_ids: frozenset[int] = frozenset()


class Submit(NamedTuple):
    job_id: int
    job: Job


class Cancel(NamedTuple):
    job_id: int
    choice: int | None = None
    """None cancels all choices."""


# From the worker: a Ready or a LoadError, then one Report for each step.


@dataclass(frozen=True, kw_only=True)
class Ready:
    backend: str
    device: str
    max_context: int
    bytes_per_token: int
    pool_tokens: int


class Admitted(NamedTuple):
    """Sent once for a job, ahead of its first token."""

    job_id: int
    cached_tokens: int


class Token(NamedTuple):
    job_id: int
    choice: int
    token_id: int
    logprobs: Logprobs | None
    finish_reason: FinishReason | None


class Failed(NamedTuple):
    job_id: int
    reason: str


Event = Admitted | Token | Failed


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
    num_computed_tokens: int
    """Tokens that went through the model since the last report."""
    num_preemptions: int
