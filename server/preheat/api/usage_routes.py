"""GET /v1/usage and /v1/key."""

import io
from datetime import date
from functools import partial
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, ConfigDict, Field

from preheat.api.access import key_of
from preheat.api.body import Json
from preheat.api.json_writer import json_response, lazy_map
from preheat.billing import statements
from preheat.billing.database import Database
from preheat.billing.keys import Key
from preheat.billing.prices import dollars
from preheat.billing.usage import Row, UsageQuery, parse_groups, read_usage, spending_of
from preheat.errors import ForbiddenError, RequestError
from preheat.tables import printable
from preheat.thread_pools import LARGE_REQUESTS, STORAGE

MAX_ROWS = 50_000
MAX_USER_CHARACTERS = 4_000_000
"""Callers choose their users' names, which can be far longer than the rest of a row."""
Name = Annotated[str | None, Field(max_length=1024, pattern=r"^[^\x00]*$")]


class UsageParameters(BaseModel):
    model_config = ConfigDict(extra="forbid")  # A misspelt filter must not widen an invoice.

    group_by: list[str] = Field(
        ["key"], description="Any of key, user, day, model and tenant, or request for single rows."
    )
    since: date | None = None
    until: date | None = Field(None, description="Days are UTC's, and both ends count.")
    key: Name = None
    user: Name = None
    model: Name = None
    tenant: Name = None
    request: Name = Field(None, description="A reply's id. Gives that request's row, whatever the grouping.")
    format: Literal["json", "csv", "table"] = "json"


def usage_routes(database: Database) -> APIRouter:
    router = APIRouter()

    @router.get("/v1/usage")
    async def report_usage(request: Request, asked: Annotated[UsageParameters, Query()]) -> Response:
        """The ledger of the caller's tenant. An admin key sees every tenant's."""
        key = key_of(request)
        filters = asked.model_dump(include={"key", "user", "model", "tenant", "request"}, exclude_none=True)
        if key.role != "admin" and filters.setdefault("tenant", key.tenant) != key.tenant:
            raise ForbiddenError("Only an admin key may see another tenant's usage.", param="tenant", code="wrong_role")
        groups = parse_groups(",".join(asked.group_by), "group_by")
        if "request" in filters:
            groups = ["request"]
        query = UsageQuery(groups, asked.since, asked.until, filters)
        may_be_long = "request" not in filters and not {"request", "user"}.isdisjoint(groups)
        return await (LARGE_REQUESTS if may_be_long else STORAGE).run(_report, database, query, asked.format, key)

    @router.get("/v1/key")
    async def describe_key(request: Request) -> Json:
        """Whom the server takes the caller for. The operator has no name and no tenant."""
        key = key_of(request)
        return {"object": "key", "name": key.name, "tenant": key.tenant, "role": key.role}

    return router


def _report(database: Database, query: UsageQuery, form: str, key: Key) -> Response:
    rows = _read_rows(database, query, is_padded=form == "table")
    if form == "json":
        listed = lazy_map(partial(statements.json_row, query), rows)
        return json_response(statements.as_json(query, rows, listed) | {"budget": _budget(database, key)})
    data = io.BytesIO()  # As a string it could take four times the memory.
    with io.TextIOWrapper(data, "utf-8", newline="", write_through=True) as text:
        if form == "csv":
            statements.write_csv(query, rows, text)
        else:
            text.writelines(statements.table_lines(query, rows))
        return Response(data.getvalue(), media_type="text/csv" if form == "csv" else "text/plain")


def _read_rows(database: Database, query: UsageQuery, *, is_padded: bool) -> list[Row]:
    rows: list[Row] = []
    longest = 0
    num_characters = 0
    for row in read_usage(database, query, MAX_ROWS + 1):
        rows.append(row)
        length = len(printable(row.get("user", "")))
        longest = max(longest, length)
        num_characters = longest * len(rows) if is_padded else num_characters + length
        if num_characters > MAX_USER_CHARACTERS:
            raise _too_much(f"{MAX_USER_CHARACTERS:,} characters of users' names")
    if len(rows) > MAX_ROWS:
        raise _too_much(f"{MAX_ROWS:,} rows")
    return rows


def _too_much(limit: str) -> RequestError:
    return RequestError(f"That is more than {limit}. Ask for fewer days, or use `preheat usage`.", param="group_by")


def _budget(database: Database, key: Key) -> Json | None:
    if not key.has_budget:
        return None
    (spent,) = spending_of(database, [key])
    amounts = {"total": key.budget, "monthly": key.monthly_budget, "spent": spent.total}
    amounts |= {"spent_this_month": spent.this_month, "left": spent.left_of(key)}
    return {name: None if amount is None else dollars(amount) for name, amount in amounts.items()}
