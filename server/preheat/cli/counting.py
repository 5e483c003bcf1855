"""What texts and chat requests come to under a tokenizer."""

import contextlib
import json
from pathlib import Path
from typing import Any, NamedTuple

from preheat.api.body import parse_body
from preheat.api.openai.chat_request import ChatBody
from preheat.billing.prices import Prices, dollars
from preheat.errors import RequestError, SettingsError
from preheat.files import read_text_file, valid_text
from preheat_model.checkpoint import Checkpoint
from preheat_model.config import ARCHITECTURES
from preheat_model.errors import TemplateError
from preheat_model.text.prompt import Conversation, PromptBuilder, RawPrompt
from preheat_model.text.template import ChatTemplate, stored_template
from preheat_model.text.tokenizer import Tokenizer

Json = dict[str, Any]


class Sample(NamedTuple):
    name: str
    source: Conversation | RawPrompt

    @classmethod
    def of_text(cls, name: str, text: str) -> "Sample":
        return cls(name, RawPrompt(text, adds_opening=False, parses_controls=False))

    @classmethod
    def of_file(cls, file: Path) -> "Sample":
        """JSON with `messages`, or a list of messages, is a chat request. Anything else is text."""
        text, fields = read_text_file(Path("/dev/stdin") if file.name == "-" else file), None
        with contextlib.suppress(ValueError, RecursionError):
            fields = json.loads(text)
        if isinstance(fields, list) and fields and isinstance(fields[0], dict) and "role" in fields[0]:
            fields = {"messages": fields}
        if not (isinstance(fields, dict) and "messages" in fields):
            return cls.of_text(str(file), text)
        try:
            return cls(str(file), parse_body(json.dumps(fields).encode(), ChatBody).neutral("").prompts[0])
        except RequestError as error:
            raise SettingsError(f"{file}: {error}") from None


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


def samples_of(files: list[Path], texts: list[str]) -> list[Sample]:
    return [*map(Sample.of_file, files), *(Sample.of_text(text[:24], valid_text(text)) for text in texts)]


class TokenCounter:
    """Takes any model that has a tokenizer.json, also one that cannot be served."""

    def __init__(self, model: str, prices: Prices) -> None:
        self.model, self._prices, checkpoint = model, prices, Checkpoint.fetch_any(model)
        self._tokenizer, self._config = Tokenizer(checkpoint), checkpoint.read_json("config.json", required=False)
        self._prompts = PromptBuilder(
            self._tokenizer, ChatTemplate(stored_template(checkpoint), self._tokenizer.named_tokens)
        )

    def count(self, sample: Sample) -> Json:
        try:
            prompt = self._prompts.build(sample.source)
        except TemplateError as error:
            raise SettingsError(f"{sample.name} with {self.model}: {error}") from None
        num_tokens, by_source = len(prompt.token_ids), prompt.count_by_kind()
        is_chat, context = (
            isinstance(sample.source, Conversation),
            self._stated("max_position_embeddings", "n_positions"),
        )
        return {
            "model": self.model,
            "input": sample.name,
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
        rows, width = self._stated("vocab_size"), self._stated("hidden_size", "n_embd", "d_model", "dim")
        is_tied = self._config.get("tie_word_embeddings", self._config.get("model_type") not in ARCHITECTURES)
        parameters = rows and width and rows * width * (1 if is_tied else 2)
        return {
            "model": self.model,
            "tokens": self._tokenizer.size,
            "embedding_rows": rows,
            "width": width,
            "embedding_parameters": parameters,
        }

    def _stated(self, *names: str) -> int | None:
        return next((self._config[name] for name in names if name in self._config), None)
