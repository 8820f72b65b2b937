"""The shape that all families share: an embedding, residual blocks, a norm and an output layer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from plimsoll_shard.spec.layers.base import LayerSpec
from plimsoll_shard.spec.layers.norm import RmsNorm
from plimsoll_shard.spec.layers.vocabulary import Vocabulary
from plimsoll_shard.spec.model import ModelSpec
from plimsoll_shard.spec.partition import Rank
from plimsoll_shard.spec.workspace import Buffer, Element


class Residual(NamedTuple):
    """x += post_norm(layer(norm(x)))"""

    norm: RmsNorm
    layer: LayerSpec
    post_norm: RmsNorm | None = None


# What checkpoints number as one layer: usually attention, and then an MLP.
DecoderLayer = tuple[Residual, ...]


class TensorNames(NamedTuple):
    """Where in a checkpoint the decoder is."""

    decoder: str = "model"  # holds `embed_tokens`, `layers` and `norm`
    head: str = "lm_head"


@dataclass(frozen=True)
class ResidualStream(LayerSpec):
    """The buffers that pass from one layer to the next."""

    hidden_size: int

    def workspace(self, rank: Rank) -> tuple[Buffer, ...]:
        return (
            Buffer("residual", self.hidden_size, Element.FLOAT32),
            Buffer("layer_input", self.hidden_size, Element.ACTIVATION),
            Buffer("layer_output", self.hidden_size, Element.OUTPUT),
        )


@dataclass(frozen=True, kw_only=True)
class DecoderSpec(ModelSpec):
    vocabulary: Vocabulary
    layers: tuple[DecoderLayer, ...]
    final_norm: RmsNorm
    # The naming schemes that checkpoints use. The first that matches the checkpoint applies.
    tensor_names: tuple[TensorNames, ...] = (TensorNames(),)
    # Tensors with these prefixes are not loaded, such as a vision tower's.
    skipped_tensors: tuple[str, ...] = ()

    @property
    def stream(self) -> ResidualStream:
        return ResidualStream(self.vocabulary.hidden_size)

    def all_layers(self) -> Sequence[LayerSpec]:
        parts = [part for layer in self.layers for block in layer for part in block if part]
        return [self.vocabulary, self.stream, *parts, self.final_norm]
