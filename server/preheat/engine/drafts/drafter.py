"""Speculative decoding: decides which draft tokens a step verifies."""

from array import array
from collections import Counter
from concurrent.futures import Future
from itertools import takewhile
from typing import NamedTuple

from preheat.cache.keys import Selection
from preheat.engine.drafts.corpus import LONGEST_MATCH, EarlierOutputs
from preheat.engine.drafts.costs import Observed, StepCosts
from preheat.engine.drafts.draft_model import DraftModel, Proposal
from preheat.engine.drafts.prompt_lookup import AcceptanceRates, Proposer
from preheat.engine.sequence import Sequence

_SEARCHES_PER_STEP = 4


class Draft(NamedTuple):
    token_ids: "array[int]"
    is_prediction: bool = False
    """Whether it comes from the text that the caller predicted."""
    is_from_model: bool = False


NO_DRAFT = Draft(array("i"))


class Drafter:
    def __init__(self) -> None:
        self.costs = StepCosts()
        self.model: DraftModel | None = None
        self.earlier_outputs = EarlierOutputs()
        self._rates = {is_greedy: AcceptanceRates() for is_greedy in (False, True)}
        self._num_proposals = 0
        self._proposers: dict[Sequence, Proposer] = {}

    def would_draft(self, streams: list[Sequence], max_tokens: int) -> bool:
        """This runs no draft model, so it may be asked while a step is in flight."""
        if self._allot(len(streams), self._look_up(streams), max_tokens):
            return True
        return self.model is not None and self.model.would_run(streams, max_tokens)

    def propose(self, streams: list[Sequence], max_tokens: int) -> tuple[dict[Sequence, Draft], float]:
        """The drafts for a step, and the seconds that the draft model took."""
        chances = self._look_up(streams)
        proposal = Proposal([])
        if self.model:
            proposal = self.model.propose(streams, self._free_offers(chances), max_tokens)
        guesses = {stream.target: stream.own.guesses for stream in proposal.streams}
        chances |= {stream.target: stream.chances for stream in proposal.streams}
        counts = self._allot(len(streams), chances, max_tokens, least=len(guesses) * proposal.is_probe)
        drafts = {}
        for stream, count in counts.items():
            if stream in guesses:
                draft = Draft(guesses[stream][:count], is_from_model=True)
            else:
                draft = self._looked_up(stream, count)
            drafts[stream] = _as_far_as_allowed(stream, draft)
        return drafts, proposal.seconds

    def observe(self, step: Observed | None) -> None:
        """Learn from a step. Pass None for a step that did more than decode."""
        self.costs.observe(step)
        if self.model and step:
            self.model.observe(step.seconds, had_drafts=bool(step.num_drafted))

    def erase(self, selection: Selection) -> list[Future[None]]:
        self.earlier_outputs.erase(selection)
        return self.model.erase(selection) if self.model else []

    def retire(self, sequence: Sequence) -> None:
        self._proposers.pop(sequence, None)
        if self.model:
            self.model.retire(sequence)
        prompt_length = len(sequence.job.prompt)
        may_be_kept = sequence.job.scope.uses_cache and not sequence.state.is_erased
        if len(sequence.token_ids) > prompt_length and may_be_kept:
            self.earlier_outputs.add(sequence.owner, sequence.token_ids[max(prompt_length - LONGEST_MATCH, 0) :])

    def _look_up(self, streams: list[Sequence]) -> dict[Sequence, list[float]]:
        """For each stream that prompt lookup has a guess for, the chances of its tokens."""
        least = self.costs.least_chance(len(streams))
        self._num_proposals += 1
        awake = [stream for stream in streams if stream.next_guess_at <= self._num_proposals]
        return {stream: chances for stream in awake if (chances := self._chances(stream, len(streams), least))}

    def _free_offers(self, chances: dict[Sequence, list[float]]) -> dict[Sequence, float]:
        """What the draft model must beat. It never replaces the caller's prediction, whose hits a receipt reports."""
        return {stream: 1 if self._is_predicted(stream) else own[0] for stream, own in chances.items()}

    def _allot(
        self, num_streams: int, chances: dict[Sequence, list[float]], max_tokens: int, least: int = 0
    ) -> Counter[Sequence]:
        """How many tokens of each stream's guess the step verifies."""
        offers = [(chance, stream) for stream, own in chances.items() for chance in own]
        offers.sort(key=lambda offer: -offer[0])
        count = self.costs.best_count(num_streams, [chance for chance, _ in offers[:max_tokens]])
        return Counter(stream for _, stream in offers[: max(count, least)])

    def _chances(self, sequence: Sequence, num_streams: int, least: float) -> list[float]:
        if not sequence.takes_drafts:
            return []
        if (proposer := self._proposers.get(sequence)) is None:
            proposer = self._proposers[sequence] = Proposer(
                sequence.job, self._rates[sequence.job.sampling.plan.is_greedy]
            )
        proposer.catch_up(sequence.token_ids)
        if not proposer.is_following:
            if sequence.matcher:
                forced = sequence.matcher.forced_after(sequence.output)
            else:
                forced = NO_DRAFT.token_ids
            proposer.search(self.earlier_outputs.of(sequence.owner), forced)
        chances = proposer.chances(least)[: sequence.num_tokens_left - 1]
        if not chances:  # In a large batch only long matches pay, and those can still be found a few steps later.
            sequence.next_guess_at = self._num_proposals + 1 + num_streams // _SEARCHES_PER_STEP
        return chances

    def _is_predicted(self, sequence: Sequence) -> bool:
        guess = self._proposers[sequence].guess
        return guess is not None and guess.source == "prediction"

    def _looked_up(self, sequence: Sequence, count: int) -> Draft:
        return Draft(self._proposers[sequence].tokens(count), self._is_predicted(sequence))


def _as_far_as_allowed(sequence: Sequence, draft: Draft) -> Draft:
    """Cut the draft before a token that would end the reply, or that its grammar forbids."""
    token_ids = array("i", takewhile(lambda each: each not in sequence.job.stop_token_ids, draft.token_ids))
    if sequence.matcher:
        del token_ids[sequence.matcher.count_allowed(sequence.output, token_ids) :]
    return draft._replace(token_ids=token_ids)
