"""Usage as JSON, as CSV and as a table."""

import csv
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Any, TextIO

from preheat.billing.prices import dollars, exact_dollars
from preheat.billing.usage import AMOUNTS, PRICES, Row, UsageQuery, total_of
from preheat.tables import aligned, printable

_NAMES = ("key", "user", "model", "tenant")
_MONEY = (*AMOUNTS, *PRICES)


def as_json(query: UsageQuery, rows: Sequence[Row]) -> dict[str, Any]:
    def shown(row: Row) -> Row:
        return {
            name: dollars(_pico(name, row)) if name in _MONEY else row[name] for name in query.columns if name in row
        }

    return {"object": "usage", "currency": "USD", "data": list(map(shown, rows)), "total": shown(total_of(rows))}


def write_csv(query: UsageQuery, rows: Iterable[Row], target: TextIO) -> None:
    """Amounts are exact."""
    writer, columns = csv.writer(target), query.columns
    writer.writerow(columns)
    writer.writerows(
        [_as_cell(row[name]) if name in _NAMES else _spelled(name, row) for name in columns] for row in rows
    )


def as_table(query: UsageQuery, rows: Sequence[Row]) -> str:
    columns = [name for name in query.columns if name in query.labels or name in total_of([])]
    total = total_of(rows) | dict.fromkeys(query.labels, "")

    def cell(name: str, row: Row) -> str:
        if name in query.labels:
            return "" if row is total else printable(_spelled(name, row)) or "-"
        return (
            f"${exact_dollars(row[name])}"
            if name in AMOUNTS
            else format(row[name], ".1%" if name == "hit_rate" else ",")
        )

    lines = [[cell(name, row) for name in columns] for row in [*rows, total][: len(rows) + bool(query.labels)]]
    if query.labels:
        lines[-1][0] = "total"
    headings = [name.removesuffix("_tokens").replace("_", " ") for name in columns]
    return aligned([headings, *lines], num_labels=len(query.labels))


def _pico(name: str, row: Row) -> int:
    """A price is shown for a million tokens."""
    return int(row[name]) * (10**6 if name in PRICES else 1)


def _spelled(name: str, row: Row) -> str:
    if name == "ended_at":
        return datetime.fromtimestamp(row[name], UTC).isoformat(timespec="seconds")
    return exact_dollars(_pico(name, row)) if name in _MONEY else str(row[name])


def _as_cell(name: str) -> str:
    """An apostrophe keeps a spreadsheet from reading a formula, a number or a date. Some also split cells at `;`."""
    name = printable(name).replace(";", ";'")
    return name if not name or name[0].isalpha() else f"'{name}"
