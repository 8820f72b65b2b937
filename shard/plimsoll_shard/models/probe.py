"""Runs each distinct layer before any weights are loaded, to see that its kernels work here.

A kernel that fails later, amid the large allocations, is easily taken for a lack of memory.

The layers have this rank's real shapes, which decide the kernels that are compiled and how much
shared memory they need. On a CPU it is enough that they run. A GPU's kernels are compiled on the
spot, for a card that they may never have met, so each is compared with its definition.

The probe's peak memory is below that of the loaded model: on a CPU it holds a subset of the layers,
and on a GPU one layer at a time, twice. That matters under gVisor, where a process's peak cannot be
reset.
"""

import gc
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import groupby

import torch

from plimsoll_shard.config import ShardConfig
from plimsoll_shard.distributed.group import Group
from plimsoll_shard.kernels.checking import CheckedKernels
from plimsoll_shard.kernels.comparison import ComparedKernels, Findings
from plimsoll_shard.kernels.elementwise import GatedMultiply, ScaledAdd
from plimsoll_shard.kernels.lora import AdapterRows, Lora
from plimsoll_shard.kernels.operation import Kernels
from plimsoll_shard.kernels.sampling import Sample
from plimsoll_shard.kernels.tolerance import tolerance_for
from plimsoll_shard.models.decoder import Decoder
from plimsoll_shard.models.fallback import modules
from plimsoll_shard.models.fallback.attention import FallbackAttention
from plimsoll_shard.models.probe_inputs import Inputs, shortest_steps, varied_steps
from plimsoll_shard.spec.adapters import RANK_BLOCK
from plimsoll_shard.spec.decoder import DecoderSpec, Residual, layer_scope
from plimsoll_shard.spec.fallback import FallbackExperts, FallbackModule, FallbackSpec
from plimsoll_shard.spec.layers.experts import Experts
from plimsoll_shard.spec.layers.mlp import Mlp
from plimsoll_shard.spec.model import ModelSpec
from plimsoll_shard.spec.partition import Rank
from plimsoll_shard.weights.constant import ConstantLoader
from plimsoll_shard.weights.loader import Loader
from plimsoll_shard.weights.random import RandomLoader

_VOCAB_SIZE_PER_RANK = 64


@torch.inference_mode()
def probe_kernels(
    create_kernels: Callable[[], Kernels], config: ShardConfig, device_name: str
) -> Findings | None:
    """Those of the model and of its draft model. None if the back end is not compared."""
    kernels, where = create_kernels(), f"{device_name} in {config.dtype}"
    findings = Findings() if kernels.is_compared else None
    models = [(config.spec, Rank(config.rank, config.shard_count))]
    if config.draft:
        models.append((config.draft.spec, Rank()))
    for spec, rank in models:
        if findings is None:
            _Probe(CheckedKernels(kernels, where), rank, config.dtype).run(spec)
        else:
            tolerance = tolerance_for(kernels.dtype, spec.options.kv_cache_dtype is not None)
            compared = ComparedKernels(create_kernels, where, findings, tolerance)
            _Probe(compared, rank, config.dtype).run(spec)
            compared.fail_partners()
    return findings


