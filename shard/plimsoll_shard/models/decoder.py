"""The forward pass that all families share."""

from itertools import count

from torch import Tensor

from plimsoll_shard.distributed.group import Group
from plimsoll_shard.kernels.batch import Batch
from plimsoll_shard.kernels.norm import AddRmsNorm, RmsNorm
from plimsoll_shard.kernels.operation import Kernels, Stage
from plimsoll_shard.layers import attention, experts, mlp  # noqa: F401 (they register themselves)
from plimsoll_shard.layers.base import Layer, Resources, Shared
from plimsoll_shard.layers.rotary import Rotations
from plimsoll_shard.layers.vocabulary import VocabularyLayer
from plimsoll_shard.layers.workspace import Workspace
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
        self._shared = shared = Shared(rank, kernels, loader, workspace, rotations, cache_dtype)
        stream = Resources(spec.stream, "", shared)
        self._residual = stream.buffer("residual")
        self._input, self._output = stream.buffer("layer_input"), stream.buffer("layer_output")
        self._cache_indexes = count()

        self._vocabulary = VocabularyLayer(spec.vocabulary, shared, group)
        stages: list[Stage] = []
        for index, decoder_layer in enumerate(spec.layers):
            scope = layer_scope(index)
            for norm, layer, post_norm in decoder_layer:
                stages.append((self._add_and_norm if stages else self._first_norm)(norm, scope))
                stages.append(self._layer(layer, scope))
                if group.size > 1:
                    stages.append(lambda batch: group.all_reduce(self._output.tensor))
                if post_norm:
                    stages.append(self._post_norm(post_norm, scope))
        stages.append(self._add_and_norm(spec.final_norm, ""))
        self._run_stages = kernels.chain([self._embed, shared.rotations.compute, *stages])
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
        if spec.cache(self._shared.rank, self._kernels.dtype.itemsize) is None:
            return lambda batch: layer(x.tensor, batch, None, out.tensor)
        index = next(self._cache_indexes)
        return lambda batch: layer(x.tensor, batch, batch.caches[index], out.tensor)

    def _first_norm(self, spec: specs.RmsNorm, scope: str) -> Stage:
        norm = self._kernels.build(RmsNorm, self._norm_weight(spec, scope), spec.epsilon)
        return lambda batch: norm(self._residual.tensor, self._input.tensor)

    def _add_and_norm(self, spec: specs.RmsNorm, scope: str) -> Stage:
        norm = self._kernels.build(AddRmsNorm, self._norm_weight(spec, scope), spec.epsilon)
        return lambda batch: norm(self._residual.tensor, self._output.tensor, self._input.tensor)

    def _post_norm(self, spec: specs.RmsNorm, scope: str) -> Stage:
        norm = self._kernels.build(RmsNorm, self._norm_weight(spec, scope), spec.epsilon)
        return lambda batch: norm(self._output.tensor, self._output.tensor)

    def _norm_weight(self, spec: specs.RmsNorm, scope: str) -> Tensor:
        return Resources(spec, scope, self._shared).vector("weight")
