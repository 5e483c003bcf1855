"""The commands. Their flags are made from the fields of `Settings`."""

import inspect
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, get_args

import typer
from pydantic import ByteSize
from pydantic.fields import FieldInfo

from preheat.cache.keys import Scope, Selection
from preheat.cli.settings import Settings, UserPath, flag_of, load_settings
from preheat.errors import SettingsError
from preheat_model.errors import PreheatError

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


_METAVARS = {int: "N", float: "N", ByteSize: "SIZE", Any: "JSON", UserPath: "PATH", Path: "PATH", str: "TEXT"}


def _parameter(name: str, field: FieldInfo) -> inspect.Parameter:
    """Values stay text here: `Settings` checks them, wherever they come from."""
    explanation = f"{field.description} Default: {field.default}." if _has_plain_default(field) else field.description
    kinds = get_args(field.annotation) or (field.annotation,)
    if name == "model":
        declared = typer.Argument(help=explanation, metavar="MODEL")
    else:
        metavar = next((label for kind, label in _METAVARS.items() if kind in kinds), "")
        declared = typer.Option(flag_of(name), help=explanation, metavar=metavar)
    annotation: Any = Annotated[bool | None if bool in kinds else str | None, declared]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _has_plain_default(field: FieldInfo) -> bool:
    return bool(field.default) and not field.default_factory


def _with_settings(*names: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command the flags of these settings, in place of its first parameter."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        def run(**options: Any) -> None:
            flags = {name: value for name in names if (value := options.pop(name)) is not None}
            try:
                command(load_settings(flags), **options)
            except PreheatError as error:
                typer.echo(f"preheat: {error}", err=True)
                raise typer.Exit(1) from None

        _, *own = inspect.signature(command).parameters.values()
        parameters = own + [_parameter(name, Settings.model_fields[name]) for name in names]
        run.__name__, run.__doc__ = command.__name__, command.__doc__
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


# Each command imports what it needs, so that the others and --help need not wait for it.


@app.command()
@_with_settings(*Settings.model_fields)
def serve(settings: Settings) -> None:
    """Serve a model. Each flag can also be a PREHEAT_* variable or a line of the --config file."""
    from preheat.cli.serve import run_server

    run_server(settings)


cache_app = typer.Typer()
app.add_typer(cache_app, name="cache")


@cache_app.callback(invoke_without_command=True)
@_with_settings("data_dir", "config")
def cache(
    settings: Settings,
    context: typer.Context,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show what the data folder holds, by tenant."""
    from preheat.cli.cache import show_cache

    if context.invoked_subcommand is None:
        show_cache(settings.data_dir, as_json=as_json)
    elif any(context.params.values()):  # ignoring them could erase the wrong folder
        raise SettingsError(f"Put the flags after `{context.invoked_subcommand}`.")


@cache_app.command()
@_with_settings("data_dir", "config")
def clear(settings: Settings, salt: Annotated[str | None, typer.Option(help="Only this cache_salt's.")] = None) -> None:
    """Erase the cached prompts and the pins in the data folder."""
    from preheat.cli.cache import clear_cache

    clear_cache(settings.data_dir, Selection() if salt is None else Selection.of(Scope().tenant, salt))
