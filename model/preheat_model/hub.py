"""Downloads a model from the Hugging Face hub, or finds the copy on disk when the hub does not answer."""

import logging
from pathlib import Path

from preheat_model.errors import LoadError, first_line

logger = logging.getLogger(__name__)

_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer*.json",
    "special_tokens_map.json",
    "chat_template.jinja",
]
# A copy that another program or version downloaded may lack these, and is still of use without the hub.
_RARE_FILES = ["chat_template.json", "additional_chat_templates/*.jinja"]
_WEIGHT_FILES = ["model*.safetensors", "model.safetensors.index.json"]
_SUBFOLDERS = ["tokenizer*/*", "model*/*"]  # A star also matches a slash.

_TIMEOUT_SECONDS = 30
_TIMEOUT_SECONDS_WITH_COPY = 3


class HubRepository:
    """`huggingface_hub` is slow to import, so only the methods that need it do so."""

    def __init__(self, name: str, revision: str | None) -> None:
        self.name = name
        self._revision = revision
        self._has_failed = False

    def download(self, *, with_weights: bool) -> Path:
        from huggingface_hub import HfApi
        from huggingface_hub.errors import OfflineModeIsEnabled

        patterns = _SMALL_FILES + _WEIGHT_FILES if with_weights else _SMALL_FILES
        copy = self._find_copy(patterns)
        if copy and self._has_failed:
            return copy
        try:
            # The download's own first request has no time limit, so ask first whether the hub answers.
            timeout = _TIMEOUT_SECONDS_WITH_COPY if copy else _TIMEOUT_SECONDS
            HfApi().model_info(self.name, revision=self._revision, timeout=timeout)
            return self._snapshot(patterns + _RARE_FILES, is_offline=False)
        except Exception as error:  # The hub's client raises HTTP, OS and validation errors with no common root.
            if not copy:
                raise LoadError(self._explain(error)) from None
            if not isinstance(error, OfflineModeIsEnabled):
                logger.warning("Using the copy of %s on disk. Hugging Face failed: %s", self.name, first_line(error))
            self._has_failed = True
            return copy

    def _find_copy(self, patterns: list[str]) -> Path | None:
        try:
            return self._snapshot(patterns, is_offline=True)
        except (OSError, ValueError):
            return None

    def _snapshot(self, patterns: list[str], *, is_offline: bool) -> Path:
        from huggingface_hub import snapshot_download

        folder = snapshot_download(
            self.name,
            revision=self._revision,
            allow_patterns=patterns,
            ignore_patterns=_SUBFOLDERS,
            local_files_only=is_offline,
        )
        return Path(folder)

    def _explain(self, error: Exception) -> str:
        from huggingface_hub.errors import GatedRepoError

        if isinstance(error, GatedRepoError):
            return (
                f"{self.name} is a gated model. Ask for access at https://huggingface.co/{self.name}, "
                "then set HF_TOKEN to a token of that account."
            )
        return (
            f"Cannot fetch {self.name} from Hugging Face ({first_line(error).rstrip('.')}). "
            "Check the name, the network, and HF_TOKEN if the model is private."
        )
