"""All that the API process knows of the model: its text side and its defaults."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from preheat.chat.bans import FilterBuilder
from preheat.chat.formats.detection import detect_format
from preheat.chat.lexicon import Lexicon
from preheat_model.checkpoint import Checkpoint
from preheat_model.errors import LoadError, TemplateError
from preheat_model.sampling.params import SamplingParams
from preheat_model.text.prompt import PromptBuilder
from preheat_model.text.template_files import load_template
from preheat_model.text.tokenizer import Tokenizer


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
        self.name = name
        self.vocab_size = vocab_size
        self.tokenizer = tokenizer = Tokenizer(checkpoint)
        if tokenizer.size > vocab_size:
            raise LoadError(f"The tokenizer has {tokenizer.size} tokens, but the model knows only {vocab_size}.")
        chat_template = load_template(checkpoint, tokenizer.named_tokens, template)
        framing = [tokenizer.named_tokens.get(name) for name in ("bos_token", "eos_token")]
        for token in tokenizer.dropped_tokens:
            if token in framing or (token.startswith(("<", "[")) and chat_template.mentions(token)):
                raise LoadError(f"The model has no embedding for {token}, which its prompts need.")
        self.reply_format = detect_format(chat_template, tokenizer, template_variables)
        self.prompts = PromptBuilder(
            tokenizer, chat_template, default_variables=template_variables, adapter=self.reply_format
        )
        try:
            # A checkpoint's own template may be meant for single questions.
            self.prompts.template.check(with_history=template is not None)
        except TemplateError as error:
            raise LoadError(
                f"{str(error).rstrip('.')}. Give --chat-template a Jinja template that shows all of `messages`."
            ) from None
        self.lexicon = Lexicon(checkpoint, tokenizer)
        self.token_filters = FilterBuilder(tokenizer, vocab_size)
        self.tokens_holding = lru_cache(256)(tokenizer.tokens_holding)
        self.sampling_defaults = SamplingParams.of_checkpoint(checkpoint.generation_config())
        stop_token_ids = self.reply_format.stop_token_ids(checkpoint.stop_token_ids())
        self.stop_token_ids = frozenset(token_id for token_id in stop_token_ids if token_id < vocab_size)
