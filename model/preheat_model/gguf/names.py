"""The names of GGUF files: the parts of a split model, and the tag, such as Q4_K_M, that picks one model of many."""

import re
from collections.abc import Iterable
from pathlib import Path

from preheat_model.errors import LoadError

_SPLIT = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)
# Repositories keep vision encoders, draft heads and calibration data in the same format.
_COMPANION = re.compile(r"mmproj|(^|/)mtp-|imatrix\.gguf$|imatrix_\w+\.gguf$", re.IGNORECASE)
_TAG = re.compile(r"(?<![a-z0-9])(UD-)?([IT]?Q\d\w*|B?FP?(16|32)|(MX|NV)FP4\w*)", re.IGNORECASE)


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def split_tag(model: str) -> tuple[str, str | None]:
    """A colon in the name of a file that exists starts no tag."""
    name, _, tag = model.rpartition(":")
    if not name or Path(model).expanduser().exists():
        return model, None
    return name, tag or None


def parts_of(name: str) -> list[str]:
    """All the files of the model that this file belongs to, in order."""
    split = _SPLIT.fullmatch(name)
    if not split or not int(split[3]):
        return [name]
    stem, _, count, suffix = split.groups()
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)]


def model_name(model: str) -> str:
    """What clients call it. That shows nothing of where a local model lies."""
    name, tag = split_tag(model)
    path = Path(name).expanduser()
    if path.is_file():
        return Path(_SPLIT.sub(r"\1\4", path.name)).stem
    if path.is_dir():
        return path.resolve().name + (f":{tag}" if tag else "")
    return model


def models_among(names: Iterable[str]) -> list[str]:
    """The first file of each. Of a model that is there both whole and split, the whole file."""
    firsts = {parts_of(name)[0] for name in names if is_gguf(name) and not _COMPANION.search(name)}
    return sorted(name for name in firsts if not _SPLIT.fullmatch(name) or _SPLIT.sub(r"\1\4", name) not in firsts)


def choose(names: Iterable[str], tag: str | None, place: str) -> str:
    """The first file of the one model that has `tag` in its name."""
    models = models_among(names)
    if not models:
        raise LoadError(f"{place} has no GGUF file of a model.")
    if not tag:
        if len(models) > 1:
            raise LoadError(ask_for_tag(models, place))
        return models[0]
    word = re.compile(rf"(^|[-._/]){re.escape(tag)}([-./]|$)", re.IGNORECASE)
    matches = [name for name in models if word.search(name)]
    # UD-Q4_K_M is another recipe than Q4_K_M, so it is taken only where there is no plain one.
    matches = [name for name in matches if f"ud-{tag.lower()}" not in name.lower()] or matches
    matches = [name for name in matches if name == tag] or matches
    if not matches:
        raise LoadError(f"{place} has no GGUF file for {tag}. It has: {', '.join(_tags_of(models))}.")
    if len(matches) > 1:
        raise LoadError(f"{place} has several files for {tag}. Put one after the colon: {', '.join(matches)}.")
    return matches[0]


def ask_for_tag(models: list[str], place: str) -> str:
    tags = _tags_of(models)
    example = "Q4_K_M" if "Q4_K_M" in tags else tags[0]
    return f"{place} holds GGUF files. Name one, as in {place}:{example}. It has: {', '.join(tags)}."


def _tags_of(models: list[str]) -> list[str]:
    return sorted({tag[0] if (tag := _TAG.search(name)) else name for name in models})
