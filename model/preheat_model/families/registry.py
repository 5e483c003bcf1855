"""Finds a config's family. Each module of this package that has a `FAMILIES` list is part of it."""

import importlib
import pkgutil
from collections.abc import Mapping
from functools import cache
from typing import Any

from preheat_model import families
from preheat_model.errors import LoadError, first_line
from preheat_model.families.base import Family
from preheat_model.families.config import Config
from preheat_model.spec import ModelSpec


@cache
def all_families() -> dict[str, Family]:
    """By `model_type`."""
    names = (module.name for module in pkgutil.iter_modules(families.__path__, f"{families.__name__}."))
    found = (family for name in names for family in getattr(importlib.import_module(name), "FAMILIES", ()))
    return {model_type: family for family in found for model_type in family.model_types}


def read_spec(
    raw: Mapping[str, Any], rope_scaling: Mapping[str, Any] | None = None, *, served_context: int | None = None
) -> ModelSpec:
    """From config.json. `rope_scaling` replaces the checkpoint's own scaling."""
    fields = _text_fields(raw)
    family = all_families().get(str(fields.get("model_type")))
    named = [str(name) for name in raw.get("architectures") or ()]
    if family is None or (named and {name.lower() for name in named}.isdisjoint(map(str.lower, family.architectures))):
        supported = ", ".join(sorted({each.model_types[0] for each in all_families().values()}))
        name = named[0] if named else raw.get("model_type")
        raise LoadError(f"The architecture {name} is not supported. Preheat runs these families: {supported}.")
    config = Config(family.model_types[0], {**family.defaults, **fields}, rope_scaling, served_context)
    try:
        return family.describe(config)
    except (TypeError, ValueError, AttributeError, LookupError, ArithmeticError) as error:
        raise LoadError(f"config.json has a value of the wrong kind or size: {first_line(error)}.") from None


def _text_fields(raw: Mapping[str, Any]) -> Mapping[str, Any]:
    """A multimodal checkpoint nests its text model's config. A head that it stores is used, tied or not."""
    text = raw.get("text_config")
    if not isinstance(text, Mapping):
        return raw
    tied = raw.get("tie_word_embeddings", text.get("tie_word_embeddings", True))
    return {"model_type": f"{raw.get('model_type')}_text", **text, "tie_word_embeddings": tied}
