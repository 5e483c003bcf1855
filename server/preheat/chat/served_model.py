"""All that the API process knows of the model: its text side and its defaults."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from preheat.chat.lexicon import Lexicon
from preheat_model.checkpoint import Checkpoint
from preheat_model.errors import LoadError
from preheat_model.sampling.params import SamplingParams
from preheat_model.text.prompt import Conversation, PromptBuilder
from preheat_model.text.template import ChatTemplate, stored_template
from preheat_model.text.tokenizer import Tokenizer
from preheat_model.text.tools import CALL_CLOSING, CALL_OPENING


class Tags(NamedTuple):
    """The ids of a pair of markup tokens."""

    opening: int
    closing: int

    @classmethod
    def of(cls, tokenizer: Tokenizer, opening: str, closing: str) -> "Tags | None":
        first, second = tokenizer.control_id(opening), tokenizer.control_id(closing)
        return None if first is None or second is None else cls(first, second)


class ServedModel:
    def __init__(
        self,
        name: str,
        checkpoint: Checkpoint,
        *,
        vocab_size: int,
        template: str | None = None,
        template_variables: Mapping[str, Any] | None = None,
    ) -> None:
        self.name, self.vocab_size = name, vocab_size
        self.template_variables = dict(template_variables or {})
        self.tokenizer = tokenizer = Tokenizer(checkpoint)
        if tokenizer.size > vocab_size:
            raise LoadError(f"The tokenizer has {tokenizer.size} tokens, but the model knows only {vocab_size}.")
        template = template or stored_template(checkpoint)
        self.prompts = PromptBuilder(tokenizer, ChatTemplate(template, tokenizer.named_tokens))
        self.lexicon = Lexicon(checkpoint, tokenizer)
        self.think_tags = Tags.of(tokenizer, "<think>", "</think>")
        self.call_tags = Tags.of(tokenizer, CALL_OPENING, CALL_CLOSING)
        self.writes_bare_calls = self.prompts.tool_support.writes_bare_calls
        self.tokens_holding = lru_cache(256)(tokenizer.tokens_holding)
        self.sampling_defaults = SamplingParams.of_checkpoint(checkpoint.generation_config())
        # A base model that is given ChatML does not list the token that ends a turn.
        endings = [tokenizer.named_tokens.get("eos_token", ""), "<|im_end|>" if "<|im_end|>" in template else ""]
        ending_ids = {token_id for token_id in map(tokenizer.control_id, endings) if token_id is not None}
        self.stop_token_ids = checkpoint.stop_token_ids() | ending_ids

    def with_defaults(self, conversation: Conversation) -> Conversation:
        return replace(conversation, variables={**self.template_variables, **conversation.variables})
