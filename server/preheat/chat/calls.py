"""Reads a call's arguments, for the dialects that need them as an object."""

import contextlib
import json
from functools import partial
from typing import Any

from pydantic_core import from_json, to_json


def read_arguments(text: str, *, keeps_cut_string: bool = False) -> dict[str, Any] | None:
    """Parse as much of the arguments as is there.

    An unescaped line break in a string is accepted, as models write them.
    """
    as_far_as_it_goes = partial(from_json, allow_partial="trailing-strings" if keeps_cut_string else True)
    for parse in (as_far_as_it_goes, _parse_leniently):
        with contextlib.suppress(ValueError, RecursionError):
            return dict(parse(text or "{}"))
    return None


def _parse_leniently(text: str) -> Any:
    value = json.loads(text, strict=False)
    to_json(value)  # This refuses a lone surrogate.
    return value
