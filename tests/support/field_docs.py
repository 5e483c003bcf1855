"""Writes docs/fields.md from the table of request fields: `python -m tests.support.field_docs`."""

from itertools import groupby
from pathlib import Path

from preheat.api.anthropic.message_request import MessageBody
from preheat.api.field_table import HARMLESS, REFUSED, WORKING
from preheat.api.openai.chat_request import ChatBody
from preheat.api.openai.completions import CompletionBody
from preheat.api.openai.response_request import ResponseBody

PAGE = Path(__file__).parents[2] / "docs" / "fields.md"
BODIES = {"Chat": ChatBody, "Completions": CompletionBody, "Responses": ResponseBody, "Messages": MessageBody}

_TEXT = """\
# Request fields of other servers

This page says what becomes of each request field of OpenAI, Anthropic, vLLM, SGLang and llama.cpp. A field that
would change the reply either works or gets a 400 that names it. A field that is on none of these lists is ignored.

A value that asks for nothing is never refused: `null`, `false`, zero or less, an empty string or list, or the field's
usual default, such as `num_beams: 1`. So a client may send all of its settings with every request.

## Fields that work

In a dialect that is not named, they are refused.

| Fields | Dialects | See |
|---|---|---|
{working}

## Harmless fields

| Fields | Why they can be ignored |
|---|---|
{harmless}

## Refused fields

| Fields | Why, or what to use |
|---|---|
{refused}
"""


def dialects_of(name):
    return [dialect for dialect, body in BODIES.items() if name in body.declared_names()]


def _by_note(rows):
    for note, group in groupby(rows, lambda row: row.note):
        yield note, [name for row in group for name in row.names.split()]


def _line(names, *cells):
    return "| " + " | ".join([", ".join(f"`{name}`" for name in names), *cells]) + " |"


def page():
    working = []
    for note, names in _by_note(WORKING):
        by_dialects = {}
        for name in names:
            dialects = dialects_of(name)
            by_dialects.setdefault("All" if dialects == list(BODIES) else ", ".join(dialects), []).append(name)
        working += (_line(group, dialects, note) for dialects, group in by_dialects.items())
    return _TEXT.format(
        working="\n".join(working),
        harmless="\n".join(_line(names, note) for note, names in _by_note(HARMLESS)),
        refused="\n".join(_line(names, note) for note, names in _by_note(REFUSED)),
    )


if __name__ == "__main__":
    PAGE.write_text(page())
