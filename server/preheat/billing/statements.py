"""Usage as JSON, as CSV and as a table."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from typing import Any, TextIO

from preheat.billing.prices import dollars, exact_dollars
from preheat.billing.usage import AMOUNTS, PRICES, Row, UsageQuery, total_of
from preheat.tables import aligned_lines, escape_controls

_NAMES = ("key", "user", "model", "tenant")
_MONEY = (*AMOUNTS, *PRICES)

# Some spreadsheets split cells at semicolons. Japanese ones also start a formula with a full-width sign.
_SEMICOLON_BEFORE_FORMULA = re.compile(r""";(?=\s*[=+\-@'"\uff1d\uff0b\uff0d\uff20])""")


def as_json(query: UsageQuery, rows: Sequence[Row], data: Iterable[Row] | None = None) -> dict[str, Any]:
    """`data` stands in for the list of each row's `json_row`, for a caller that makes them as it writes."""
    if data is None:
        data = [json_row(query, row) for row in rows]
    return {"object": "usage", "currency": "USD", "data": data, "total": json_row(query, total_of(rows))}


def json_row(query: UsageQuery, row: Row) -> Row:
    return {name: dollars(_pico(name, row)) if name in _MONEY else row[name] for name in query.columns if name in row}


def write_csv(query: UsageQuery, rows: Iterable[Row], target: TextIO) -> None:
    """Amounts are exact."""
    writer = csv.writer(target)
    columns = query.columns
    writer.writerow(columns)
    writer.writerows(
        [_as_cell(row[name]) if name in _NAMES else _spelled(name, row) for name in columns] for row in rows
    )


def as_table(query: UsageQuery, rows: Sequence[Row]) -> str:
    return "".join(table_lines(query, rows))


def table_lines(query: UsageQuery, rows: Sequence[Row]) -> Iterator[str]:
    columns = [name for name in query.columns if name in query.labels or name in total_of([])]
    total = total_of(rows) | dict.fromkeys(query.labels, "")

    def cell(name: str, row: Row) -> str:
        if name in query.labels:
            if row is total:
                return ""
            return escape_controls(_spelled(name, row)) or "-"
        if name in AMOUNTS:
            return f"${exact_dollars(row[name])}"
        return format(row[name], ".1%" if name == "hit_rate" else ",")

    lines = [[cell(name, row) for name in columns] for row in [*rows, total][: len(rows) + bool(query.labels)]]
    if query.labels:
        lines[-1][0] = "total"
    headings = [name.removesuffix("_tokens").replace("_", " ") for name in columns]
    return aligned_lines([headings, *lines], num_labels=len(query.labels))


def _pico(name: str, row: Row) -> int:
    """A price is shown for a million tokens."""
    return int(row[name]) * (10**6 if name in PRICES else 1)


def _spelled(name: str, row: Row) -> str:
    if name == "ended_at":
        return datetime.fromtimestamp(row[name], UTC).isoformat(timespec="seconds")
    if name in _MONEY:
        return exact_dollars(_pico(name, row))
    return str(row[name])


def _as_cell(name: str) -> str:
    """Make a name safe for a spreadsheet, which reads a cell that starts with an apostrophe as text.

    Only such cells have escapes, so two names never give the same cell.
    """
    cell = _SEMICOLON_BEFORE_FORMULA.sub(";'", name)
    if _is_read_as_text(name) and escape_controls(name) == name:
        return cell
    return "'" + escape_controls(cell.replace("\\", "\\\\"))


def _is_read_as_text(name: str) -> bool:
    """Whether a spreadsheet reads the name as text, rather than as a formula, a number or a date.

    `1e5` and `1-Jan` have one run of letters, and a UUID has more.
    """
    if not name or name[0].isalpha():
        return True
    is_identifier = re.fullmatch(r"\w[\w.@+-]*", name) is not None
    return is_identifier and ("_" in name or len(re.findall(r"[A-Za-z]+", name)) > 1)
