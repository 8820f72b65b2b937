"""From a folder to this rank's part of its model."""

from importlib import import_module
from pathlib import Path

from plimsoll_shard.distributed.group import Group
from plimsoll_shard.kernels.backend import Backend
from plimsoll_shard.models.decoder import Decoder
from plimsoll_shard.models.model import Model
from plimsoll_shard.models.parallel import Layers
from plimsoll_shard.spec.model import ModelSpec
from plimsoll_shard.spec.quantization import refuse_quantized_tensors
from plimsoll_shard.weights.checkpoint import Checkpoint


def import_runtime(spec: ModelSpec) -> None:
    """The code that `load_model` would import, so that it is not measured as weights."""
    if spec.fallback:
        import_module("plimsoll_shard.models.fallback.model")
        import_module("transformers.modeling_utils")


def load_model(folder: Path, spec: ModelSpec, backend: Backend, group: Group) -> Model:
    checkpoint = Checkpoint(folder, spec.options.allows_pickles)
    if not spec.quantized or spec.quantized.name == "int8":
        refuse_quantized_tensors(checkpoint.tensors)
    if spec.fallback:
        # Only here, since transformers takes seconds and much memory to import.
        from plimsoll_shard.models.fallback.model import FallbackModel

        return FallbackModel(folder, spec, checkpoint, backend)
    model = Decoder(Layers(spec, checkpoint, backend, group))
    checkpoint.check_all_used()
    return model
