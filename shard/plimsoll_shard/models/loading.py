"""From a folder to this rank's part of its model."""

from importlib import import_module
from pathlib import Path

from plimsoll_shard.group import Group
from plimsoll_shard.models.architecture import Architecture
from plimsoll_shard.models.decoder import Decoder
from plimsoll_shard.models.model import Model
from plimsoll_shard.models.parallel import Layers
from plimsoll_shard.ops.backend import Backend
from plimsoll_shard.weights.checkpoint import Checkpoint
from plimsoll_shard.weights.formats import refuse_quantized_tensors


def import_runtime(architecture: Architecture) -> None:
    """The code that `load_model` would import, so that it is not measured as weights."""
    if architecture.fallback:
        import_module("plimsoll_shard.models.fallback.model")
        import_module("transformers.modeling_utils")


def load_model(folder: Path, architecture: Architecture, backend: Backend, group: Group) -> Model:
    checkpoint = Checkpoint(folder, architecture.options.allows_pickles)
    if not architecture.quantized or architecture.quantized.name == "int8":
        refuse_quantized_tensors(checkpoint.tensors)
    if architecture.fallback:
        # Only here, since transformers takes seconds and much memory to import.
        from plimsoll_shard.models.fallback.model import FallbackModel

        return FallbackModel(folder, architecture, checkpoint, backend)
    model = Decoder(Layers(architecture, checkpoint, backend, group))
    checkpoint.check_all_used()
    return model
