"""Reads the text files that users name."""

import io
import json
from collections.abc import Iterator
from pathlib import Path

from preheat.errors import SettingsError


def read_lines(file: Path) -> Iterator[str]:
    """UTF-8, or UTF-16 as PowerShell writes it. Every kind of line break comes out as a newline."""
    try:
        with file.open("rb") as stream:
            yield from io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)[:4]))
    except OSError as error:
        raise SettingsError(f"Cannot read {file}: {error.strerror}.") from None
    except UnicodeError:
        raise SettingsError(f"Cannot read {file}: save it as UTF-8.") from None


def read_text_file(file: Path) -> str:
    return "".join(read_lines(file))


def valid_text(argument: str) -> str:
    """Bytes of a command's argument that are not UTF-8 arrive as lone surrogates."""
    return argument.encode(errors="replace").decode()
