"""How much prompt one request may hold. Rendering copies the text several times, so it is measured before."""

from collections.abc import Iterator, Sequence
from typing import Any

from pydantic_core import to_json

from preheat.errors import RequestError
from preheat_model.text.prompt import Conversation, RawPrompt

MAX_PROMPT_CHARACTERS = 6_000_000
MAX_PROMPT_TOKENS = 2_000_000
"""Over all prompts of a batch."""
_INDENT = 4


def count_characters(sources: Sequence[Conversation | RawPrompt]) -> int:
    """A token id counts as one. Tools and calls count as indented JSON, which is how some templates write them."""
    total = sum(map(len, texts_of(sources)))
    for source in sources:
        if isinstance(source, Conversation):
            others = [value for message in source.messages for value in message.values() if not isinstance(value, str)]
            total += _indented_length([*source.tools, source.variables, *others])
        elif not isinstance(source.content, str):
            total += len(source.content)
    return total


def texts_of(sources: Sequence[Conversation | RawPrompt]) -> Iterator[str]:
    for source in sources:
        if isinstance(source, Conversation):
            yield from (value for message in source.messages for value in message.values() if isinstance(value, str))
        elif isinstance(source.content, str):
            yield source.content


def _indented_length(values: list[Any]) -> int:
    """The indentation is only counted, since it can be a hundred times the rest."""
    total = len(to_json(values))
    depth = 0
    while values:
        total += len(values) * depth * _INDENT
        containers = (each for each in values if isinstance(each, dict | list))
        values = [item for each in containers for item in (each.values() if isinstance(each, dict) else each)]
        depth += 1
    return total


def require_prompt_room(num_characters: int, path: str) -> None:
    """Call it before joining texts, since that copies them."""
    if num_characters > MAX_PROMPT_CHARACTERS:
        raise too_much_prompt(MAX_PROMPT_CHARACTERS, "characters", path)


def too_much_prompt(limit: int, unit: str, path: str) -> RequestError:
    message = f"{path}: the prompts of one request may hold at most {limit:,} {unit}."
    return RequestError(message, param=path, code="prompt_too_large")
