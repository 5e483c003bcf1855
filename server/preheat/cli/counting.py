"""What texts and requests come to under a tokenizer."""

from typing import Any

from preheat.billing.prices import dollars
from preheat.chat.formats.detection import detect_format
from preheat.cli.samples import Sample
from preheat.errors import SettingsError
from preheat.files import read_text_file
from preheat.startup.settings import Settings
from preheat_model.checkpoint import Checkpoint
from preheat_model.errors import TemplateError
from preheat_model.families.registry import all_families
from preheat_model.text.prompt import Conversation, PromptBuilder
from preheat_model.text.template_files import load_template
from preheat_model.text.tokenizer import Tokenizer

Json = dict[str, Any]

# One passage in two languages.
BUILT_IN_SAMPLES = [
    Sample.of_text(
        "English",
        "It rained all morning, so we stayed at home and made dumplings. My grandmother showed us how to fold them. "
        "In the afternoon the sun came out, and we walked to the library to return some books.",
    ),
    Sample.of_text(
        "Chinese",
        "下了一上午的雨，所以我们待在家里包饺子。奶奶教我们怎么包。下午太阳出来了，我们走路去图书馆还了几本书。",  # noqa: RUF001
    ),
]


class TokenCounter:
    """Takes any model that has a tokenizer.json, also one that cannot be served."""

    def __init__(self, model: str, settings: Settings) -> None:
        self.model = model
        self._prices = settings.read_prices()
        checkpoint = Checkpoint.fetch_any(model, revision=settings.revision if model == settings.model else None)
        self._config = checkpoint.read_json("config.json", required=False)
        self._tokenizer = Tokenizer(checkpoint)
        override = read_text_file(settings.chat_template) if settings.chat_template else None
        template = load_template(checkpoint, self._tokenizer.named_tokens, override)
        variables = settings.template_kwargs
        reply_format = detect_format(template, self._tokenizer, variables)
        self._prompts = PromptBuilder(self._tokenizer, template, default_variables=variables, adapter=reply_format)

    def count(self, sample: Sample) -> Json:
        try:
            prompt = self._prompts.build(sample.source)
        except TemplateError as error:
            raise SettingsError(f"{sample.name} with {self.model}: {error}") from None
        num_tokens = len(prompt.token_ids)
        by_source = prompt.count_by_kind()
        is_chat = isinstance(sample.source, Conversation)
        context = self._stated("max_position_embeddings", "n_positions")
        return {
            "model": self.model,
            "input": sample.name,
            "format": sample.format,
            "tokens": num_tokens,
            "unknown_tokens": sum(self._tokenizer.name_of(each) in ("<unk>", "[UNK]") for each in prompt.token_ids),
            "characters": len(prompt.text),
            "cost": dollars(num_tokens * self._prices.input),
            "cached_cost": dollars(num_tokens * self._prices.cached),
            "context_share": context and num_tokens / context,
            "template_share": by_source["template"] / num_tokens if is_chat else None,
            "breakdown": dict(by_source) if is_chat else None,
        }

    def vocabulary(self) -> Json:
        """A model that does not tie its embeddings has the table twice."""
        rows = self._stated("vocab_size")
        width = self._stated("hidden_size", "n_embd", "d_model", "dim")
        is_tied = self._config.get("tie_word_embeddings", self._is_tied_by_default())
        parameters = rows and width and rows * width * (1 if is_tied else 2)
        return {
            "model": self.model,
            "tokens": self._tokenizer.size,
            "embedding_rows": rows,
            "width": width,
            "embedding_parameters": parameters,
        }

    def _is_tied_by_default(self) -> bool:
        """A model of an unknown family is taken to tie its embeddings, as most older ones do."""
        family = all_families().get(str(self._config.get("model_type")))
        if family is None:
            return True
        return bool(family.defaults.get("tie_word_embeddings", False))

    def _stated(self, *names: str) -> int | None:
        return next((self._config[name] for name in names if name in self._config), None)
