"""`preheat keys`. A change is in force on running servers by the time its command returns."""

import json
import time
from typing import Annotated, Any, Literal

import typer

from preheat.cli.options import STORAGE, AsJson, with_settings
from preheat.errors import SettingsError
from preheat.files import valid_text
from preheat.startup.settings import Settings
from preheat.tables import aligned

app = typer.Typer(no_args_is_help=True, help="Hand out API keys, with budgets and limits.")

MAX_BUDGET_DOLLARS = 1_000_000

Name = Annotated[str, typer.Argument(metavar="NAME", help="As it appears in the ledger.", parser=valid_text)]
Tenant = Annotated[
    str | None,
    typer.Option(
        help="Keys of one tenant share cache and usage. By default, the key's name.", parser=valid_text, metavar="TEXT"
    ),
]
Role = Annotated[Literal["user", "admin", "metrics"] | None, typer.Option(help="By default, user.")]
Budget = Annotated[str | None, typer.Option(metavar="USD", help="The most that it may ever spend, or `none`.")]
MonthlyBudget = Annotated[str | None, typer.Option(metavar="USD", help="The most in a calendar month, or `none`.")]
RequestRate = Annotated[str | None, typer.Option("--rpm", metavar="N", help="Requests a minute, or `none`.")]
TokenRate = Annotated[str | None, typer.Option("--tpm", metavar="N", help="Tokens a minute, or `none`.")]


@app.command()
@with_settings(*STORAGE)
def create(
    settings: Settings,
    name: Name,
    tenant: Tenant = None,
    role: Role = None,
    budget: Budget = None,
    monthly_budget: MonthlyBudget = None,
    rpm: RequestRate = None,
    tpm: TokenRate = None,
) -> None:
    """Make a key, and print it. It cannot be shown again."""
    from preheat.billing.keys import Key, KeyRing

    fields = _fields(tenant, role, budget, monthly_budget, rpm, tpm)
    secret = KeyRing(database := settings.database()).create(Key(name, tenant=name)._replace(**fields))
    _wait_for_servers()
    typer.echo(f"Created {name!r} in {database}. The key is shown only this once:", err=True)
    print(secret)


@app.command()
@with_settings(*STORAGE)
def update(
    settings: Settings,
    name: Name,
    tenant: Tenant = None,
    role: Role = None,
    budget: Budget = None,
    monthly_budget: MonthlyBudget = None,
    rpm: RequestRate = None,
    tpm: TokenRate = None,
) -> None:
    """Change a key's tenant, role, budgets or limits."""
    from preheat.billing.keys import KeyRing

    if not (fields := _fields(tenant, role, budget, monthly_budget, rpm, tpm)):
        raise SettingsError("Say what to change, such as --budget 10.")
    KeyRing(settings.existing_database()).update(name, **fields)
    _wait_for_servers()
    print(f"Updated {name!r}.")


@app.command()
@with_settings(*STORAGE)
def revoke(settings: Settings, name: Name) -> None:
    """Refuse a key from now on. Its rows stay in the ledger."""
    from preheat.billing.keys import KeyRing

    KeyRing(settings.existing_database()).revoke(name)
    _wait_for_servers()
    print(f"Revoked {name!r}.")


@app.command("list")
@with_settings(*STORAGE)
def list_keys(settings: Settings, as_json: AsJson = False) -> None:
    """Show each key, and what it has spent."""
    from preheat.billing.keys import KeyRing
    from preheat.billing.prices import dollars, exact_dollars
    from preheat.billing.usage import spending_of

    database = settings.existing_database()
    keys = KeyRing(database).all()
    accounts = zip(keys, spending_of(database, keys), strict=True)
    rows = [key._asdict() | {"spent": spent.total, "spent_this_month": spent.this_month} for key, spent in accounts]
    amounts = ("spent", "budget", "spent_this_month", "monthly_budget")
    if as_json:
        print(
            json.dumps([row | {name: dollars(row[name]) for name in amounts if row[name] is not None} for row in rows])
        )
        return
    lines = [["name", "key", "tenant", "role", "spent", "budget", "this month", "monthly budget", "rpm", "tpm"]]
    for key, row in zip(keys, rows, strict=True):
        money = ("-" if row[name] is None else f"${exact_dollars(row[name])}" for name in amounts)
        rates = (f"{rate:,}" if rate else "-" for rate in (key.requests_per_minute, key.tokens_per_minute))
        lines.append(
            [key.name, "revoked" if key.revoked_at else f"{key.hint}...", key.tenant, key.role, *money, *rates]
        )
    print(aligned(lines, num_labels=4) if keys else f"There are no keys in {database}.\n", end="")


def _fields(tenant: str | None, role: str | None, *limits: str | None) -> dict[str, Any]:
    """The key's fields for the options that were given."""
    from preheat.billing.prices import PICO_PER_DOLLAR, parse_amount

    fields: dict[str, Any] = {name: value for name, value in (("tenant", tenant), ("role", role)) if value is not None}
    flags = {
        "budget": "--budget",
        "monthly_budget": "--monthly-budget",
        "requests_per_minute": "--rpm",
        "tokens_per_minute": "--tpm",
    }
    for (name, flag), text in zip(flags.items(), limits, strict=True):
        if text is None:
            continue
        if text.lower() == "none":
            fields[name] = None
        elif "budget" in name:
            fields[name] = parse_amount(text, PICO_PER_DOLLAR, MAX_BUDGET_DOLLARS, flag)
        elif text.isdecimal() and len(text) < 13 and int(text):
            fields[name] = int(text)
        else:
            raise SettingsError(f"{flag}: must be a whole number above 0, or `none`.")
    return fields


def _wait_for_servers() -> None:
    from preheat.billing.keys import STALE_SECONDS

    time.sleep(STALE_SECONDS)
