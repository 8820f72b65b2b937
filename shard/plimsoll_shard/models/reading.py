"""From a model's folder to its spec. Importing this does not load torch."""

from pathlib import Path

from plimsoll_shard.spec.config_file import CONFIG_FILE, read_json
from plimsoll_shard.spec.families import read_family
from plimsoll_shard.spec.model import ModelOptions, ModelSpec
from plimsoll_shard.spec.quant_methods import read_quantization


def read_spec(folder: Path, options: ModelOptions | None = None) -> ModelSpec:
    """For a model of no family, this loads torch and transformers."""
    options = options or ModelOptions()
    if spec := read_family(folder, options):
        return spec
    from plimsoll_shard.models.fallback.tracing import trace

    quantization = read_quantization(folder, read_json(folder / CONFIG_FILE), options.quantize)
    return trace(folder, options, quantization)
