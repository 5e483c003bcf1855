"""The commands. Each imports what it needs, so that the others and --help need not wait for it."""

import json
import sys
from datetime import datetime
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from preheat.cache.keys import Scope, Selection
from preheat.cli import backup_commands, key_commands, token_commands
from preheat.cli.options import STORAGE, AsJson, with_settings
from preheat.errors import SettingsError
from preheat.files import valid_text
from preheat.startup.settings import Settings

Day = Annotated[datetime | None, typer.Option(formats=["%Y-%m-%d"], help="A day in UTC, which counts too.")]
Only = Annotated[str | None, typer.Option(help="Only this one's.", parser=valid_text, metavar="TEXT")]

WORKER = (
    "model", "config", "revision", "rope_scaling", "device", "threads", "quantize", "quantize_kv", "cache_device",
    "max_context", "random_weights", "plain_torch", "no_dependent_launch",
)  # fmt: skip

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"preheat {version('preheat')}")
        raise typer.Exit


@app.callback()
def preheat(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """An LLM server that never computes a prompt twice and gives a receipt for every request."""


@app.command()
@with_settings(*Settings.model_fields)
def serve(settings: Settings) -> None:
    """Serve a model. Each flag can also be a PREHEAT_* variable or a line of the --config file."""
    from preheat.cli.start import run_server

    run_server(settings)


@app.command()
@with_settings(*Settings.model_fields)
def cluster(
    settings: Settings,
    address: Annotated[
        str | None, typer.Option(help="A running Ray cluster, or `auto`. By default, one on this machine.")
    ] = None,
    replicas: Annotated[int | None, typer.Option(min=1, help="By default, one for each GPU, or else one.")] = None,
    max_replicas: Annotated[
        int | None, typer.Option(min=1, help="Let Ray add replicas under load, up to this.")
    ] = None,
) -> None:
    """Serve a model from several replicas on Ray Serve. It takes the settings of `serve`, and needs PostgreSQL."""
    from preheat.cluster.deploy import Layout, run_cluster

    run_cluster(settings, Layout(address, replicas, max_replicas))


@app.command()
@with_settings(*STORAGE)
def usage(
    settings: Settings,
    by: Annotated[
        list[str] | None,
        typer.Option("--by", "--group-by", help="Any of key, user, day, model and tenant, or request for single rows."),
    ] = None,
    since: Day = None,
    until: Day = None,
    key: Only = None,
    user: Only = None,
    model_name: Annotated[
        str | None, typer.Option("--model", help="Only this one's.", parser=valid_text, metavar="TEXT")
    ] = None,
    tenant: Only = None,
    as_json: AsJson = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV, with exact amounts.")] = False,
) -> None:
    """Show what the ledger holds: by key, unless told otherwise."""
    from preheat.billing import statements
    from preheat.billing.usage import UsageQuery, parse_groups, read_usage

    named = {"key": key, "user": user, "model": model_name, "tenant": tenant}
    filters = {name: value for name, value in named.items() if value is not None}
    query = UsageQuery(
        parse_groups(",".join(by or ["key"]), "--by"), since and since.date(), until and until.date(), filters
    )
    database = settings.existing_database()
    if not database.exists:
        typer.echo(f"There is no ledger in {database.data_dir}.", err=True)
    if as_csv:
        statements.write_csv(query, read_usage(database, query), sys.stdout)
    else:
        rows = list(read_usage(database, query))
        if as_json:
            print(json.dumps(statements.as_json(query, rows)))
        else:
            print(statements.as_table(query, rows).rstrip())


@app.command()
@with_settings(*WORKER)
def check(settings: Settings) -> None:
    """Compare this machine's kernels with plain torch, and time them. Paste the report into a bug report."""
    from preheat.cli.check import run_check

    if not run_check(settings):
        raise typer.Exit(1)


@app.command()
@with_settings(*WORKER)
def calibrate(
    settings: Settings,
    hourly_cost: Annotated[str, typer.Option(metavar="USD", help="What this hardware costs for an hour.")],
    output: Annotated[Path, typer.Option(help="The price file to write.")] = Path("prices.toml"),
    prompt_tokens: Annotated[int, typer.Option(min=16, help="The usual length of a prompt.")] = 1024,
    streams: Annotated[int, typer.Option(min=1, help="The usual number of replies under way.")] = 8,
) -> None:
    """Measure this hardware, and write a price file of what each kind of token costs on it."""
    from preheat.billing.prices import PICO_PER_DOLLAR, parse_amount
    from preheat.cli.calibrate import Load, calibrate

    calibrate(
        settings,
        parse_amount(hourly_cost, PICO_PER_DOLLAR, 10_000, "--hourly-cost"),
        Load(prompt_tokens, streams),
        output,
    )


app.add_typer(backup_commands.app)
app.add_typer(key_commands.app, name="keys")
app.add_typer(token_commands.app, name="tokens")
cache_app = typer.Typer()
app.add_typer(cache_app, name="cache")


@cache_app.callback(invoke_without_command=True)
@with_settings(*STORAGE)
def cache(
    settings: Settings,
    context: typer.Context,
    as_json: AsJson = False,
) -> None:
    """Show what the data folder holds, by tenant."""
    from preheat.cli.cache import show_cache

    if context.invoked_subcommand is None:
        settings.require_data_dir()
        show_cache(settings.database(), as_json=as_json)
    elif any(context.params.values()):  # Ignoring these flags could erase the wrong folder.
        raise SettingsError(f"Put the flags after `{context.invoked_subcommand}`.")


@cache_app.command()
@with_settings(*STORAGE)
def clear(
    settings: Settings,
    tenant: Only = None,
    salt: Annotated[
        str | None,
        typer.Option(
            help="Only this cache_salt's, of that tenant or else of the default one.", parser=valid_text, metavar="TEXT"
        ),
    ] = None,
) -> None:
    """Erase the cached prompts and the pins in the data folder."""
    from preheat.cli.cache import clear_cache

    settings.require_data_dir()
    selection = Selection(tenant)
    if salt is not None:
        selection = Selection.of(tenant or Scope().tenant, salt)
    clear_cache(settings.database(), selection)


@cache_app.command()
@with_settings("model", "config", "quantize_kv")
def size(
    settings: Settings,
    context: Annotated[int | None, typer.Option(min=1, help="Tokens. By default, the model's most.")] = None,
    as_json: AsJson = False,
) -> None:
    """Work out the KV of a token and of a context, from a model's config.json alone."""
    from preheat.cli.cache import show_size

    show_size(settings.model, context, has_int8_kv=bool(settings.quantize_kv), as_json=as_json)
