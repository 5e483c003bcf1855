"""Finds a model's reply format from its chat template."""

from collections.abc import Mapping
from typing import Any

from preheat.chat.formats.base import Clues, ReplyFormat
from preheat.chat.formats.gemma4 import Gemma4
from preheat.chat.formats.glimmer import Glimmer
from preheat.chat.formats.granite import Granite3
from preheat.chat.formats.harmony import Harmony
from preheat.chat.formats.hermes import Hermes
from preheat.chat.formats.llama3 import Llama3
from preheat.chat.formats.mistral import Mistral, MistralList
from preheat.chat.formats.phi import Phi4
from preheat.chat.formats.qwen_coder import QwenCoder
from preheat.chat.formats.smollm3 import SmolLM3
from preheat_model.text.fitting import FittedTemplate
from preheat_model.text.template import ChatTemplate
from preheat_model.text.tokenizer import Tokenizer

FORMATS: tuple[type[ReplyFormat], ...] = (
    Gemma4,
    Glimmer,
    Granite3,
    Harmony,
    Llama3,
    Mistral,
    MistralList,
    Phi4,
    QwenCoder,
    SmolLM3,
    Hermes,
)
"""The first that recognises a template is used. The last recognises all."""


def detect_format(template: ChatTemplate, tokenizer: Tokenizer, variables: Mapping[str, Any] | None) -> ReplyFormat:
    clues = Clues(template, FittedTemplate(template, variables or {}).render_probe_call())
    found = next(each for each in FORMATS if each.is_used_by(clues))
    return found(template, tokenizer)
