"""A GGUF model as a checkpoint: it gives the JSON files that it was converted from, so their readers serve it too."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from preheat_model.checkpoint import Checkpoint
from preheat_model.errors import LoadError, first_line
from preheat_model.families.base import Gguf
from preheat_model.families.registry import read_spec
from preheat_model.gguf.config import common_fields, family_of, read_config
from preheat_model.gguf.header import Header, StoredTensor, read_header
from preheat_model.gguf.names import parts_of
from preheat_model.gguf.tokenizer import Vocabulary

_FILES = ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json")
_SAMPLING_KEYS = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
}


@dataclass(frozen=True)
class GgufCheckpoint(Checkpoint):
    name: str
    """Of the model's first file. It may be a link into the hub's cache, where its other parts cannot be found."""
    is_whole: bool = True
    """If not, the file may end after its header, and the other parts of a split model are not read."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process reads the header again, which is quicker than waiting to hand it over."""
        return type(self), (self.folder, self.name, self.is_whole)

    @property
    def has_weights(self) -> bool:
        return self.is_whole

    @property
    def metadata(self) -> dict[str, Any]:
        return self._headers[0].metadata

    @cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        tensors: dict[str, StoredTensor] = {}
        for tensor in (tensor for header in self._headers for tensor in header.tensors):
            if tensors.setdefault(tensor.name, tensor) is not tensor:
                raise LoadError(f"{tensor.file} is damaged: the model has two tensors named {tensor.name}.")
        return tensors

    def place_of(self, name: str) -> str:
        return f"the {name.removesuffix('.json')} in {self.folder / self.name}"

    def has(self, name: str) -> bool:
        return name in _FILES

    def read_text(self, name: str) -> str:
        return json.dumps(self.read_json(name), ensure_ascii=False)

    def read_json(self, name: str, *, required: bool = True) -> dict[str, Any]:
        metadata = self.metadata
        with self._naming_the_file():
            match name:
                case "config.json" if required:
                    return read_config(metadata, self.tensors, has_data=self.is_whole)
                case "config.json":  # Whoever can do without it only wants sizes, which any architecture has.
                    return common_fields(metadata, self.tensors)
                case "generation_config.json":
                    stated = {field: metadata[key] for field, key in _SAMPLING_KEYS.items() if key in metadata}
                    return stated | {"eos_token_id": self._vocabulary.stop_token_ids()}
                case "tokenizer.json":
                    strips_right = bool(self._format and self._format.controls_strip_right)
                    return self._vocabulary.definition(controls_strip_right=strips_right)
                case "tokenizer_config.json":
                    return self._vocabulary.settings()
        if required:
            raise LoadError(f"A GGUF file has no {name}.")
        return {}

    def weight_files(self) -> list[Path]:
        return [self.folder / name for name in parts_of(self.name)]

    def require_supported(self) -> None:
        config = self.read_json("config.json")
        with self._naming_the_file():
            if read_spec(config).has_experts != bool(config.get("num_local_experts")):
                raise LoadError(
                    f"The architecture {self.metadata['general.architecture']} with experts is not supported."
                )
        self.read_json("tokenizer_config.json")
        self.require_whole()

    def require_whole(self) -> None:
        """Each tensor must have a type that can be read, and a place of its own in its file."""
        for tensor in {tensor.type_id: tensor for tensor in self.tensors.values()}.values():
            tensor.require_supported()
        for header in self._headers if self.is_whole else ():
            end = 0
            for tensor in sorted(header.tensors, key=lambda each: each.start):
                if tensor.start < end:
                    raise LoadError(f"{tensor.file} is damaged: {tensor.name} overlaps the tensor before it.")
                end = tensor.start + tensor.num_bytes
                tensor.require_in_file()

    @cached_property
    def _headers(self) -> list[Header]:
        files = self.weight_files()
        if not self.is_whole:
            return [read_header(files[0])]
        headers = list(map(read_header, files))
        for index, (file, header) in enumerate(zip(files, headers, strict=True)):
            number = header.metadata.get("split.no", 0)
            count = header.metadata.get("split.count") or 1
            if (number, count) != (index, len(files)):
                ending = f"-{number + 1:05}-of-{count:05}.gguf"
                raise LoadError(f"{file} is part {number + 1} of {count} of a model, so its name must end in {ending}.")
        return headers

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self.metadata)

    @property
    def _format(self) -> Gguf | None:
        """None for an architecture that cannot be served, whose tokens can still be counted."""
        try:
            return family_of(self.metadata).gguf
        except LoadError:
            return None

    @contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        file = self.folder / self.name
        try:
            yield
        except LoadError as error:
            if str(self.folder) in str(error):
                raise
            raise LoadError(f"Cannot load {file}: {str(error).replace('config.json', 'Its metadata')}") from None
        except KeyError as error:
            raise LoadError(f"Cannot load {file}: its metadata has no {error}.") from None
        except (TypeError, ValueError, AttributeError, LookupError, ArithmeticError) as error:
            raise LoadError(f"Cannot load {file}: its metadata is damaged ({first_line(error)}).") from None
