"""Makes a command's flags from the fields of `Settings`."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, get_args

import typer
from pydantic import ByteSize
from pydantic.fields import FieldInfo

from preheat.startup.settings import Settings, Size, UserPath, flag_of, load_settings
from preheat_model.errors import PreheatError

STORAGE = ("data_dir", "database_url", "config")
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]

_METAVARS = {
    int: "N",
    float: "N",
    ByteSize: "SIZE",
    Size: "SIZE",
    Any: "JSON",
    UserPath: "PATH",
    Path: "PATH",
    str: "TEXT",
}


def _parameter(name: str, field: FieldInfo) -> inspect.Parameter:
    """Values stay text here: `Settings` checks them, wherever they come from."""
    explanation = field.description
    if _has_plain_default(field):
        explanation = f"{field.description} Default: {field.default}."
    kinds = get_args(field.annotation) or (field.annotation,)
    if name == "model":
        declared = typer.Argument(help=explanation, metavar="MODEL")
    else:
        metavar = next((label for kind, label in _METAVARS.items() if kind in kinds), "" if bool in kinds else "TEXT")
        declared = typer.Option(flag_of(name), help=explanation, metavar=metavar)
    annotation: Any = Annotated[bool | None if bool in kinds else str | None, declared]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _has_plain_default(field: FieldInfo) -> bool:
    return bool(field.default) and not field.default_factory


def with_settings(*names: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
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
        run.__name__ = command.__name__
        run.__doc__ = command.__doc__
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate
