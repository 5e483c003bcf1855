"""Places in a request where the caller asks for a pin, and the tokens at which they fall."""

from typing import NamedTuple

from preheat.billing.pins import PinRequest
from preheat_model.text.prompt import Prompt


class Marker(NamedTuple):
    path: str
    """The marker's place in the request, which the cache report names."""
    ttl_seconds: int
    is_on_tool: bool
    index_in_list: int
    offset: int | None = None
    """A position in the message's content. None stands for the end of the message or tool."""

    def pin_request(self, prompt: Prompt) -> PinRequest:
        """A token that reaches past the marker is left out, since it depends on what follows."""
        end = 0
        for start, stop, source, offset in prompt.spans:
            if not source.path or (source.kind == "tools") != self.is_on_tool or source.item > self.index_in_list:
                continue
            if source.item < self.index_in_list or self.offset is None:
                end = max(end, stop)
            elif source.path.endswith(".content") and offset < self.offset:
                end = max(end, min(stop, start + self.offset - offset))
        return PinRequest(prompt.count_tokens_before(end), self.ttl_seconds)
