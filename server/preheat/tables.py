"""Plain text for terminals."""

import re
from collections.abc import Iterator, Sequence

from rich.cells import cell_len

# Control characters, line breaks, lone surrogates, and the controls that reorder the text after them.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\u202a-\u202e\u2066-\u2069]")


def aligned(lines: Sequence[Sequence[str]], num_labels: int) -> str:
    return "".join(aligned_lines(lines, num_labels))


def aligned_lines(lines: Sequence[Sequence[str]], num_labels: int) -> Iterator[str]:
    """Labels to the left, and figures to the right."""
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    cells = (
        (
            cell + " " * (widths[place] - cell_len(cell)) if place < num_labels else cell.rjust(widths[place])
            for place, cell in enumerate(line)
        )
        for line in lines
    )
    return ("  ".join(line).rstrip() + "\n" for line in cells)


def escape_controls(name: str) -> str:
    """Unlike `printable`, it keeps the spaces and joiners that names in many scripts are written with."""
    return _UNPRINTABLE.sub(lambda match: printable(match[0]), name)


def printable(text: str) -> str:
    """A caller's text must not steer the operator's terminal."""
    return text if text.isprintable() else repr(text)[1:-1]
