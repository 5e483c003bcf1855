"""Plain text for terminals."""

from collections.abc import Sequence

from rich.cells import cell_len


def aligned(lines: Sequence[Sequence[str]], num_labels: int) -> str:
    """Labels to the left, and figures to the right."""
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    cells = (
        (
            cell + " " * (widths[place] - cell_len(cell)) if place < num_labels else cell.rjust(widths[place])
            for place, cell in enumerate(line)
        )
        for line in lines
    )
    return "".join("  ".join(line).rstrip() + "\n" for line in cells)


def printable(text: str) -> str:
    """A caller's text must not steer the operator's terminal."""
    return text if text.isprintable() else repr(text)[1:-1]
