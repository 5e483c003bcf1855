"""Picks the reader for a checkpoint's format."""

from preheat_model.checkpoint import Checkpoint
from preheat_model.gguf.checkpoint import GgufCheckpoint
from preheat_model.spec import ModelSpec
from preheat_model.weights.base import Weights
from preheat_model.weights.gguf import GgufWeights
from preheat_model.weights.stored import StoredWeights


def open_weights(checkpoint: Checkpoint, spec: ModelSpec) -> Weights:
    if isinstance(checkpoint, GgufCheckpoint):
        return GgufWeights(checkpoint, spec)
    return StoredWeights(checkpoint, spec)
