"""What one pass through the model computes."""

from array import array
from dataclasses import dataclass, field

from preheat.engine.drafts.drafter import Draft
from preheat.engine.sequence import Sequence
from preheat_model.batch import Chunk
from preheat_model.sampling.params import Draw, SamplingParams

# A chunk that ends before its prompt does still gets logits, so that only finite KV is published.
_CHECK_ONLY = Draw(SamplingParams(temperature=0), 0, 0, array("i"), 0, forced=0)


@dataclass
class Step:
    """`sequences` and `chunks` run in parallel. There is a draw for each row of logits."""

    sequences: list[Sequence] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    draws: list[Draw] = field(default_factory=list)
    token_ids: "array[int]" = field(default_factory=lambda: array("i"))
    """An input that the last step has yet to draw is `~row`, for its row there."""
    drafts: dict[Sequence, Draft] = field(default_factory=dict)
    only_decodes: bool = False
    spent_budget: bool = False

    def add(self, sequence: Sequence, num_tokens: int, draft: Draft) -> None:
        assert sequence.lease
        start, stop = sequence.num_scheduled_tokens, sequence.num_scheduled_tokens + num_tokens
        self.token_ids += sequence.token_ids[start:stop] + draft.token_ids
        if sequence.num_pending_tokens:
            self.token_ids.append(~sequence.pending_row)
        history, first_row = sequence.token_ids, len(self.draws)
        if draft.token_ids:
            self.drafts[sequence], history = draft, history + draft.token_ids
        if sequence.state.is_scoring:
            self.draws += map(sequence.score_at, range(start + 1, min(stop + 1, len(sequence.job.prompt))))
        if stop == sequence.num_known_tokens and sequence.job.max_tokens > 0:
            sequence.num_pending_tokens += 1
            sequence.pending_row = len(self.draws)
            self.draws += (sequence.draw_at(stop + ahead, history) for ahead in range(len(draft.token_ids) + 1))
        elif stop >= len(sequence.job.prompt) or not sequence.state.is_scoring:
            self.draws.append(_CHECK_ONLY)
        self.sequences.append(sequence)
        self.chunks.append(Chunk(start, stop + len(draft.token_ids), sequence.lease.pages, len(self.draws) - first_row))
        sequence.num_scheduled_tokens = stop
