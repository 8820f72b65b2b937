"""Tensor parallelism: which weights split by output, which by input, and where results are summed.

A model asks `Layers` for its parts by name, and gets this rank's slice of each.
"""

import torch
from torch import Tensor

from plimsoll_shard.config import LOGIT_ROWS
from plimsoll_shard.group import Group
from plimsoll_shard.models.architecture import Architecture
from plimsoll_shard.models.partition import partition
from plimsoll_shard.models.rotary import Rotary
from plimsoll_shard.ops.backend import Attention, Backend, Heads, Projection, Transform, Vocabulary
from plimsoll_shard.weights.checkpoint import Checkpoint
from plimsoll_shard.weights.matrix import Matrix, stack


class Layers:
    def __init__(
        self, model: Architecture, checkpoint: Checkpoint, backend: Backend, group: Group
    ) -> None:
        self.model = model
        self._checkpoint = checkpoint
        self._backend = backend
        self._group = group
        self._own = partition(model, group.size, group.rank)

    def norm(self, name: str) -> Transform:
        weight = self._checkpoint.vector(f"{name}.weight", self.model.hidden_size)
        return self._backend.rms_norm(weight, self.model.norm_epsilon)

    def rotary(self) -> Rotary:
        return Rotary(self.model.rope, self.model.head_size, self._backend.device)

    def qkv(self, query: str, key: str, value: str) -> Transform:
        model, own, has_bias = self.model, self._own, self.model.attention_bias
        parts = [
            self._by_output(name, count * model.head_size, self._channels(heads), has_bias)
            for name, count, heads in (
                (query, model.query_heads, own.query_heads),
                (key, model.kv_heads, own.kv_heads),
                (value, model.kv_heads, own.kv_heads),
            )
        ]
        return self._backend.linear(stack(parts))

    def attention(self) -> Attention:
        own, size = self._own, self.model.head_size
        heads = Heads(len(own.query_heads), len(own.kv_heads), size, scale=size**-0.5)
        return self._backend.attention(heads)

    def attention_output(self, name: str) -> Projection:
        model, own = self.model, self._channels(self._own.query_heads)
        return self._by_input(name, model.query_heads * model.head_size, own, model.attention_bias)

    def gate_up(self, gate: str, up: str) -> Transform:
        size, own, bias = self.model.intermediate_size, self._own.intermediate, self.model.mlp_bias
        return self._backend.gated_linear(
            self._by_output(gate, size, own, bias), self._by_output(up, size, own, bias)
        )

    def down(self, name: str) -> Projection:
        model = self.model
        return self._by_input(name, model.intermediate_size, self._own.intermediate, model.mlp_bias)

    def vocabulary(self, embedding: str, head: str) -> tuple[Vocabulary, Vocabulary]:
        """The embedding and the output layer. A tied checkpoint may hold either one, or both."""
        names = [embedding, head]
        if self.model.tied_embeddings:
            present = [name for name in names if f"{name}.weight" in self._checkpoint]
            shape = self.model.vocab_size, self.model.hidden_size
            # Like transformers, keep both where they differ, whatever the configuration says.
            tensors = f"{embedding}.weight", f"{head}.weight"
            if len(present) < 2 or self._checkpoint.same(*tensors, shape):
                shared = self._vocabulary((present or names)[0])
                return shared, shared
        return self._vocabulary(embedding), self._vocabulary(head)

    def _vocabulary(self, name: str) -> Vocabulary:
        matrix = self._by_output(name, self.model.vocab_size, self._own.vocabulary, has_bias=False)
        local = self._backend.vocabulary(matrix)
        if self._group.size == 1:
            return local
        return _SplitVocabulary(local, self.model, self._group, self._backend.device)

    def _channels(self, heads: range) -> range:
        return range(heads.start * self.model.head_size, heads.stop * self.model.head_size)

    def _by_output(self, name: str, outputs: int, own: range, has_bias: bool) -> Matrix:
        inputs = self.model.hidden_size
        bias = self._checkpoint.vector(f"{name}.bias", outputs) if has_bias else None
        return Matrix(
            len(own),
            inputs,
            self._checkpoint.reader(f"{name}.weight", (outputs, inputs), own, range(inputs)),
            None if bias is None else bias[own.start : own.stop],
        )

    def _by_input(self, name: str, inputs: int, own: range, has_bias: bool) -> Projection:
        outputs = self.model.hidden_size
        bias = self._checkpoint.vector(f"{name}.bias", outputs) if has_bias else None
        read = self._checkpoint.reader(f"{name}.weight", (outputs, inputs), range(outputs), own)
        matrix = Matrix(outputs, len(own), read, bias if self._group.rank == 0 else None)
        local = self._backend.projection(matrix)
        return local if self._group.size == 1 else _SummedProjection(local, self._group)


class _SummedProjection:
    def __init__(self, local: Projection, group: Group) -> None:
        self._local = local
        self._group = group

    def add_to(self, residual: Tensor, activations: Tensor) -> None:
        if self._group.rank != 0:
            residual.zero_()  # so that the sum holds it once
        self._local.add_to(residual, activations)
        self._group.sum(residual)


class _SplitVocabulary:
    def __init__(
        self, local: Vocabulary, model: Architecture, group: Group, device: torch.device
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
