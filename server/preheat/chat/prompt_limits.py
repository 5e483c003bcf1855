"""How much prompt one request may hold. Rendering copies the text several times, so it is measured before."""

from collections.abc import Iterator, Sequence
from typing import Any

from pydantic_core import to_json

from preheat.errors import RequestError
from preheat_model.text.prompt import Conversation, RawPrompt

MAX_PROMPT_CHARACTERS = 6_000_000
MAX_PROMPT_TOKENS = 2_000_000
"""This limits all prompts of a request together."""
_INDENT = 4


def count_characters(sources: Sequence[Conversation | RawPrompt]) -> int:
    """A token id counts as one. Tools and calls count as indented JSON, which is how some templates write them."""
    total = sum(map(len, texts_of(sources)))
    for source in sources:
        if isinstance(source, Conversation):
            others = [value for message in source.messages for value in message.values() if not isinstance(value, str)]
            total += json_length([*source.tools, source.variables, *others], _INDENT)
        elif not isinstance(source.content, str):
            total += len(source.content)
    return total


def texts_of(sources: Sequence[Conversation | RawPrompt]) -> Iterator[str]:
    for source in sources:
        if isinstance(source, Conversation):
            yield from (value for message in source.messages for value in message.values() if isinstance(value, str))
        elif isinstance(source.content, str):
            yield source.content


def json_length(value: Any, indent: int = 0) -> int:
    """About the length of its JSON. Past the limit for prompts it is a lower bound, since writing it would copy it."""
    num_characters = 0
    indentation = 0
    level = [value]
    depth = 0
    while level:
        num_characters += sum(len(each) for each in level if isinstance(each, str))
        indentation += len(level) * depth * indent
        inner: list[Any] = []
        for each in level:
            if isinstance(each, dict):
                num_characters += sum(map(len, each))
                inner += each.values()
            elif isinstance(each, list):
                inner += each
        level = inner
        depth += 1
    if num_characters <= MAX_PROMPT_CHARACTERS:
        num_characters = len(to_json(value))  # This adds numbers, punctuation and escapes.
    return num_characters + indentation


def require_prompt_room(num_characters: int, path: str) -> None:
    """Call it before joining texts or writing JSON, since that copies them."""
    if num_characters > MAX_PROMPT_CHARACTERS:
        raise too_much_prompt(MAX_PROMPT_CHARACTERS, "characters", path)


def too_much_prompt(limit: int, unit: str, path: str) -> RequestError:
    message = f"{path}: the prompts of one request may hold at most {limit:,} {unit}."
    return RequestError(message, param=path, code="prompt_too_large")
