"""Cuts a prompt down to some of its tokens, for a caller who asks for that."""

from typing import Literal

from preheat_model.text.prompt import Prompt
from preheat_model.text.traced import Span

Side = Literal["left", "right"]


def truncate(prompt: Prompt, num_tokens: int, side: Side) -> Prompt:
    """`side` is the one that is cut off. The tokens that stay keep their sources."""
    if len(prompt.token_ids) <= num_tokens:
        return prompt
    kept = slice(-num_tokens, None) if side == "left" else slice(num_tokens)
    offsets = prompt.offsets[kept]
    start = int(offsets[0, 0])
    stop = int(offsets[-1, 1])
    spans = []
    for span in prompt.spans:
        first = max(span.start, start)
        last = min(span.stop, stop)
        if first < last:
            spans.append(Span(first - start, last - start, span.source, span.offset + first - span.start))
    return Prompt(prompt.text[start:stop], prompt.token_ids[kept], offsets - start, spans)
