"""The outcome of one part of the check. It needs no torch, so the API process can read it."""

from typing import NamedTuple


class Comparison(NamedTuple):
    name: str
    passed: bool
    detail: str
    """What was measured, beside its limit."""
