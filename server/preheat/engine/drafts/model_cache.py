"""The draft model's KV. It has a prefix cache of its own, so the target model's pages do not depend on it."""

from array import array
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from preheat.cache.nodes import common_tokens
from preheat.cache.prefix_cache import PrefixCache
from preheat.engine.admission import Admission
from preheat.engine.budget import PrefillBudget
from preheat.engine.messages import Counted, Job
from preheat.engine.sequence import JobState, Sequence
from preheat_model.batch import PAGE_SIZE


@dataclass(eq=False, slots=True)
class DraftSequence(Sequence):
    """A sequence as the draft model has it. Its KV may be any distance behind the target model's."""

    guesses: "array[int]" = field(default_factory=lambda: array("i"))
    """The tokens that it last drafted. They follow `token_ids`, and `num_scheduled_tokens` may reach into them."""
    is_broken: bool = False
    """Whether the draft model's output for it was not finite."""
    has_begun: bool = False
    """Whether what the cache had for it has been counted."""

    @classmethod
    def of(cls, target: Sequence, *, is_background: bool = False) -> "DraftSequence":
        job = Job(prompt=target.job.prompt, max_tokens=0, scope=target.job.scope, is_background=is_background)
        state = JobState(target.state.job_id, job, is_admitted=True)
        token_ids = target.token_ids[: target.num_computed_tokens + 1]
        return cls(state, job, target.choice, target.owner, token_ids)

    def afresh(self) -> "DraftSequence":
        """The same tokens, with no pages."""
        return DraftSequence(self.state, self.job, self.choice, self.owner, self.token_ids)

    @property
    def num_missing_tokens(self) -> int:
        """Those that lack KV, but for the last, which runs in order to draft."""
        return len(self.token_ids) - 1 - self.num_computed_tokens


class DraftCache:
    def __init__(
        self, cache: PrefixCache, budget: PrefillBudget, copy_pages: Callable[[list[tuple[int, int]]], None]
    ) -> None:
        self.cache = cache
        self.budget = budget
        self.counts = Counter[Counted]()
        self.admission = Admission(cache, budget.seconds, lambda _: None, min_tokens=0)
        self.running: list[Sequence] = []
        self._copy_pages = copy_pages

    def try_admit(self, sequence: DraftSequence) -> bool:
        """Whether it can run now. It may have to wait for room, for a load, or for another that has its prefix."""
        if not sequence.lease:
            self.admission.try_admit(sequence, self.running)
            if not sequence.lease:
                return False
            self.running.append(sequence)
            self._copy_pages(self.cache.pool.take_copies())
            self.admission.start_loads()
        if not (sequence.is_loading or sequence.has_begun):
            sequence.has_begun = True
            self.counts["draft_model_cached_tokens"] += sequence.num_computed_tokens
        return not (sequence.is_loading or sequence.is_broken)

    def follow(self, sequence: DraftSequence, news: "array[int]") -> int:
        """Append tokens that the target model has accepted, and return how many of the guesses were right."""
        num_right = common_tokens(sequence.guesses, news) if sequence.guesses else 0
        num_valid = min(sequence.num_scheduled_tokens, len(sequence.token_ids) + num_right)
        sequence.token_ids += news
        del sequence.guesses[:]
        if sequence.lease and not sequence.is_loading:
            self.advance(sequence, min(num_valid, len(sequence.token_ids) - 1))
        return num_right

    def advance(self, sequence: DraftSequence, num_computed: int) -> None:
        """Note that so many of its tokens have KV. A prompt is published at once, and output by the page."""
        assert sequence.lease
        start = sequence.num_computed_tokens
        sequence.num_computed_tokens = num_computed
        sequence.num_scheduled_tokens = num_computed
        self.counts["draft_model_computed_tokens"] += num_computed - start
        if num_computed // PAGE_SIZE > start // PAGE_SIZE or start < min(num_computed, len(sequence.job.prompt)):
            self.cache.pool.publish(sequence.lease, sequence.token_ids, num_computed)

    def grow(self, sequence: DraftSequence, num_guesses: int) -> bool:
        """Give it pages for its tokens and its guesses. The last guess does not run."""
        assert sequence.lease
        return self.cache.pool.grow(sequence.lease, len(sequence.token_ids) + max(num_guesses - 1, 0))

    def release(self, sequence: DraftSequence) -> None:
        if sequence.lease:
            self.running.remove(sequence)
            self.admission.release(sequence)

    def has(self, sequence: DraftSequence) -> bool:
        """Whether some tier holds all of its KV."""
        return self.admission.preview(sequence.owner, sequence.token_ids).cached_tokens == len(sequence.token_ids) - 1
