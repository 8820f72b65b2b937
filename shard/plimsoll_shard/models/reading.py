"""From a model's folder to its spec. Importing this does not load torch."""

from pathlib import Path

from plimsoll_shard.spec.families import read_family
from plimsoll_shard.spec.model import ModelOptions, ModelSpec


def read_spec(folder: Path, options: ModelOptions | None = None) -> ModelSpec:
    """For a model of no family, this loads torch and transformers."""
    options = options or ModelOptions()
    if spec := read_family(folder, options):
        return spec
    from plimsoll_shard.models.fallback.tracing import trace

    return trace(folder, options)
