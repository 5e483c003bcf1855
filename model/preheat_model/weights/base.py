"""What the decoder asks of a source of weights."""

from typing import NamedTuple, Protocol

from torch import Tensor

from preheat_model.quantized import Weight


class Role(NamedTuple):
    """One of the decoder's tensors, by the name that the families' sources give it."""

    name: str
    layer: int | None = None
    expert: int | None = None
    is_bias: bool = False


class StoredFormat(NamedTuple):
    name: str
    code_bits: int
    scale_bits: float
    """Those of scales and offsets, for each weight."""


class Share(NamedTuple):
    """Some of a model's weights."""

    num_weights: int
    format: StoredFormat | None = None
    """None for floats."""


class Weights(Protocol):
    @property
    def has_head(self) -> bool:
        """Whether a head is stored apart from the embedding."""

    def read(self, role: Role, *shape: int) -> Tensor:
        """As floats."""

    def read_matrix(self, role: Role, outputs: int, inputs: int) -> Weight:
        """In the format in which it is stored."""

    def require_all_read(self) -> None:
        """A layer's tensor that nothing has read means that the model computes something that we do not."""

    def digest(self) -> bytes:
        """Changes whenever any weight does."""
