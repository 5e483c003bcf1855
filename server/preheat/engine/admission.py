"""Gives a waiting sequence its pages and all the KV that already exists, wherever that is."""

from array import array
from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Literal

from preheat.cache.keys import Owner
from preheat.cache.nodes import common_tokens
from preheat.cache.pool import Lease
from preheat.cache.prefix_cache import ComputeSeconds, Hit, PrefixCache
from preheat.cache.retention import last_visit
from preheat.engine.messages import Admitted, Reuse
from preheat.engine.sequence import Sequence
from preheat_model.batch import PAGE_SIZE

Shortage = Literal["capacity", "fair_share"]
"""Why a sequence cannot be admitted.

With "capacity" there is no room for anyone. With "fair_share" the remaining pages are within other tenants' shares, so
only those tenants may take them.
"""

_GENERATION_PROMPT_TOKENS = 8  # The next turn may render this many tokens at a prompt's end differently.


class Admission:
    def __init__(
        self, cache: PrefixCache, compute_seconds: ComputeSeconds, emit: Callable[[Admitted], None], min_tokens: int
    ) -> None:
        self._cache = cache
        self._pool = cache.pool
        self._compute_seconds = compute_seconds
        self._emit = emit
        self._min_tokens = min_tokens
        self._unstarted_loads: list[Callable[[], None]] = []
        self.abandoned: set[Lease] = set()
        """Leases of cancelled sequences, which go back once their load has ended."""

    def preview(self, owner: Owner, prompt: "array[int]") -> Reuse:
        hit = self._look_up(owner, prompt[:-1], self._min_tokens)
        return Reuse(hit.by_tier(len(hit.loads)), self._cache.evidence(hit))

    def try_admit(self, sequence: Sequence, running: list[Sequence]) -> Shortage | None:
        """Returns what is short, if anything. Otherwise the sequence now has a lease, or waits for another sequence."""
        if sequence.waits_for:
            leader, num_shared = sequence.waits_for
            if leader.lease and not leader.state.is_paused and leader.num_computed_tokens < num_shared:
                return None
        state = sequence.state
        least = 0 if state.is_admitted else self._min_tokens
        reusable = sequence.reusable_token_ids
        hit = self._look_up(sequence.owner, reusable, least)
        if state.is_erased:
            hit = hit.without_kv()
        # What another sequence is loading or computing is waited for, even if a lower tier has it too.
        sequence.waits_for = _find_leader(sequence, reusable, hit.resident.num_tokens, least, running)
        if sequence.waits_for:
            return None
        if shortage := self._shortage_for(sequence, hit, running):
            return shortage
        reuse = None if state.is_admitted else Reuse({}, self._cache.evidence(hit))
        if state.visit is None and not state.job.is_background and state.job.scope.uses_cache:
            state.visit = self._cache.note_request(hit.known, len(sequence.token_ids))
        bonus = self._cache.returns.bonus(state.visit or last_visit(hit.known))
        sequence.lease = lease = self._pool.lease(
            hit.resident, len(sequence.token_ids), bonus, state.job.scope.retention, is_private=state.is_erased
        )
        sequence.token_ids = sequence.token_ids[:]  # Until now, a job's choices shared one array.
        sequence.num_scheduled_tokens = sequence.num_computed_tokens = hit.resident.num_tokens
        sequence.is_loading = True
        if hit.loads:
            self._unstarted_loads.append(partial(self._load, sequence, lease, hit, reuse, 0))
        else:
            self._start(sequence, lease, hit, reuse, 0)
        return None

    def start_loads(self) -> None:
        """Call it once the step's page copies are under way, since a load may overwrite their sources."""
        while self._unstarted_loads:
            self._unstarted_loads.pop(0)()

    def release(self, sequence: Sequence) -> None:
        """Give back the sequence's pages. Its KV stays in the cache, which is how a preempted sequence resumes."""
        lease = sequence.lease
        sequence.lease = None
        assert lease
        if sequence.is_loading:
            self.abandoned.add(lease)
            return
        self._pool.publish(lease, sequence.token_ids, sequence.num_computed_tokens)
        num_pages = (len(sequence.job.prompt) - _GENERATION_PROMPT_TOKENS) // PAGE_SIZE
        if sequence.state.visit and 0 < num_pages <= len(lease.nodes):
            lease.nodes[num_pages - 1].visit = sequence.state.visit
            sequence.state.visit.last_key = lease.held[-1].key
        self._pool.release(lease)

    def _shortage_for(self, sequence: Sequence, hit: Hit, running: list[Sequence]) -> Shortage | None:
        has_room = partial(self._pool.has_room, hit.resident, len(sequence.token_ids))
        tenant = sequence.owner.tenant
        # The spare pages let every running sequence take a step, so that an admission causes no preemption.
        if not has_room(spare_pages=len(running)):
            return "capacity"
        # A tenant that already has a running sequence can wait, rather than evict other tenants' prompts.
        is_served = any(other.owner.tenant == tenant for other in running)
        if is_served and not has_room(spare_pages=len(running) + self._pool.num_shielded_from(tenant)):
            return "fair_share"
        return None

    def _look_up(self, owner: Owner, token_ids: "array[int]", least: int) -> Hit:
        hit = self._cache.look_up(owner, token_ids, self._compute_seconds)
        if hit.num_tokens >= least:
            return hit
        return hit.without_kv()._replace(is_declined=hit.known.num_tokens < least)

    def _load(self, sequence: Sequence, lease: Lease, hit: Hit, reuse: Reuse | None, num_loaded: int) -> None:
        """Load the next run of pages that lie in one tier, straight into the lease's own pages."""
        tier, run = next(groupby(hit.loads[num_loaded:], key=lambda load: load[0]))
        nodes = [node for _, node in run]
        first = len(hit.resident.whole) + num_loaded

        def done(count: int) -> None:
            total = num_loaded + count
            if count == len(nodes) and total < len(hit.loads) and sequence.lease:
                self._load(sequence, lease, hit, reuse, total)
            else:
                self._start(sequence, lease, hit, reuse, total)

        tier.load(nodes, lease.pages[first : first + len(nodes)], done)

    def _start(self, sequence: Sequence, lease: Lease, hit: Hit, reuse: Reuse | None, num_loaded: int) -> None:
        tokens_by_tier = hit.by_tier(num_loaded)
        sequence.is_loading = False
        sequence.num_scheduled_tokens = sequence.num_computed_tokens = sum(tokens_by_tier.values())
        if num_loaded:
            self._pool.publish(lease, sequence.token_ids, sequence.num_computed_tokens)
        if lease in self.abandoned:
            self.abandoned.remove(lease)
            self._pool.release(lease)
        elif reuse and not sequence.state.is_admitted:
            sequence.state.is_admitted = True
            self._emit(Admitted(sequence.state.job_id, reuse._replace(tokens_by_tier=tokens_by_tier)))


def _find_leader(
    sequence: Sequence, tokens: "array[int]", num_cached: int, least: int, running: list[Sequence]
) -> tuple[Sequence, int] | None:
    """A running sequence that is about to get the KV that this one needs first, and how many tokens they share."""
    for other in running:
        if other.state.is_paused:
            continue
        if other.state is sequence.state and not sequence.state.is_admitted:
            return other, other.num_computed_tokens + 1  # A job's first choice settles what the job reuses.
        if (
            other.num_computed_tokens <= num_cached < min(len(other.token_ids), len(tokens))
            and other.token_ids[num_cached] == tokens[num_cached]
            and other.owner == sequence.owner
            and (num_shared := common_tokens(other.token_ids, tokens)) >= max(num_cached + 1, least)
        ):
            return other, num_shared
    return None
