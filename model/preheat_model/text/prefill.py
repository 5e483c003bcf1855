"""Renders a conversation up to where its last message's text ends, so that the model goes on from there."""

import secrets
import string
from collections.abc import Callable

from preheat_model.errors import TemplateError
from preheat_model.text.template import REASONING_FIELDS, Message
from preheat_model.text.traced import Traced, concat

# A template rewrites tags such as </think>, so the end of the text is found by a mark that is put after it.
_MARK = secrets.token_hex(16)
_NO_BLANKS = str.maketrans("", "", string.whitespace)


def continued_fields(message: Message) -> list[str]:
    """The text, or else the reasoning under each of its names. A blank message has none."""
    if message["content"].strip():
        return ["content"]
    return [field for field in REASONING_FIELDS if message.get(field, "").strip()]


def render_prefill(messages: list[Message], render: Callable[[list[Message]], Traced]) -> Traced:
    *history, last = messages
    fields = continued_fields(last)
    text = last[fields[0]]

    def render_up_to(prefill: str) -> str:
        rendered = render([*history, last | dict.fromkeys(fields, prefill + _MARK + " ")])
        end = rendered.rfind(_MARK)
        if end < 0:
            raise TemplateError("The last message cannot be continued: the model's chat template does not show it.")
        # As in transformers, blanks at the end go if the template trims them.
        is_trimmed = not rendered.startswith(_MARK + " ", end)
        if prefill and is_trimmed:
            return rendered[:end].rstrip()
        return rendered[:end]

    prompt = render_up_to(text)
    if _without_blanks(prompt).endswith(_without_blanks(text)):
        return concat([prompt])
    # Some templates cut the reasoning out of every message, also out of the one that is being written.
    return concat([render_up_to(""), text])


def _without_blanks(text: str) -> str:
    return text.translate(_NO_BLANKS)
