"""Decides which sequences run and which wait.

Tenants take turns, and each tenant's sequences go in order of arrival.
"""

from collections import defaultdict, deque

from preheat.cache.pool import PagePool
from preheat.engine.admission import Admission, Lack
from preheat.engine.sequence import JobState, Sequence
from preheat_model.batch import PAGE_SIZE, pages_for


class Lineup:
    def __init__(self, admission: Admission, pool: PagePool, max_running: int) -> None:
        self._admission = admission
        self._pool = pool
        self._max_running = max_running
        self._lines = defaultdict[str, deque[Sequence]](deque)  # The tenant that was served longest ago comes first.
        self.running: list[Sequence] = []  # The oldest comes first.
        self._parked: set[Sequence] = set()  # These are paused and hold no pages, so they are in no queue.
        self.num_preemptions = 0
        self.awaits_pause = False
        """Whether a sequence must be preempted as soon as no step is in flight."""

    @property
    def num_waiting(self) -> int:
        return sum(map(len, self._lines.values())) + len(self._parked)

    def add(self, sequences: list[Sequence]) -> None:
        tenant = sequences[0].owner.tenant
        if tenant not in self._lines:
            self._lines = defaultdict(deque, {tenant: deque()} | self._lines)
        self._lines[tenant] += sequences

    def remove(self, sequence: Sequence) -> None:
        if sequence.lease:
            self._admission.release(sequence)
            self.running.remove(sequence)
            sequence.state.num_running -= 1
        elif sequence in self._parked:
            self._parked.remove(sequence)
        else:
            self._lines[sequence.owner.tenant].remove(sequence)

    def pause(self, state: JobState, is_paused: bool) -> None:
        """Pause or resume a job. Its running sequences keep their pages until another sequence needs the room."""
        state.is_paused = is_paused
        waiting = [sequence for sequence in state.sequences if not sequence.lease]
        for sequence in waiting:
            self.remove(sequence)
        if is_paused:
            self._parked.update(waiting)
        elif waiting:
            self.add(waiting)

    def refill(self) -> None:
        """Give each running sequence a page for its next token, and admit those that there is room for."""
        before = self.num_preemptions
        self.awaits_pause = False
        for sequence in self.running[:]:
            if sequence.lease and sequence.num_known_tokens <= len(sequence.lease.pages) * PAGE_SIZE:
                continue
            wanted = sequence.num_scheduled_tokens + sequence.num_tokens_behind
            while sequence.lease and not self._pool.grow(sequence.lease, wanted):
                greediest = self._greediest()
                assert greediest
                self._set_aside(greediest)
        if self._lines and (self.num_preemptions == before or not self.running):
            self._admit()

    def _admit(self) -> None:
        """Admit waiting sequences.

        Skip those that wait for something else, or whose job already has half of the batch.
        """
        passed_over: list[Sequence] = []
        held_back: set[str] = set()
        while tenants := [tenant for tenant, line in self._lines.items() if line and tenant not in held_back]:
            tenant = tenants[0] if len(tenants) == 1 else min(tenants, key=self._shares().__getitem__)
            sequence = self._lines[tenant][0]
            may_run = sequence.is_ready and sequence.state.num_running * 2 < self._max_running
            if (lack := self._seat(sequence) if may_run else None) == "room":
                break
            if lack:
                held_back.add(tenant)
                continue
            self._lines[tenant].popleft()
            if sequence.lease:
                self.running.append(sequence)
                sequence.state.num_running += 1
                self._lines[tenant] = self._lines.pop(tenant)
            else:
                passed_over.append(sequence)
        for sequence in reversed(passed_over):
            self._lines[sequence.owner.tenant].appendleft(sequence)
        for tenant in [tenant for tenant, line in self._lines.items() if not line]:
            del self._lines[tenant]

    def _seat(self, sequence: Sequence) -> Lack | None:
        """Admit a sequence, preempting others if that is allowed.

        A paused sequence may always be preempted. Another tenant's may be if that tenant would still have the larger
        share.
        """
        while True:
            lack = (
                self._admission.try_admit(sequence, self.running) if len(self.running) < self._max_running else "room"
            )
            if not lack or not (rival := self._greediest()) or not self._must_yield(rival, sequence):
                return lack
            if rival.num_scheduled_tokens > rival.num_computed_tokens:
                self.awaits_pause = True
                return "room"
            self._set_aside(rival)

    def _must_yield(self, rival: Sequence, newcomer: Sequence) -> bool:
        if rival.state.is_paused:
            return True
        if rival.owner.tenant == newcomer.owner.tenant:
            return False
        shares = self._shares([*(other for other in self.running if other is not rival), newcomer])
        return shares[rival.owner.tenant] >= shares[newcomer.owner.tenant]

    def _set_aside(self, sequence: Sequence) -> None:
        self.remove(sequence)
        if sequence.state.is_paused:
            self._parked.add(sequence)
        else:
            self._lines[sequence.owner.tenant].appendleft(sequence)
        self.num_preemptions += 1

    def _greediest(self) -> Sequence | None:
        """The sequence to preempt first: a paused one, or else the youngest of the tenant with the largest share."""
        shares = self._shares()
        movable = (sequence for sequence in reversed(self.running) if not sequence.is_loading)
        return max(
            movable, key=lambda sequence: (sequence.state.is_paused, shares[sequence.owner.tenant]), default=None
        )

    def _shares(self, sequences: list[Sequence] | None = None) -> defaultdict[str, float]:
        """Each tenant's share of the batch's slots or of the pages, whichever is larger."""
        places = defaultdict[str, float](float)
        pages = defaultdict[str, float](float)
        for sequence in self.running if sequences is None else sequences:
            places[sequence.owner.tenant] += 1 / self._max_running
            pages[sequence.owner.tenant] += pages_for(len(sequence.token_ids)) / self._pool.num_pages
        return defaultdict(float, {tenant: max(share, pages[tenant]) for tenant, share in places.items()})
