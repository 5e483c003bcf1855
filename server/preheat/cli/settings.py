"""The settings, for the token counter."""

from preheat.startup.settings import Settings

__all__ = ["Settings"]
