"""SmolLM3 writes as Hermes does. Its template shows only a message's text, so reasoning and calls are put there."""

from collections.abc import Sequence

from preheat.chat.formats.base import Clues
from preheat.chat.formats.hermes import Hermes
from preheat.chat.formats.parts.reasoning import ReasoningTags
from preheat_model.text.template import Message, Tool
from preheat_model.text.tools import calls_as_text


class SmolLM3(Hermes):
    reasoning = ReasoningTags("<think>", "</think>", lead="\n", before_closing="\n", is_verbatim=True)
    endings = (
        "<|im_start|>",
    )  # After reasoning that was cut short, it may begin the next turn without ending its own.

    @classmethod
    def is_used_by(cls, clues: Clues) -> bool:
        return clues.template.mentions("xml_tools") and clues.template.mentions("/no_think")

    def adapt_messages(self, messages: list[Message], tools: Sequence[Tool]) -> list[Message]:
        return [self.reasoning.put_into_text(message, gap="\n") for message in calls_as_text(messages)]
