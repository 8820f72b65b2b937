"""The forward pass that all families share."""

from itertools import count

from torch import Tensor

from plimsoll_shard.distributed.group import Group
from plimsoll_shard.kernels.batch import Batch
from plimsoll_shard.kernels.elementwise import ScaledAdd
from plimsoll_shard.kernels.norm import AddRmsNorm
from plimsoll_shard.kernels.operation import Kernels, Stage
from plimsoll_shard.layers import (  # noqa: F401 (they register themselves)
    attention,
    experts,
    latent_attention,
    mlp,
    per_layer_embedding,
    recurrent,
)
from plimsoll_shard.layers.base import Layer, Resources, Shared
from plimsoll_shard.layers.rotary import Rotations
from plimsoll_shard.layers.vocabulary import VocabularyLayer
from plimsoll_shard.layers.workspace import Rows, Workspace
from plimsoll_shard.spec.decoder import DecoderSpec, layer_scope
from plimsoll_shard.spec.layers import norm as specs
from plimsoll_shard.spec.layers.base import LayerSpec
from plimsoll_shard.spec.partition import Rank
from plimsoll_shard.weights.loader import Loader


class Decoder:
    """The forward pass, as a list of stages such as a norm, a layer or an all-reduce.

    The stages work on three buffers: the residual stream, a layer's input and a layer's output. A
    layer's output is added to the residual stream by the next norm (a fused add and RMS norm).
    """

    def __init__(
        self, spec: DecoderSpec, rank: Rank, loader: Loader, kernels: Kernels, group: Group
    ) -> None:
        self._kernels, self._group = kernels, group
        self._workspace = workspace = Workspace(kernels)
        rotations, cache_dtype = Rotations(kernels, workspace), spec.options.kv_cache_dtype
        self._shared = shared = Shared(
            rank, group, kernels, loader, workspace, rotations, cache_dtype
        )
        stream = Resources(spec.stream, "", shared)
        self._residual = stream.buffer("residual")
        self._input, self._output = stream.buffer("layer_input"), stream.buffer("layer_output")
        # Where in a batch's caches each decoder layer's is, by its scope.
        self._cache_indexes, self._next_cache_index = dict[str, int](), count()

        self._vocabulary = VocabularyLayer(spec.vocabulary, shared)
        stages: list[Stage] = [self._embed, rotations.compute]
        if spec.prologue:
            stages.append(self._layer(spec.prologue, ""))
        blocks = [(layer_scope(index), x) for index, layer in enumerate(spec.layers) for x in layer]
        for index, (scope, (norm, layer, post_norm, scalar)) in enumerate(blocks):
            stages += self._layer_input(norm, scope, is_first=index == 0)
            stages.append(self._layer(layer, scope))
            if group.size > 1 and layer.needs_all_reduce:
                stages.append(lambda batch: group.all_reduce(self._output.tensor))
            if post_norm:
                stages.append(self._norm(post_norm, scope, self._output, self._output))
            factor = float(Resources(scalar, scope, shared).vector("value")) if scalar else 1
            stages += self._scale(self._residual, factor)
            stages += self._scale(self._output, factor * spec.residual_multiplier)
        stages += self._layer_input(spec.final_norm, "")
        self._run_stages = kernels.chain(stages)
        self.is_capturable = kernels.is_capturable

    def __call__(self, batch: Batch) -> Tensor:
        self._workspace.begin_step(batch.rows)
        self._kernels.plan_step(batch)
        self._run_stages(batch)
        return self._input.tensor

    def logits(self, hidden: Tensor, out: Tensor) -> None:
        self._vocabulary.logits(hidden, out)

    def _embed(self, batch: Batch) -> None:
        self._vocabulary.embed(batch.token_ids, self._residual.tensor)

    def _layer(self, spec: LayerSpec, scope: str) -> Stage:
        layer = Layer.build(spec, Resources(spec, scope, self._shared))
        x, out = self._input, self._output
        if spec.cache_source is not None:
            index = self._cache_indexes[layer_scope(spec.cache_source)]
        elif spec.cache(self._shared.rank, self._kernels.dtype.itemsize):
            index = self._cache_indexes[scope] = next(self._next_cache_index)
        else:
            return lambda batch: layer(x.tensor, batch, None, out.tensor)
        return lambda batch: layer(x.tensor, batch, batch.caches[index], out.tensor)

    def _layer_input(
        self, norm: specs.RmsNorm | None, scope: str, is_first: bool = False
    ) -> list[Stage]:
        """Add the last layer's output to the residual stream, and normalise that for the next."""
        build, residual, last, out = self._kernels.build, self._residual, self._output, self._input
        if norm is None:
            add = build(ScaledAdd, 1)
            stages: list[Stage] = [
                lambda batch: add(last.tensor, residual.tensor, residual.tensor),
                lambda batch: add(residual.tensor, None, out.tensor),
            ]
            return stages[is_first:]
        if is_first:
            return [self._norm(norm, scope, residual, out)]
        weight = Resources(norm, scope, self._shared).vector("weight") * norm.gain
        add_and_norm = build(AddRmsNorm, weight, norm.epsilon)
        return [lambda batch: add_and_norm(residual.tensor, last.tensor, out.tensor)]

    def _norm(self, spec: specs.RmsNorm, scope: str, x: Rows, out: Rows) -> Stage:
        norm = Resources(spec, scope, self._shared).norm(spec)
        return lambda batch: norm(x.tensor, out.tensor)

    def _scale(self, x: Rows, factor: float) -> list[Stage]:
        if factor == 1:
            return []
        scale = self._kernels.build(ScaledAdd, factor)
        return [lambda batch: scale(x.tensor, None, x.tensor)]
