"""Turns a schema's `pattern` into a regex for the string as JSON spells it, escapes included.

Under a pattern, llguidance allows `\\u` only for control characters. Where those fit too, as in `^.+$`, a model that
sets out to write `\\u00e9` is forced to end with something like `\\u001d`.
"""

import re
from collections.abc import Iterator
from functools import lru_cache

SURROGATE_PAIR = r"\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}"

_MAX_PATTERN_LENGTH = 256
_PIECE = re.compile(
    r"(?P<group>\((?:\?:|(?!\?)))"
    r"|(?P<operator>[)|]|[*+?]|\{\d+(?:,\d*)?\})(?:(?<![)|])\?)?"
    r"|(?P<atom>\[(?:\\[^pP]|[^\]\[\\&~])+\]|\\u[0-9a-fA-F]{4}|\\x[0-9a-fA-F]{2}|\\[dDwWsSnrt\W]|[^\\\[\]{}()^$])"
    r"|(?P<other>.)",
    re.DOTALL,
)
_SHORT_ESCAPES = {'"': '"', "\\": r"\\", "/": r"\/", "\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}
_BASIC_PLANE = "".join(map(chr, range(0x10000)))
_PARTS_OF_PLANE = ((0, 0xD800), (0xE000, 0x10000))  # The surrogates between them are no characters.
_ANY_CHARACTER = r"[\s\S]"


def spelled_pattern(pattern: str) -> str | None:
    """For the text between the quotes. None for a pattern that is left to llguidance, being narrow or unusual."""
    if len(pattern) > _MAX_PATTERN_LENGTH or max(pattern, default="") > "\uffff":
        return None
    pieces = list(_PIECE.finditer(pattern))
    has_start = bool(pieces) and pieces[0][0] == "^"
    has_end = len(pieces) > has_start and pieces[-1][0] == "$"
    pieces = pieces[has_start : len(pieces) - has_end]
    depth = 0
    spelled = []
    for piece in pieces:
        depth += bool(piece["group"]) - (piece[0] == ")")
        anchors_one_case = piece[0] == "|" and depth == 0 and (has_start or has_end)
        if piece["other"] or anchors_one_case:
            return None
        try:
            spelled.append(_spellings(piece[0]) if piece["atom"] else piece["operator"] or "(")
        except re.error:
            return None
    anything = _spellings(_ANY_CHARACTER) + "*"
    regex = f"({''.join(spelled)})"
    if not has_start:
        regex = anything + regex
    if not has_end:
        regex += anything
    return regex if r"\\" in regex else None


@lru_cache(1024)
def _spellings(atom: str) -> str:
    """Every way to write a character that `atom` matches, but for escapes of printable ASCII, which nobody uses."""
    # Validators differ on whether `\w` and its kin go beyond ASCII, so a character must fit both readings.
    matches = re.compile(f"(?:(?=(?a:{atom})){atom})+")
    ranges = [(run.start(), run.end() - 1) for part in _PARTS_OF_PLANE for run in matches.finditer(_BASIC_PLANE, *part)]
    raw = [*_within(ranges, 0x20, 0x21), *_within(ranges, 0x23, 0x5B), *_within(ranges, 0x5D, 0xFFFF)]
    options = [rf"\\{letter}" for character, letter in _SHORT_ESCAPES.items() if matches.match(character)]
    for first, last in (*_within(ranges, 0, 0x1F), *_within(ranges, 0x7F, 0xFFFF)):
        options += (rf"\\u{digits}" for digits in _hex_patterns(first, last, 4))
    if matches.fullmatch("\U00010000\U0001f9a9\U0010ffff"):
        raw.append((0x10000, 0x10FFFF))
        options.append(SURROGATE_PAIR)
    if raw:
        options.append("[" + "".join(rf"\x{{{first:x}}}-\x{{{last:x}}}" for first, last in raw) + "]")
    if not options:
        raise re.error("it matches no character")
    return f"({'|'.join(options)})"


def _within(ranges: list[tuple[int, int]], lowest: int, highest: int) -> list[tuple[int, int]]:
    return [(max(first, lowest), min(last, highest)) for first, last in ranges if first <= highest and last >= lowest]


def _hex_patterns(first: int, last: int, num_digits: int) -> Iterator[str]:
    """Together they match the numbers from `first` to `last`, written with so many digits."""
    unit = 16 ** (num_digits - 1)
    whole = ""
    for digit in range(first // unit, last // unit + 1):
        low = max(first - digit * unit, 0)
        high = min(last - digit * unit, unit - 1)
        if high - low == unit - 1:
            whole += f"{digit:x}{digit:X}"
        else:
            yield from (f"[{digit:x}{digit:X}]{rest}" for rest in _hex_patterns(low, high, num_digits - 1))
    if whole:
        yield f"[{whole}]" + "[0-9a-fA-F]" * (num_digits - 1)
