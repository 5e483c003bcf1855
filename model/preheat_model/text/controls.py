"""Keeps text as text: only the template can place control tokens.

There are two guards. Before rendering, the first character of each control string in the request is swapped
for a stand-in, so the template does not take it for markup. After rendering, a control string counts only if
no part of it is traced to the request, in case the template's own edits pieced one together.

Stand-ins are lone surrogates, which valid text never holds. They keep every offset as it was.
"""

import itertools
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from preheat_model.errors import TemplateError
from preheat_model.text.tokenizer import Control
from preheat_model.text.traced import Source, Traced

MAX_VALUES = 250_000

# These may hold markup such as <think>, which templates look for there. Nothing may hold a special token.
_MAY_HOLD_MARKUP = frozenset({"system", "assistant", "tools"})


class ControlGuard:
    def __init__(self, controls: Mapping[str, Control]) -> None:
        self._controls = controls
        self._any = _pattern(controls)
        self._special = _pattern(text for text, control in controls.items() if control.is_special)
        openers = sorted({text[0] for text in controls})
        self._stand_ins = {opener: chr(0xD800 + index) for index, opener in enumerate(openers)}

    def tracer(self) -> Callable[[Any, Source], Any]:
        """For one request: a function that copies a JSON value, with every string escaped and traced to a source."""
        num_values = itertools.count(1)

        def trace(value: Any, source: Source) -> Any:
            if next(num_values) > MAX_VALUES:
                raise TemplateError(f"The messages and tools hold more than {MAX_VALUES:,} JSON values.")
            if isinstance(value, str):
                forbidden = self._special if source.kind in _MAY_HOLD_MARKUP else self._any
                return Traced.whole(forbidden.sub(self._escape, value), source)
            if isinstance(value, dict):
                return {trace(key, source): trace(item, source) for key, item in value.items()}
            if isinstance(value, list):
                return [trace(item, source) for item in value]
            return value

        return trace

    def restore(self, rendered: Traced) -> str:
        text = str.__str__(rendered)
        for opener, stand_in in self._stand_ins.items():
            text = text.replace(stand_in, opener)
        return text

    def find(self, rendered: Traced) -> Iterator[tuple[int, int, int]]:
        """(start, stop, token id) of each true control token, with any whitespace that it swallows."""
        spans = rendered.spans
        cursor = 0
        stops = [span.stop for span in spans]
        for match in self._any.finditer(rendered):
            control = self._controls[match[0]]
            (start, stop) = match.span()
            index = bisect_right(stops, start)
            while index < len(spans) and spans[index].start < stop:
                if control.is_special or spans[index].source.kind not in _MAY_HOLD_MARKUP:
                    break
                index += 1
            else:
                while control.strips_left and start > cursor and rendered[start - 1].isspace():
                    start -= 1
                while control.strips_right and stop < len(rendered) and rendered[stop].isspace():
                    stop += 1
                cursor = stop
                yield start, stop, control.token_id

    def _escape(self, match: re.Match[str]) -> str:
        return self._stand_ins[match[0][0]] + match[0][1:]


def _pattern(texts: Iterable[str]) -> re.Pattern[str]:
    """Prefers the longest match, as the tokenizer does."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")