class _Probe:
    def __init__(self, kernels: CheckedKernels, rank: Rank, dtype: str) -> None:
        self._kernels, self._rank, self._dtype = kernels, rank, dtype
        self._compares = isinstance(kernels, ComparedKernels)
        steps = varied_steps if self._compares else shortest_steps
        self._inputs = Inputs(steps(kernels.max_rows), kernels.device)
        self._row_counts = self._inputs.row_counts if self._compares else [1]
        # A group that has not joined the other ranks skips the collectives.
        self._group = Group(kernels.device)

    def run(self, spec: ModelSpec) -> None:
        with self._kernels.check("The forward pass"):
            if isinstance(spec, FallbackSpec):
                self._run_fallback(spec)
            else:
                assert isinstance(spec, DecoderSpec)
                for blocks in self._distinct_blocks(spec):
                    self._run_decoder(spec, blocks)
                    # A decoder's stages refer back to it, so only the collector frees its weights.
                    gc.collect()
                if spec.adapters:
                    self._run_adapters(spec)
        with self._kernels.check("The sampler"):
            self._run_sampler(spec.vocab_size if self._compares else _VOCAB_SIZE_PER_RANK)

    def _distinct_blocks(self, spec: DecoderSpec) -> list[list[tuple[Residual, str]]]:
        """Those to load together. Each has the scope of a layer, by which its formats are found."""
        distinct: dict[object, tuple[Residual, str]] = {}
        for index, layer in enumerate(spec.layers):
            for block in layer:
                scope, parts = layer_scope(index), block.layer.with_sublayers()
                small = block._replace(layer=block.layer.for_probe())
                # With fewer experts, each token would take them all, whatever the routing did.
                keeps_experts = self._compares and any(isinstance(x, Experts) for x in parts)
                formats = tuple(spec.layer_formats(scope, each) for each in parts)
                distinct.setdefault((small, formats), (block if keeps_experts else small, scope))
        by_layer = groupby(distinct.values(), lambda each: self._compares and each[1])
        return [list(blocks) for _, blocks in by_layer]

    def _run_decoder(self, spec: DecoderSpec, blocks: list[tuple[Residual, str]]) -> None:
        kernels, rank, vocab_size = self._kernels, self._rank, self._vocab_size(spec)
        spec = replace(
            spec,
            adapters=(),
            vocab_size=vocab_size,
            vocabulary=replace(spec.vocabulary, vocab_size=vocab_size),
            prologue=spec.prologue and spec.prologue.for_probe(),
            layers=tuple((block,) for block, _ in blocks),
        )
        scopes = {layer_scope(index): scope for index, (_, scope) in enumerate(blocks)}
        decoder = Decoder(spec, rank, self._loader(spec, scopes), kernels, self._group)
        has_cache = any(block.layer.cache(rank, kernels.dtype.itemsize) for block, _ in blocks)
        layout = spec.page_layouts(rank.world_size, self._dtype)[rank.index] if has_cache else None
        for batch in self._inputs.batches(layout, rank.share(vocab_size)):
            hidden = decoder(batch)[: kernels.logit_rows]
            decoder.logits(hidden, torch.zeros(len(hidden), vocab_size, device=kernels.device))

    def _run_fallback(self, spec: FallbackSpec) -> None:
        spec, rank, inputs = (
            replace(spec, layers=(*dict.fromkeys(spec.layers),)),
            self._rank,
            self._inputs,
        )
        shared = modules.share(spec, rank, self._group, self._kernels, self._loader(spec, {}))
        # Each distinct module, with the name of one that is like it. Formats are found by that.
        distinct = {
            (module, *(spec.format_of(name, each) for each in module.weights(rank).values())): name
            for name, module in spec.modules.items()
        }
        for name in distinct.values():
            module = spec.modules[name]
            if isinstance(module, FallbackExperts) and not self._compares:
                module = replace(module, experts=module.per_token)
            self._run_module(module, modules.build(module, name, shared))
        if spec.vocabulary:
            small = replace(spec.vocabulary.spec, vocab_size=self._vocab_size(spec))
            vocabulary = modules.VocabularyModules(small, shared, None)
            for rows in self._row_counts:
                token_ids = inputs.integers(rank.share(small.vocab_size), rows)
                vocabulary.logits(vocabulary.embed(token_ids)[: self._kernels.logit_rows])
        attention = FallbackAttention(spec, shared)
        layout = spec.page_layouts(rank.world_size, self._dtype)[rank.index]
        for batch in inputs.batches(layout, range(1)):
            attention.begin_step(batch)
            for index, layer in enumerate(spec.layers):
                query, key, value = (
                    inputs.normal(1, heads, batch.rows, layer.head_size)
                    for heads in (layer.query_heads, layer.kv_heads, layer.kv_heads)
                )
                # Large scores would magnify the rounding of the queries.
                attention(index, query / (layer.scale * layer.head_size**0.5), key, value, batch)

    def _run_module(self, spec: FallbackModule, module: Callable[..., object]) -> None:
        for rows in self._row_counts:
            if isinstance(spec, FallbackExperts):
                weights, ids = self._inputs.normal(rows, spec.experts).topk(spec.per_token)
                module(self._inputs.normal(rows, spec.hidden_size), ids, weights.softmax(dim=1))
            else:
                module(self._inputs.normal(rows, spec.inputs.width))

    def _run_adapters(self, spec: DecoderSpec) -> None:
        """What adapters add to a model. Their own weights may change too little to be compared."""
        kernels, inputs = self._kernels, self._inputs
        width = spec.vocabulary.hidden_size if self._compares else RANK_BLOCK
        ranks = [max(x.padded_rank for x in each.modules.values()) for each in spec.adapters]
        ranks = sorted(set(ranks)) if self._compares else [RANK_BLOCK]
        lora = kernels.build(Lora, [inputs.lora_updates(width, rank) for rank in ranks])
        selected, convert = kernels.build(AdapterRows, len(ranks)), kernels.build(ScaledAdd, 1)
        # An adapted MLP applies its activation apart from its matmul.
        activations = {each.activation for each in spec.all_layers() if isinstance(each, Mlp)}
        multiplies = [kernels.build(GatedMultiply, each) for each in sorted(activations)]
        x_buffer = kernels.token_buffer(width, kernels.activation_dtype)
        for rows in self._row_counts:
            x = x_buffer[:rows]
            convert(inputs.normal(rows, width), None, x)
            # The first row has the last adapter, and some rows have none.
            selected(len(ranks) - torch.arange(rows, device=x.device).int() % (len(ranks) + 1))
            for dtype in torch.float32, kernels.output_dtype:
                lora(x, selected, out := inputs.normal(rows, 2 * width).to(dtype))
            for multiply in multiplies:
                multiply(out[:, :width], out[:, width:], x)

    def _run_sampler(self, vocab_size: int) -> None:
        logits, parameters, masks = self._inputs.sampling(vocab_size)
        token_ids = logits.new_zeros(len(logits), dtype=torch.int32)
        self._kernels.build(Sample)(logits, parameters, masks, token_ids)

    def _vocab_size(self, spec: ModelSpec) -> int:
        return min(spec.vocab_size, _VOCAB_SIZE_PER_RANK * self._rank.world_size)

    def _loader(self, spec: DecoderSpec | FallbackSpec, scopes: Mapping[str, str]) -> Loader:
        if self._compares:
            return RandomLoader(spec, self._kernels.dtype, scopes, self._kernels.device)
        return ConstantLoader(spec, self._kernels.dtype, scopes)
