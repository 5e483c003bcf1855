"""The two ways to ask for a pin: Anthropic's `cache_control`, and OpenAI's `prompt_cache_breakpoint`."""

from typing import Literal

from preheat.api.body import Location, WireModel, invalid, path_of
from preheat.chat.markers import Marker

_TTL_SECONDS = {"5m": 300, "30m": 1800, "1h": 3600, "12h": 43_200}
_MAX_MARKERS = 4


class CacheControl(WireModel):
    type: Literal["ephemeral"] = "ephemeral"
    ttl: Literal["5m", "1h"] = "5m"


class Breakpoint(WireModel):
    ttl: Literal["30m", "12h"] | None = None


class Markable(WireModel):
    cache_control: CacheControl | None = None
    prompt_cache_breakpoint: Breakpoint | None = None


class MarkerList:
    """Collects a request's markers, in order."""

    def __init__(self, options: Breakpoint, list_name: str) -> None:
        self._default_ttl = options.ttl or "30m"
        self._list_name = list_name
        self._controls: list[Marker] = []
        self._breakpoints: list[Marker] = []

    def add(
        self, marked: Markable, location: Location, index: int, offset: int | None = None, *, is_on_tool: bool = False
    ) -> None:
        def marker(ttl: str) -> Marker:
            return Marker(path_of(location) or self._list_name, _TTL_SECONDS[ttl], is_on_tool, index, offset)

        if marked.cache_control:
            if len(self._controls) == _MAX_MARKERS:
                raise invalid([*location, "cache_control"], f"a request may have at most {_MAX_MARKERS} of these")
            self._controls.append(marker(marked.cache_control.ttl))
        if marked.prompt_cache_breakpoint:
            self._breakpoints.append(marker(marked.prompt_cache_breakpoint.ttl or self._default_ttl))

    def effective(self) -> list[Marker]:
        """Clients leave old breakpoints in the history, so only the last ones are written. Hits renew the others."""
        return self._controls + self._breakpoints[-_MAX_MARKERS:]
