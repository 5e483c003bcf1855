"""The scheduler's view of one choice of one job."""

from array import array
from dataclasses import dataclass, field

from preheat.cache.keys import Owner
from preheat.cache.nodes import Visit
from preheat.cache.pool import Lease
from preheat.engine.messages import FinishReason, Job
from preheat_model.sampling.params import Draw


@dataclass(eq=False)
class JobState:
    """What a job's choices have in common."""

    job_id: int
    job: Job
    sequences: list["Sequence"] = field(default_factory=list)
    num_running: int = 0
    visit: Visit | None = None
    is_admitted: bool = False
    is_erased: bool = False
    """Its scope was erased after it arrived, so it caches nothing."""


@dataclass(eq=False)
class Sequence:
    state: JobState
    choice: int
    owner: Owner
    token_ids: "array[int]"
    """The prompt and the accepted output."""

    lease: Lease | None = None
    is_loading: bool = False
    """Whether a lower tier is writing to its pages."""
    num_scheduled_tokens: int = 0
    """Tokens whose KV exists or is being computed."""
    num_computed_tokens: int = 0
    """Tokens whose KV exists and has proved finite."""
    num_pending_tokens: int = 0
    """Tokens that steps in flight are drawing."""
    pending_row: int = 0
    """The row of its step that draws the newest of them."""
    waits_for: "tuple[Sequence, int] | None" = field(default=None, repr=False)
    """Another sequence that is computing our first tokens, and how many."""

    @property
    def job(self) -> Job:
        return self.state.job

    @property
    def num_known_tokens(self) -> int:
        return len(self.token_ids) + self.num_pending_tokens

    @property
    def num_tokens_behind(self) -> int:
        """Zero while loading, and if the token in flight will be the last."""
        if self.is_loading or 0 < self.job.max_tokens <= self.num_known_tokens - len(self.job.prompt):
            return 0
        return self.num_known_tokens - self.num_scheduled_tokens

    def next_draw(self) -> Draw:
        return Draw(self.job.sampling, self.choice, self.num_known_tokens, self.token_ids, len(self.job.prompt))

    def accept(self, token_id: int) -> FinishReason | None:
        self.token_ids.append(token_id)
        self.num_pending_tokens -= 1
        if token_id in self.job.stop_token_ids:
            return "stop"
        return "length" if len(self.token_ids) - len(self.job.prompt) >= self.job.max_tokens else None
