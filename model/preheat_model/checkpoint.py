"""A model's files, in a folder or fetched from the Hugging Face hub."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from preheat_model.errors import LoadError, first_line
from preheat_model.families.registry import read_spec
from preheat_model.hub import HubRepository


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
        """Open the folder `model`, or else download the hub repository of that name.

        `before_download` gets its small files, and may refuse it before gigabytes of weights are fetched.
        """
        repository = HubRepository(model, revision)
        checkpoint = cls(_locate(repository, with_weights=False))
        read_spec(checkpoint.read_json("config.json"))
        if not with_weights:
            return checkpoint
        if not any(checkpoint.folder.glob("model*.safetensors")):
            before_download(checkpoint)
        return cls(_locate(repository, with_weights=True))

    @classmethod
    def fetch_any(cls, model: str, *, revision: str | None = None, with_weights: bool = False) -> "Checkpoint":
        """Like `fetch`, but it also opens a checkpoint that cannot be served."""
        return cls(_locate(HubRepository(model, revision), with_weights=with_weights))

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


def _locate(repository: HubRepository, *, with_weights: bool) -> Path:
    """A folder of the repository's name outranks the hub."""
    folder = Path(repository.name).expanduser()
    if folder.is_dir():
        return folder.resolve()
    if folder.is_absolute() or folder.exists() or repository.name.startswith("."):
        raise LoadError(f"Cannot load {repository.name}: there is no such folder.")
    return repository.download(with_weights=with_weights)
