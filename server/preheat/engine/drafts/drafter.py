"""Speculative decoding: decides which draft tokens a step verifies."""

from array import array
from collections import Counter
from typing import NamedTuple

from preheat.engine.drafts.corpus import LONGEST_MATCH, EarlierOutputs
from preheat.engine.drafts.costs import StepCosts
from preheat.engine.drafts.prompt_lookup import AcceptanceRates, Proposer
from preheat.engine.sequence import Sequence

_SEARCHES_PER_STEP = 4


class Draft(NamedTuple):
    token_ids: "array[int]"
    is_prediction: bool = False
    """Whether it comes from the text that the caller predicted."""


NO_DRAFT = Draft(array("i"))


class Drafter:
    def __init__(self) -> None:
        self.costs = StepCosts()
        self.earlier_outputs = EarlierOutputs()
        self._rates = {is_greedy: AcceptanceRates() for is_greedy in (False, True)}
        self._num_proposals = 0
        self._proposers: dict[Sequence, Proposer] = {}

    def propose(self, streams: list[Sequence], max_tokens: int) -> dict[Sequence, Draft]:
        least = self.costs.least_chance(len(streams))
        self._num_proposals += 1
        awake = [stream for stream in streams if stream.next_guess_at <= self._num_proposals]
        offers = [(chance, stream) for stream in awake for chance in self._chances(stream, len(streams), least)]
        if not offers:
            return {}
        offers.sort(key=lambda offer: -offer[0])
        count = self.costs.best_count(len(streams), [chance for chance, _ in offers[:max_tokens]])
        return {stream: self._draft(stream, n) for stream, n in Counter(stream for _, stream in offers[:count]).items()}

    def retire(self, sequence: Sequence) -> None:
        self._proposers.pop(sequence, None)
        prompt_length = len(sequence.job.prompt)
        may_be_kept = sequence.job.scope.uses_cache and not sequence.state.is_erased
        if len(sequence.token_ids) > prompt_length and may_be_kept:
            self.earlier_outputs.add(sequence.owner, sequence.token_ids[max(prompt_length - LONGEST_MATCH, 0) :])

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

    def _draft(self, sequence: Sequence, count: int) -> Draft:
        proposer = self._proposers[sequence]
        token_ids = proposer.tokens(count)
        del token_ids[next((i for i, each in enumerate(token_ids) if each in sequence.job.stop_token_ids), count) :]
        if sequence.matcher:
            del token_ids[sequence.matcher.count_allowed(sequence.output, token_ids) :]
        return Draft(token_ids, bool(proposer.guess and proposer.guess.source == "prediction"))
