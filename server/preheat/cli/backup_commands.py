"""`preheat backup` and `preheat restore`."""

from pathlib import Path
from typing import Annotated

import typer

from preheat.cli.options import STORAGE, with_settings
from preheat.startup.settings import Settings

app = typer.Typer()


@app.command()
@with_settings(*STORAGE)
def backup(settings: Settings, file: Annotated[Path, typer.Argument(metavar="FILE", help="A new file.")]) -> None:
    """Copy the keys, the pins and the ledger to a file. Servers may be running."""
    from preheat.billing import backups

    database = settings.existing_database()
    counts = backups.back_up(database, file.expanduser())
    print(f"Copied {database} to {file}. {_summary(counts)}")


@app.command()
@with_settings(*STORAGE)
def restore(
    settings: Settings, file: Annotated[Path, typer.Argument(metavar="FILE", help="From `preheat backup`.")]
) -> None:
    """Fill a new data folder, or a new PostgreSQL database, from a backup."""
    from preheat.billing import backups

    database = settings.database()
    counts = backups.restore(file.expanduser(), database)
    print(f"Restored {file} to {database}. {_summary(counts)}")


def _summary(counts: dict[str, int]) -> str:
    return f"Keys: {counts['keys']:,}. Pins: {counts['pins']:,}. Ledger rows: {counts['ledger']:,}."
