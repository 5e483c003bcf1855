"""Ends a text at the first stop string."""

from collections.abc import Sequence

from preheat_model.text.tokenizer import Tokenizer

_FIRST_MARK = 0xD800
_NUM_MARKS = 2048


class StopStrings:
    """A request's stop strings, which may name special tokens although those leave no text.

    Such a token is scanned as a mark: a lone surrogate, which neither a request nor a model can write.
    """

    def __init__(self, stops: Sequence[str] = (), hidden_by: Tokenizer | None = None) -> None:
        """`hidden_by` is the tokenizer, unless the reply shows special tokens."""
        self.marks: dict[int, str] = {}
        """By token id."""
        self.originals = {stop: stop for stop in stops}
        """By the text to look for."""
        controls = hidden_by.controls if hidden_by and stops else {}
        named = [
            text for text, control in controls.items() if control.is_special and any(text in stop for stop in stops)
        ]
        marked = list(stops)
        for number, text in enumerate(sorted(named, key=len, reverse=True)[:_NUM_MARKS]):
            mark = self.marks[controls[text].token_id] = chr(_FIRST_MARK + number)
            marked = [stop.replace(text, mark) for stop in marked]
        self.originals |= zip(marked, stops, strict=True)

    def without_marks(self, text: str) -> str:
        if self.marks:
            return text.encode(errors="ignore").decode()
        return text


class StopScanner:
    """Passes text on up to the first stop string, holding back an ending that may become one."""

    def __init__(self, stops: StopStrings, *, includes_stop: bool = False) -> None:
        self._stops = stops
        self._includes_stop = includes_stop
        self._held = ""
        self.found: str | None = None

    @property
    def holds_text(self) -> bool:
        return bool(self._held)

    def push(self, text: str) -> str:
        if not (stops := self._stops.originals):
            return text
        text = self._held + text
        # The stop that is complete first wins, so the result does not depend on how the text was cut up.
        if found := [(start + len(stop), start, stop) for stop in stops if (start := text.find(stop)) >= 0]:
            _, start, stop = min(found)
            self._held = ""
            self.found = stops[stop]
            return self._stops.without_marks(text[:start]) + (self.found if self._includes_stop else "")
        safe = next((i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in stops)), len(text))
        self._held = text[safe:]
        return self._stops.without_marks(text[:safe])

    def release(self) -> str:
        held = self._held
        self._held = ""
        return self._stops.without_marks(held)
