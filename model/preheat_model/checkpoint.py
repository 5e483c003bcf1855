"""A model's files: in a folder, in GGUF files, or fetched from the Hugging Face hub."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from preheat_model.errors import LoadError, first_line
from preheat_model.families.registry import read_spec
from preheat_model.gguf import names
from preheat_model.hub import HubRepository
from preheat_model.packing import Packing, read_packing


@dataclass(frozen=True)
class Checkpoint:
    folder: Path

    @classmethod
    def fetch(
        cls,
        model: str,
        *,
        revision: str | None = None,
        with_weights: bool = True,
        before_download: Callable[["Checkpoint"], None] = lambda _: None,
    ) -> "Checkpoint":
        """Open the folder or GGUF file `model`, or else download it from the hub. `name:Q4_K_M` picks a GGUF model.

        `before_download` gets its small files, and may refuse it before gigabytes of weights are fetched.
        """
        location = _Location(model, revision)
        checkpoint = location.open(with_weights=False)
        checkpoint.require_supported()
        if not with_weights:
            return checkpoint
        if not checkpoint.has_weights:
            before_download(checkpoint)
        whole = location.open(with_weights=True)
        if whole == checkpoint:
            return checkpoint
        whole.require_supported()
        return whole

    @classmethod
    def fetch_any(cls, model: str, *, revision: str | None = None, with_weights: bool = False) -> "Checkpoint":
        """Like `fetch`, but it also opens a checkpoint that cannot be served."""
        return _Location(model, revision).open(with_weights=with_weights)

    @property
    def has_weights(self) -> bool:
        return any(self.folder.glob("model*.safetensors"))

    def require_supported(self) -> None:
        read_spec(self.read_json("config.json"))
        self.packing()

    def packing(self) -> Packing:
        return read_packing(self.read_json("config.json"), self.read_json("hf_quant_config.json", required=False))

    def read_text(self, name: str) -> str:
        try:
            return (self.folder / name).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise LoadError(f"Cannot read the model's {name}: {first_line(error)}") from None

    def read_json(self, name: str, *, required: bool = True) -> dict[str, Any]:
        if not required and not self.has(name):
            return {}
        try:
            return dict(json.loads(self.read_text(name)))
        except (ValueError, TypeError) as error:
            raise LoadError(f"{self.folder / name} is not a JSON object: {error}") from None

    def place_of(self, name: str) -> str:
        """Where that file's content comes from, for a message."""
        return f"the model's {name}"

    def has(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def weight_files(self) -> list[Path]:
        if self.has("model.safetensors"):
            return [self.folder / "model.safetensors"]
        if not self.has("model.safetensors.index.json"):
            raise LoadError(f"{self.folder} has no model.safetensors and no model.safetensors.index.json.")
        shards = self.read_json("model.safetensors.index.json").get("weight_map", {}).values()
        return [self.folder / shard for shard in sorted(set(shards))]

    def generation_config(self) -> dict[str, Any]:
        return self.read_json("generation_config.json", required=False)

    def stop_token_ids(self) -> frozenset[int]:
        config = self.read_json("config.json")
        sources = (self.generation_config(), config, config.get("text_config") or {})
        stated = [source.get("eos_token_id") for source in sources]
        lists = [ids if isinstance(ids, list) else [ids] for ids in stated if ids is not None]
        return frozenset(token_id for ids in lists for token_id in ids)


class _Location:
    """What a user's name for a model stands for. A file or a folder of that name outranks the hub."""

    def __init__(self, model: str, revision: str | None) -> None:
        self._name, self._tag = names.split_tag(model)
        self._repository = HubRepository(self._name, revision)

    def open(self, *, with_weights: bool) -> Checkpoint:
        path = Path(self._name).expanduser()
        if path.is_dir():
            return self._open_folder(path.resolve())
        if path.is_file() and not self._tag:
            return _open_gguf(path)
        if names.is_gguf(self._name) and not self._tag:
            raise LoadError(f"Cannot load {self._name}: there is no such file. For one on the hub, use owner/repo:TAG.")
        if path.is_absolute() or path.exists() or self._name.startswith("."):
            raise LoadError(f"Cannot load {self._name}: there is no such folder.")
        if self._tag:
            return _open_gguf(*self._repository.download_gguf(self._tag, with_weights=with_weights))
        return Checkpoint(self._repository.download(with_weights=with_weights))

    def _open_folder(self, folder: Path) -> Checkpoint:
        checkpoint = Checkpoint(folder)
        if self._tag:
            files = [*folder.glob("*"), *folder.glob("*/*")]  # Large models keep each tag's parts in a folder.
        elif checkpoint.has_weights or checkpoint.has("tokenizer.json"):
            return checkpoint
        else:
            files = list(folder.glob("*"))
        relative = [str(file.relative_to(folder)) for file in files]
        if self._tag or names.models_among(relative):
            return _open_gguf(folder / names.choose(relative, self._tag, self._name))
        return checkpoint


def _open_gguf(file: Path, is_whole: bool = True) -> Checkpoint:
    from preheat_model.gguf.checkpoint import GgufCheckpoint  # It builds on this module.

    return GgufCheckpoint(file.parent.resolve(), names.parts_of(file.name)[0], is_whole)
