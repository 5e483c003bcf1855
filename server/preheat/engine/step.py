"""What one pass through the model computes."""

from array import array
from dataclasses import dataclass, field

from preheat.engine.drafts.drafter import Draft
from preheat.engine.sequence import Sequence
from preheat_model.batch import Chunk
from preheat_model.sampling.params import Draw, SamplingParams

# A chunk in the middle of a prompt gets logits too. They show whether its KV is finite, and so fit to publish.
_CHECK_ONLY = Draw(SamplingParams(temperature=0), 0, 0, array("i"), 0, forced=0)


@dataclass
class Step:
    """`sequences` and `chunks` run in parallel. There is a draw for each row of logits."""

    sequences: list[Sequence] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    draws: list[Draw] = field(default_factory=list)
    token_ids: "array[int]" = field(default_factory=lambda: array("i"))
    """A token that the previous step is still drawing is written as `~row`, where `row` is its row in that step."""
    drafts: dict[Sequence, Draft] = field(default_factory=dict)
    drafting_seconds: float = 0.0
    """What the draft model took while this step was planned."""
    only_decodes: bool = False
    spent_budget: bool = False

    def add(self, sequence: Sequence, num_tokens: int, draft: Draft) -> None:
        assert sequence.lease
        start = sequence.num_scheduled_tokens
        stop = sequence.num_scheduled_tokens + num_tokens
        history = sequence.token_ids
        draws = self.draws
        first_row = len(self.draws)
        num_drafted = len(draft.token_ids)
        self.token_ids += history[start:stop]
        if sequence.num_pending_tokens:
            self.token_ids.append(~sequence.pending_row)
        if is_scoring := sequence.state.is_scoring:
            draws += map(sequence.score_at, range(start + 1, min(stop + 1, len(sequence.job.prompt))))
        if stop == sequence.num_known_tokens and sequence.job.max_tokens > 0:
            own_row = len(draws)
            draws.append(sequence.draw_at(stop, history))
            if num_drafted:
                self.token_ids += draft.token_ids
                self.drafts[sequence] = draft
                history = history + draft.token_ids
                draws += (sequence.draw_at(stop + 1 + ahead, history) for ahead in range(num_drafted))
            sequence.num_pending_tokens += 1
            sequence.pending_row = own_row
        elif stop >= len(sequence.job.prompt) or not is_scoring:
            draws.append(_CHECK_ONLY)
        self.sequences.append(sequence)
        self.chunks.append(Chunk(start, stop + num_drafted, sequence.lease.pages, len(draws) - first_row))
        sequence.num_scheduled_tokens = stop
