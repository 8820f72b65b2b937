"""Tensor parallelism: which weights split by output, which by input, and where results are summed.

A model asks `Layers` for its parts by name, and gets this rank's slice of each.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from plimsoll_proto.errors import StartError
from plimsoll_shard.config import LOGIT_ROWS
from plimsoll_shard.distributed.group import Group
from plimsoll_shard.kernels.backend import (
    Attention,
    Backend,
    Expert,
    Experts,
    HeadNorms,
    Heads,
    Projection,
    Routing,
    Stack,
    Transform,
    Vocabulary,
)
from plimsoll_shard.models.rotary import Rotary
from plimsoll_shard.spec.families import Mixture
from plimsoll_shard.spec.model import ModelSpec
from plimsoll_shard.spec.partition import partition
from plimsoll_shard.weights.checkpoint import Checkpoint
from plimsoll_shard.weights.linear import Linears
from plimsoll_shard.weights.matrix import Matrix, Part, stack


class Layers:
    def __init__(
        self, model: ModelSpec, checkpoint: Checkpoint, backend: Backend, group: Group
    ) -> None:
        self.model = model
        self._checkpoint = checkpoint
        self._linears = Linears(checkpoint, model.quantized, bool(model.options.quantize))
        self._backend = backend
        self._group = group
        self._own = partition(model, group.size, group.rank)
        self._needs_sums = group.size > 1 and not backend.sums_across_ranks

    def record(self, layers: Stack) -> Stack:
        """A back end may replay its own operations, but knows nothing of sums made here."""
        return layers if self._needs_sums else self._backend.record(layers)

    def norm(self, name: str) -> Transform:
        weight = self._checkpoint.vector(f"{name}.weight", self.model.hidden_size)
        return self._backend.rms_norm(weight, self.model.norm_epsilon)

    def rotary(self) -> Rotary:
        assert self.model.rope
        return Rotary(self.model.rope, self.model.head_size, self._backend.device)

    def qkv(self, name: str) -> Transform:
        model, own, matrices = self.model, self._own, []
        queries, kv = model.query_heads, model.kv_heads
        for letter, first, count, heads in (
            ("q", 0, queries, own.query_heads),
            ("k", queries, kv, own.kv_heads),
            ("v", queries + kv, kv, own.kv_heads),
        ):
            tensor = model.fused_qkv or f"{letter}_proj"
            if model.fused_qkv:
                count, heads = queries + 2 * kv, _shifted(heads, first)
            part = self._by_output(count * model.head_size, self._channels(heads))
            matrices.append(self._linears.matrix(f"{name}.{tensor}", part, model.qkv_bias))
        _check_grouped_alike(name, *matrices)
        return self._backend.linear(stack(matrices))

    def attention(self, name: str, window: int) -> Attention:
        own, size, norms = self._own, self.model.head_size, None
        if self.model.head_norms:
            query, key = (self._checkpoint.vector(f"{name}.{x}_norm.weight", size) for x in "qk")
            norms = HeadNorms(query, key, self.model.norm_epsilon)
        heads = Heads(len(own.query_heads), len(own.kv_heads), size, size**-0.5, window)
        return self._backend.attention(heads, norms)

    def attention_output(self, name: str) -> Projection:
        model, own = self.model, self._channels(self._own.query_heads)
        return self._projection(name, model.query_heads * model.head_size, own, model.output_bias)

    def gate_up(self, gate: str, up: str) -> Transform:
        part = self._by_output(self.model.intermediate_size, self._own.intermediate)
        matrices = [self._linears.matrix(name, part, self.model.mlp_bias) for name in (gate, up)]
        _check_grouped_alike(f"{gate} and {up}", *matrices)
        return self._backend.gated_linear(*matrices)

    def down(self, name: str) -> Projection:
        size, has_bias = self.model.intermediate_size, self.model.mlp_bias
        return self._projection(name, size, self._own.intermediate, has_bias)

    def experts(self, layer: str, mixture: Mixture) -> Experts:
        """Every rank has a slice of every expert, so no routing can load one more than another."""
        old_name, count = f"{layer}.block_sparse_moe", mixture.experts
        name = old_name if f"{old_name}.gate" in self._linears else f"{layer}.mlp"
        router = self._linears.floats(f"{name}.gate", self._by_output(count, range(count)))
        experts = [self._expert(f"{name}.experts", mixture, index) for index in range(count)]
        if len({matrix.quantization is None for expert in experts for matrix in expert}) > 1:
            raise StartError(f"Only some of {name}.experts are quantized. All or none must be.")
        routing = Routing(router, mixture.per_token, mixture.normalises)
        local = self._backend.experts(routing, experts)
        return _Summed(local, self._group) if self._needs_sums else local

    def vocabulary(self, embedding: str, head: str) -> tuple[Vocabulary, Vocabulary]:
        """The embedding and the output layer. A tied checkpoint may hold either one, or both."""
        names, size = [embedding, head], self.model.vocab_size
        if self.model.tied_embeddings:
            present = [name for name in names if name in self._linears]
            whole = self._by_output(size, range(size))
            # Like transformers, keep both where they differ, whatever the configuration says.
            if len(present) < 2 or _same(*(self._linears.floats(name, whole) for name in names)):
                shared = self._vocabulary((present or names)[0])
                return shared, shared
        return self._vocabulary(embedding), self._vocabulary(head)

    def _vocabulary(self, name: str) -> Vocabulary:
        part = self._by_output(self.model.vocab_size, self._own.vocabulary)
        local = self._backend.vocabulary(self._linears.floats(name, part))
        if self._group.size == 1:
            return local
        return _SplitVocabulary(local, self.model, self._group, self._backend.device)

    def _expert(self, name: str, mixture: Mixture, index: int) -> Expert:
        linears, size, own = self._linears, mixture.intermediate_size, self._own.expert_intermediate
        down = self._by_input(size, own)
        if f"{name}.gate_up_proj" in self._checkpoint:
            gate, up = (self._by_output(2 * size, _shifted(own, first)) for first in (0, size))
            return Expert(
                linears.one_of(f"{name}.gate_up_proj", mixture.experts, index, gate),
                linears.one_of(f"{name}.gate_up_proj", mixture.experts, index, up),
                linears.one_of(f"{name}.down_proj", mixture.experts, index, down),
            )
        name, gate = f"{name}.{index}", self._by_output(size, own)
        is_numbered = f"{name}.w1" in linears
        tensors = ("w1", "w3", "w2") if is_numbered else ("gate_proj", "up_proj", "down_proj")
        parts = zip(tensors, (gate, gate, down), strict=True)
        expert = Expert(*(linears.matrix(f"{name}.{tensor}", part) for tensor, part in parts))
        _check_grouped_alike(name, expert.gate, expert.up)
        return expert

    def _projection(self, name: str, inputs: int, own: range, has_bias: bool) -> Projection:
        matrix = self._linears.matrix(name, self._by_input(inputs, own), has_bias)
        is_first = self._group.rank == 0
        local = self._backend.projection(matrix if is_first else replace(matrix, bias=None))
        return _Summed(local, self._group) if self._needs_sums else local

    def _channels(self, heads: range) -> range:
        return range(heads.start * self.model.head_size, heads.stop * self.model.head_size)

    def _by_output(self, outputs: int, own: range) -> Part:
        return Part((outputs, self.model.hidden_size), own, range(self.model.hidden_size))

    def _by_input(self, inputs: int, own: range) -> Part:
        return Part((self.model.hidden_size, inputs), range(self.model.hidden_size), own)


def _shifted(items: range, by: int) -> range:
    return range(items.start + by, items.stop + by)


def _same(one: Matrix, other: Matrix) -> bool:
    pairs = zip(one.pieces(), other.pieces(), strict=True)
    return all(torch.equal(a, b) for (_, a), (_, b) in pairs)


def _check_grouped_alike(name: str, first: Matrix, *others: Matrix) -> None:
    if not all(map(first.is_grouped_like, others)):
        raise StartError(
            f"The matrices of {name} share their input, but differ in g_idx or are not all "
            "quantized. Plimsoll multiplies them as one, so use another checkpoint of this model."
        )


class _Summed:
    """A projection, or experts, whose result is the sum over the ranks."""

    def __init__(self, local: Projection | Experts, group: Group) -> None:
        self._add_to: Callable[..., None] = local.add_to
        self._group = group

    def add_to(self, residual: Tensor, *inputs: object, **named: object) -> None:
        if self._group.rank != 0:
            residual.zero_()  # so that the sum holds it once
        self._add_to(residual, *inputs, **named)
        self._group.sum(residual)


class _SplitVocabulary:
    def __init__(
        self, local: Vocabulary, model: ModelSpec, group: Group, device: torch.device
    ) -> None:
        self._local = local
        self._group = group
        self._shares = [partition(model, group.size, r).vocabulary for r in range(group.size)]
        self._own = self._shares[group.rank]
        # A gather needs parts of one size. The first share is the widest.
        shape = LOGIT_ROWS, len(self._shares[0])
        self._part = torch.empty(shape, device=device)
        self._parts = torch.empty((group.size if group.rank == 0 else 0, *shape), device=device)

    def lookup(self, token_ids: Tensor) -> Tensor:
        residual = self._local.lookup(token_ids - self._own.start)
        self._group.sum(residual)
        return residual

    def project(self, activations: Tensor, out: Tensor) -> None:
        """Only rank 0, which samples, gets the logits."""
        rows = activations.shape[0]
        part, parts = self._part[:rows], list(self._parts[:, :rows])
        self._local.project(activations, part[:, : len(self._own)])
        self._group.gather(part, parts)
        for share, logits in zip(self._shares, parts, strict=False):
            out[:, share.start : share.stop] = logits[:, : len(share)]
