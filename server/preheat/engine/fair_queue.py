"""Decides which sequences run and which wait.

Tenants take turns, and each tenant's sequences go in order of arrival.
"""

from collections import defaultdict, deque

from preheat.cache.pool import PagePool
from preheat.engine.admission import Admission, Shortage
from preheat.engine.sequence import JobState, Sequence
from preheat_model.batch import PAGE_SIZE, pages_for


class FairQueue:
    def __init__(self, admission: Admission, pool: PagePool, max_running: int) -> None:
        self._admission = admission
        self._pool = pool
        self._max_running = max_running
        self._waiting = defaultdict[str, deque[Sequence]](deque)  # The tenant that was served longest ago comes first.
        self.running: list[Sequence] = []  # The oldest comes first.
        self._paused: set[Sequence] = set()  # These are paused and hold no pages, so they are in no queue.
        self.num_preemptions = 0
        self.is_preemption_due = False
        """Whether a sequence must be preempted as soon as no step is in flight."""

    @property
    def num_waiting(self) -> int:
        return sum(map(len, self._waiting.values())) + len(self._paused)

    def add(self, sequences: list[Sequence]) -> None:
        tenant = sequences[0].owner.tenant
        if tenant not in self._waiting:
            self._waiting = defaultdict(deque, {tenant: deque()} | self._waiting)
        self._waiting[tenant] += sequences

    def remove(self, sequence: Sequence) -> None:
        if sequence.lease:
            self._admission.release(sequence)
            self.running.remove(sequence)
            sequence.state.num_running -= 1
        elif sequence in self._paused:
            self._paused.remove(sequence)
        else:
            self._waiting[sequence.owner.tenant].remove(sequence)

    def pause(self, state: JobState, is_paused: bool) -> None:
        """Pause or resume a job. Its running sequences keep their pages until another sequence needs the room."""
        state.is_paused = is_paused
        waiting = [sequence for sequence in state.sequences if not sequence.lease]
        for sequence in waiting:
            self.remove(sequence)
        if is_paused:
            self._paused.update(waiting)
        elif waiting:
            self.add(waiting)

    def refill(self) -> None:
        """Give each running sequence a page for its next token, and admit those that there is room for."""
        before = self.num_preemptions
        self.is_preemption_due = False
        for sequence in self.running[:]:
            if sequence.lease and sequence.num_known_tokens <= len(sequence.lease.pages) * PAGE_SIZE:
                continue
            wanted = sequence.num_scheduled_tokens + sequence.num_tokens_behind
            while sequence.lease and not self._pool.grow(sequence.lease, wanted):
                victim = self._choose_victim()
                assert victim
                self._preempt(victim)
        if self._waiting and (self.num_preemptions == before or not self.running):
            self._admit()

    def _admit(self) -> None:
        """Admit waiting sequences.

        Skip those that wait for something else, or whose job already has half of the batch.
        """
        passed_over: list[Sequence] = []
        held_back: set[str] = set()
        while tenants := [tenant for tenant, queue in self._waiting.items() if queue and tenant not in held_back]:
            if len(tenants) == 1:
                tenant = tenants[0]
            else:
                tenant = min(tenants, key=self._shares(self.running).__getitem__)
            sequence = self._waiting[tenant][0]
            may_run = sequence.is_ready and sequence.state.num_running * 2 < self._max_running
            shortage = self._admit_one(sequence) if may_run else None
            if shortage == "capacity":
                break
            if shortage:
                held_back.add(tenant)
                continue
            self._waiting[tenant].popleft()
            if sequence.lease:
                self.running.append(sequence)
                sequence.state.num_running += 1
                self._waiting[tenant] = self._waiting.pop(tenant)
            else:
                passed_over.append(sequence)
        for sequence in reversed(passed_over):
            self._waiting[sequence.owner.tenant].appendleft(sequence)
        for tenant in [tenant for tenant, queue in self._waiting.items() if not queue]:
            del self._waiting[tenant]

    def _admit_one(self, sequence: Sequence) -> Shortage | None:
        """Admit a sequence, preempting others if that is allowed.

        A paused sequence may always be preempted. Another tenant's may be if that tenant would still have the larger
        share.
        """
        while True:
            shortage: Shortage | None = "capacity"
            if len(self.running) < self._max_running:
                shortage = self._admission.try_admit(sequence, self.running)
            if not shortage:
                return None
            victim = self._choose_victim()
            if not victim or not self._may_preempt(victim, sequence):
                return shortage
            if victim.num_scheduled_tokens > victim.num_computed_tokens:
                self.is_preemption_due = True
                return "capacity"
            self._preempt(victim)

    def _may_preempt(self, victim: Sequence, newcomer: Sequence) -> bool:
        if victim.state.is_paused:
            return True
        if victim.owner.tenant == newcomer.owner.tenant:
            return False
        shares = self._shares([*(other for other in self.running if other is not victim), newcomer])
        return shares[victim.owner.tenant] >= shares[newcomer.owner.tenant]

    def _preempt(self, sequence: Sequence) -> None:
        self.remove(sequence)
        if sequence.state.is_paused:
            self._paused.add(sequence)
        else:
            self._waiting[sequence.owner.tenant].appendleft(sequence)
        self.num_preemptions += 1

    def _choose_victim(self) -> Sequence | None:
        """The sequence to preempt first: a paused one, or else the youngest of the tenant with the largest share."""
        shares = self._shares(self.running)
        movable = (sequence for sequence in reversed(self.running) if not sequence.is_loading)
        return max(
            movable, key=lambda sequence: (sequence.state.is_paused, shares[sequence.owner.tenant]), default=None
        )

    def _shares(self, sequences: list[Sequence]) -> defaultdict[str, float]:
        """Each tenant's share of the batch's slots or of the pages, whichever is larger."""
        slots = defaultdict[str, float](float)
        pages = defaultdict[str, float](float)
        for sequence in sequences:
            slots[sequence.owner.tenant] += 1 / self._max_running
            pages[sequence.owner.tenant] += pages_for(len(sequence.token_ids)) / self._pool.num_pages
        return defaultdict(float, {tenant: max(share, pages[tenant]) for tenant, share in slots.items()})
