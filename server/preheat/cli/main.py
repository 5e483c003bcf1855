"""The commands. Their flags are made from the fields of `Settings`."""

import inspect
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, get_args

import typer
from pydantic import ByteSize
from pydantic.fields import FieldInfo

from preheat.cli.settings import Settings, UserPath, flag_of, load_settings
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


def _with_settings(command: Callable[[Settings], None]) -> Callable[..., None]:
    def run(**flags: Any) -> None:
        try:
            command(load_settings({name: value for name, value in flags.items() if value is not None}))
        except PreheatError as error:
            typer.echo(f"preheat: {error}", err=True)
            raise typer.Exit(1) from None

    run.__name__, run.__doc__ = command.__name__, command.__doc__
    parameters = [_parameter(name, field) for name, field in Settings.model_fields.items()]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


@app.command()
@_with_settings
def serve(settings: Settings) -> None:
    """Serve a model. Each flag can also be a PREHEAT_* variable or a line of the --config file."""
    from preheat.cli.serve import run_server  # so that --help need not wait for the server's imports

    run_server(settings)
