"""Downloads a model from the Hugging Face hub, or finds the copy on disk when the hub does not answer."""

import contextlib
import glob
import hashlib
import logging
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

from preheat_model.errors import LoadError, first_line
from preheat_model.gguf import names
from preheat_model.host import cache_folder

logger = logging.getLogger(__name__)

_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer*.json",
    "special_tokens_map.json",
    "chat_template.jinja",
]
# A copy that another program or version downloaded may lack these, and is still of use without the hub.
_RARE_FILES = ["chat_template.json", "additional_chat_templates/*.jinja", "hf_quant_config.json"]
_WEIGHT_FILES = ["model*.safetensors", "model.safetensors.index.json"]
_SUBFOLDERS = ["tokenizer*/*", "model*/*"]  # A star also matches a slash.

_TIMEOUT_SECONDS = 30
_TIMEOUT_SECONDS_WITH_COPY = 3
_FIRST_HEADER_BYTES = 1 << 20

Copy = TypeVar("Copy")


class GgufCopy(NamedTuple):
    first_file: Path
    is_whole: bool


class _Listing(NamedTuple):
    commit: str
    files: list[str]


class HubRepository:
    """`huggingface_hub` is slow to import, so only the methods that need it do so."""

    def __init__(self, name: str, revision: str | None) -> None:
        self.name = name
        self._revision = revision
        self._has_failed = False

    def download(self, *, with_weights: bool) -> Path:
        patterns = _SMALL_FILES + _WEIGHT_FILES if with_weights else _SMALL_FILES

        def fetch(listing: _Listing) -> Path:
            wanted = (".safetensors",) if with_weights else (".safetensors", "tokenizer.json")
            models = names.models_among(listing.files)
            if models and not any(name.endswith(wanted) for name in listing.files):
                raise LoadError(names.ask_for_tag(models, self.name))
            return self._snapshot(patterns + _RARE_FILES, is_offline=False)

        return self._fetch_or(self._find_copy(patterns), fetch)

    def download_gguf(self, tag: str, *, with_weights: bool) -> GgufCopy:
        """Only the files of that tag. Without the weights, the start of the first is enough."""
        from huggingface_hub import try_to_load_from_cache

        def fetch(listing: _Listing) -> GgufCopy:
            parts = names.parts_of(names.choose(listing.files, tag, self.name))
            if missing := [part for part in parts if part not in listing.files]:
                raise LoadError(f"{self.name} lacks {missing[0]}, which is a part of that model.")
            is_cached = all(
                isinstance(try_to_load_from_cache(self.name, each, revision=listing.commit), str) for each in parts
            )
            if with_weights or is_cached:
                return GgufCopy(self._snapshot(list(map(glob.escape, parts)), is_offline=False) / parts[0], True)
            return GgufCopy(self._download_header(parts[0], listing.commit), False)

        return self._fetch_or(self._find_gguf_copy(tag, with_weights=with_weights), fetch)

    def _fetch_or(self, copy: Copy | None, fetch: Callable[[_Listing], Copy]) -> Copy:
        from huggingface_hub import HfApi
        from huggingface_hub.errors import OfflineModeIsEnabled

        if copy and self._has_failed:
            return copy
        try:
            # The download's own first request has no time limit, so ask first whether the hub answers.
            timeout = _TIMEOUT_SECONDS_WITH_COPY if copy else _TIMEOUT_SECONDS
            info = HfApi().model_info(self.name, revision=self._revision, timeout=timeout)
            return fetch(_Listing(str(info.sha), [file.rfilename for file in info.siblings or ()]))
        except LoadError:
            raise
        except Exception as error:  # The hub's client raises HTTP, OS and validation errors with no common root.
            if not copy:
                raise LoadError(self._explain(error)) from None
            if not isinstance(error, OfflineModeIsEnabled):
                logger.warning("Using the copy of %s on disk. Hugging Face failed: %s", self.name, first_line(error))
            self._has_failed = True
            return copy

    def _find_gguf_copy(self, tag: str, *, with_weights: bool) -> GgufCopy | None:
        folders = [self._find_copy([])]
        if not with_weights:
            folders += sorted(self._header_folder.glob("*"), key=lambda folder: -folder.stat().st_mtime)
        for folder in filter(None, folders):
            files = [str(file.relative_to(folder)) for file in folder.rglob("*")]
            with contextlib.suppress(LoadError):
                first = names.choose(files, tag, self.name)
                is_whole = folder == folders[0]
                if not is_whole or set(files).issuperset(names.parts_of(first)):
                    return GgufCopy(folder / first, is_whole)
        return None

    @property
    def _header_folder(self) -> Path:
        """It has a folder for each commit."""
        return cache_folder() / "gguf-headers" / hashlib.sha256(f"{self.name} {self._revision}".encode()).hexdigest()

    def _download_header(self, name: str, commit: str) -> Path:
        """A header does not state its length, so this tries to read it each time that the download has doubled."""
        from huggingface_hub import get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

        from preheat_model.gguf.header import has_whole_header

        file = self._header_folder / commit / name
        if not file.resolve().is_relative_to(self._header_folder.resolve()):
            raise LoadError(f"{self.name} has a file with the impossible name {name!r}.")
        if file.exists():
            return file
        file.parent.mkdir(parents=True, exist_ok=True)
        url = hf_hub_url(self.name, name, revision=commit)
        request = get_session().stream(
            "GET", url, headers=build_hf_headers(), timeout=_TIMEOUT_SECONDS, follow_redirects=True
        )
        with request as response, tempfile.TemporaryDirectory(dir=file.parent.parent) as folder:
            hf_raise_for_status(response)
            partial = Path(folder) / "partial"
            next_try = _FIRST_HEADER_BYTES
            with partial.open("wb", buffering=0) as content:
                for chunk in response.iter_bytes(_FIRST_HEADER_BYTES):
                    content.write(chunk)
                    if content.tell() >= next_try:
                        if has_whole_header(partial):
                            break
                        next_try *= 2
            return partial.replace(file)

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
            ignore_patterns=None if all(map(names.is_gguf, patterns)) else _SUBFOLDERS,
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
