"""Prompt lookup: proposes a sequence's next tokens from text that matches its ending, each with its chance."""

from array import array
from dataclasses import dataclass
from typing import Literal, NamedTuple

from preheat.engine.drafts.corpus import BOUNDARY, LONGEST_MATCH, as_text, as_tokens, longest_match
from preheat.engine.messages import Job

MAX_DRAFT_TOKENS = 15
Source = Literal["context", "outputs", "prediction", "grammar"]

_LENGTH_CLASSES = (0, 1, 2, 3, 4, 5, 5, 6, 6, 6, 6, 6, *[7] * (LONGEST_MATCH - 12), 8)
_PRIOR_TRIES = 8
_MAX_TRIES = 300
_TRUSTED_LENGTH = 6  # A match this long is followed without looking for a better one.


@dataclass(slots=True)
class Record:
    """How often guesses of one kind have been right."""

    chance: float
    tries: int = _PRIOR_TRIES

    def learn(self, was_right: bool) -> None:
        self.tries = min(self.tries + 1, _MAX_TRIES)
        self.chance += (was_right - self.chance) / self.tries


class AcceptanceRates:
    """How often the token after a match has been right, by the match's source and length."""

    def __init__(self) -> None:
        self._records: dict[tuple[Source, int], Record] = {}

    def record(self, source: Source, length: int) -> Record:
        """The acceptance rate of such matches, and the number of tries that it rests on."""
        key = source, _LENGTH_CLASSES[min(length, LONGEST_MATCH)]
        if key not in self._records:
            self._records[key] = Record(0.95 if source == "grammar" else length / (length + 3))
        return self._records[key]

    def learn(self, source: Source, length: int, was_right: bool) -> None:
        self.record(source, length).learn(was_right)


class Guess(NamedTuple):
    source: Source
    length: int
    """The number of tokens that match."""
    corpus: str
    start: int

    @property
    def text(self) -> str:
        return self.corpus[self.start : self.start + MAX_DRAFT_TOKENS].partition(BOUNDARY)[0]


class Proposer:
    """Proposes one sequence's next tokens. It learns from every guess, whether or not a step had room to verify it."""

    def __init__(self, job: Job, rates: AcceptanceRates) -> None:
        self._rates = rates
        self._context = as_text(job.prompt)
        # The prompt's ending is put before the prediction, so that the prediction matches from its first token.
        self._prediction = self._context[-LONGEST_MATCH:] + as_text(job.prediction) if job.prediction else ""
        self._num_right = self._num_expected = 0.0
        self.guess: Guess | None = None

    def catch_up(self, token_ids: "array[int]") -> None:
        news = as_text(token_ids[len(self._context) :])
        self._context += news
        for character in news:
            if not (guess := self.guess):
                break
            is_right = guess.corpus.startswith(character, guess.start)
            self._num_right = 0.95 * self._num_right + is_right
            self._num_expected = 0.95 * self._num_expected + self._rates.record(guess.source, guess.length).chance
            self._rates.learn(guess.source, guess.length, is_right)
            goes_on = is_right and guess.corpus[guess.start + 1 : guess.start + 2].strip(BOUNDARY)
            self.guess = Guess(guess.source, guess.length + 1, guess.corpus, guess.start + 1) if goes_on else None

    @property
    def is_following(self) -> bool:
        return self.guess is not None and self.guess.length >= _TRUSTED_LENGTH

    def search(self, earlier_outputs: str, forced: "array[int]") -> None:
        """Find the best guess. `forced` holds the tokens that a grammar leaves no choice about."""
        if forced:
            self.guess = Guess("grammar", 1, as_text(forced), 0)
            return
        corpora: dict[Source, str] = {
            "prediction": self._prediction,
            "context": self._context,
            "outputs": earlier_outputs,
        }
        guesses = []
        for source, corpus in corpora.items():
            length, stop = longest_match(corpus, self._context[-LONGEST_MATCH:])
            if length and corpus[stop] != BOUNDARY:
                guesses.append(Guess(source, length, corpus, stop))
        self.guess = max(guesses, key=lambda guess: self._rates.record(guess.source, guess.length).chance, default=None)

    def chances(self, least: float) -> list[float]:
        """For each token, the chance that the guess is right up to it. The list ends where that falls below `least`."""
        chances = list[float]()
        chance = 1.0
        if guess := self.guess:
            correction = (self._num_right + 4) / (
                self._num_expected + 4
            )  # This sequence may be less predictable than most.
            for length in range(guess.length, guess.length + len(guess.text)):
                chance *= self._rates.record(guess.source, length).chance * min(correction, 1)
                if chance < least:
                    break
                chances.append(chance)
        return chances

    def tokens(self, count: int) -> "array[int]":
        return array("i", as_tokens(self.guess.text[:count]) if self.guess else ())
