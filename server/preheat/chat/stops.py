from collections.abc import Sequence


class StopScanner:
    """Passes text on up to the first stop string, holding back an ending that may become one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held = stops, ""
        self.found: str | None = None

    def push(self, text: str) -> str:
        if not self._stops:
            return text
        text = self._held + text
        # The stop that is complete first wins, so the result does not depend on how the text was cut up.
        if found := [(start + len(stop), start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]:
            self._held, (_, start, self.found) = "", min(found)
            return text[:start]
        safe = next((i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stops)), len(text))
        self._held = text[safe:]
        return text[:safe]

    def release(self) -> str:
        held, self._held = self._held, ""
        return held
