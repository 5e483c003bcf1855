"""A reply as a stream of symbols, which a reader can wait on.

A symbol is one character, or a marker that the model wrote as a token. A marker that has a token is recognised only
by that token, so the same text spelled out stays text. A marker that has no token is recognised by its text.

A method that returns `Wait` is a generator. Call it with `yield from`: it pauses until enough tokens have come.
"""

from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")
Wait = Generator[None, None, T]

BLANKS = " \t\r\n"


class MarkerToken(str):
    shown: str
    """What it leaves in the text where it marks nothing. A special token leaves nothing."""

    @classmethod
    def of(cls, marker: str, shown: str) -> "MarkerToken":
        token = cls(marker)
        token.shown = shown
        return token


def shown(symbols: Iterable[str]) -> str:
    return "".join([symbol.shown if isinstance(symbol, MarkerToken) else symbol for symbol in symbols])


class SymbolStream:
    def __init__(self, marker_tokens: Collection[str]) -> None:
        self.unread = deque[str]()
        self.has_ended = False
        self.recording: list[str] | None = None
        """While it is a list, every symbol that is taken is added to it."""
        self._marker_tokens = marker_tokens

    def peek(self, index: int = 0) -> Wait[str]:
        """Empty at the reply's end."""
        while len(self.unread) <= index:
            if self.has_ended:
                return ""
            yield
        return self.unread[index]

    def take(self) -> str:
        symbol = self.unread.popleft()
        if self.recording is not None:
            self.recording.append(symbol)
        return symbol

    def find(self, *markers: str) -> Wait[str]:
        """The first of the markers that comes next, or an empty string. Nothing is taken."""
        for marker in markers:
            symbols = self._symbols_of(marker)
            if (yield from self._count_matching(symbols)) == len(symbols):
                return marker
        return ""

    def accept(self, *markers: str) -> Wait[str]:
        """Like `find`, but the marker is taken."""
        marker = yield from self.find(*markers)
        for _ in self._symbols_of(marker):
            self.take()
        return marker

    def accept_spelled(self, marker: str) -> Wait[bool]:
        """Takes the marker's text, or as much of it as the reply ends with."""
        count = yield from self._count_matching(marker)
        if count < len(marker) and (yield from self.peek(count)):
            return False
        for _ in range(count):
            self.take()
        return count > 0

    def skip(self, characters: str = BLANKS) -> Wait[str]:
        """Takes a run of these characters, and returns it."""
        run = []
        while (symbol := (yield from self.peek())) and symbol in characters:
            run.append(self.take())
        return "".join(run)

    def pass_until(self, markers: Sequence[str], receive: Callable[[list[str]], object]) -> Wait[str]:
        """Hands symbols on as they come. Returns the marker that stopped it, which is not taken, or an empty string."""
        starts = {self._symbols_of(marker)[0] for marker in markers}
        while symbol := (yield from self.peek()):
            if symbol in starts and (marker := (yield from self.find(*markers))):
                return marker
            run = [self.take()]
            while self.unread and self.unread[0] not in starts:
                run.append(self.take())
            receive(run)
        return ""

    def read_until(self, *markers: str) -> Wait[str]:
        """The text before the first of the markers, or before the reply's end."""
        symbols: list[str] = []
        yield from self.pass_until(markers, symbols.extend)
        return "".join(symbols)

    def _symbols_of(self, marker: str) -> Sequence[str]:
        return [marker] if marker in self._marker_tokens else marker

    def _count_matching(self, symbols: Sequence[str]) -> Wait[int]:
        for index, symbol in enumerate(symbols):
            if (yield from self.peek(index)) != symbol:
                return index
        return len(symbols)


class TrailingBlanks:
    """Passes text on, but holds back the blanks at its end until more text follows."""

    def __init__(self, characters: str | None = None) -> None:
        self._characters = characters
        self._held: list[str] = []  # They are joined late, or each token of a long run would copy the whole run.

    def push(self, text: str) -> str:
        body = text.rstrip(self._characters)
        passed = self.release() + body if body else ""
        self._held.append(text[len(body) :])
        return passed

    def release(self) -> str:
        blanks = "".join(self._held)
        self._held.clear()
        return blanks
