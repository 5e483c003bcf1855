"""The scheduler's view of one choice of one job."""

from array import array
from concurrent.futures import Future
from dataclasses import dataclass, field

from preheat.cache.keys import Owner
from preheat.cache.nodes import Visit
from preheat.cache.pool import Lease
from preheat.engine.messages import FinishReason, Job
from preheat_model.sampling.grammar import Matcher
from preheat_model.sampling.params import Draw, Sample, SamplingParams


@dataclass(eq=False)
class JobState:
    """What a job's choices have in common."""

    job_id: int
    job: Job
    sequences: list["Sequence"] = field(default_factory=list)
    num_running: int = 0
    visit: Visit | None = None
    is_admitted: bool = False
    is_paused: bool = False
    is_erased: bool = False
    """Its scope was erased after it arrived, so it caches nothing."""
    grammar: Future[Matcher] | None = None
    num_scored_tokens: int = 0

    @property
    def is_scoring(self) -> bool:
        return self.job.prompt_logprobs is not None and self.num_scored_tokens < len(self.job.prompt) - 1


@dataclass(eq=False, slots=True)
class Sequence:
    state: JobState
    job: Job
    choice: int
    owner: Owner
    token_ids: "array[int]"
    """The prompt and the accepted output."""

    key: object = field(default_factory=object)
    """Its name in the sampler, which must not keep the sequence itself alive."""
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
    matcher: Matcher | None = None
    excess_surprise: float = 0.0
    shuns_drafts: bool = False
    next_guess_at: int = 0
    """When the drafter next looks for a guess, by its count of proposals."""

    @property
    def num_known_tokens(self) -> int:
        return len(self.token_ids) + self.num_pending_tokens

    @property
    def output(self) -> "array[int]":
        return self.token_ids[len(self.job.prompt) :]

    @property
    def num_tokens_left(self) -> int:
        return self.job.max_tokens - (len(self.token_ids) - len(self.job.prompt))

    @property
    def takes_drafts(self) -> bool:
        """Mirostat cannot prepare a draw before it has the result of the last one."""
        has_begun = len(self.token_ids) > len(self.job.prompt)
        return has_begun and not self.shuns_drafts and self.job.sampling.mirostat_tau is None

    @property
    def num_tokens_behind(self) -> int:
        """Zero while loading or paused, and if the token in flight will be the last."""
        job = self.job
        num_known = len(self.token_ids) + self.num_pending_tokens
        if self.is_loading or self.state.is_paused or 0 < job.max_tokens <= num_known - len(job.prompt):
            return 0
        return num_known - self.num_scheduled_tokens

    @property
    def is_ready(self) -> bool:
        """Its grammar must be compiled. A job's first choice scores the prompt, and the others wait for that."""
        state = self.state
        has_grammar = state.grammar is None or (state.grammar.done() and not state.grammar.exception())
        return has_grammar and not (self.choice and state.is_scoring)

    @property
    def reusable_token_ids(self) -> "array[int]":
        """The tokens whose KV may come from the cache, since their logits are not needed.

        The last token always runs.
        """
        return self.token_ids[: self.state.num_scored_tokens if self.state.is_scoring else -1]

    def draw_at(self, position: int, history: "array[int]") -> Draw:
        """`history` is its tokens, followed by any draft."""
        job = self.job
        banned = self.job.banned_token_ids
        start = len(self.job.prompt)
        if job.grammar and self.matcher is None:
            assert self.state.grammar
            self.matcher = self.state.grammar.result().copy()
        if position - start < job.min_tokens:
            banned |= job.stop_token_ids
        forced = None
        if budget := job.thinking_budget:
            forced = budget.forced_at(position, history, start)
            # A grammar allows reasoning only once, and with a ban it might leave no token to draw.
            if not job.grammar and (reopening := budget.banned_at(position, history, start)):
                banned = banned.union(reopening)
        return Draw(
            job.sampling,
            self.choice,
            position,
            history,
            start,
            forced,
            banned,
            self.matcher,
            self.excess_surprise,
            self.key,
            num_drafted=position - self.num_known_tokens,
            pending_row=self.pending_row if self.num_pending_tokens else None,
            token_filter=job.token_filter,
        )

    def score_at(self, position: int) -> Draw:
        params = SamplingParams(top_logprobs=self.job.prompt_logprobs)
        return Draw(params, self.choice, position, self.token_ids, position, forced=self.token_ids[position])

    def accept(self, sample: Sample) -> FinishReason | None:
        self.token_ids.append(sample.token_id)
        self.excess_surprise = sample.excess_surprise
        if sample.token_id in self.job.stop_token_ids:
            return "stop"
        return None if self.num_tokens_left else "length"
