"""Layers that are recorded once and replayed from C++."""

import torch
from plimsoll_shard.kernels.backend import Batch, Heads
from plimsoll_shard.models.rotary import Rotary

from plimsoll_shard.spec.model import Rope
from tests.support.operands import CPU, random_matrix, random_mixture, random_weights


def test_recorded_layers_follow_the_step_and_the_pool(backend):
    width, heads = 32, Heads(2, 1, 16, scale=0.25)
    embedding = backend.vocabulary(random_matrix(backend, 50, width))
    norm, attend = backend.rms_norm(torch.ones(width), 1e-6), backend.attention(heads)
    qkv = backend.linear(*random_weights(backend, 4, width, 64))
    output = backend.projection(random_matrix(backend, width, width))
    experts = backend.experts(*random_mixture(backend, 0, width, 20, 4, 2))
    calls = []

    def layers(residual, batch, caches):
        calls.append(len(residual))
        for cache in caches:
            output.add_to(residual, attend(qkv(norm(residual)), batch, cache))
            experts.add_to(residual, norm(residual), batch.crowds_experts)

    def run(stack, pools):
        results = []
        for pool, spans, is_crowded in [
            (0, [(0, 0, 3)], True),
            (0, [(1, 0, 20), (0, 3, 1)], False),
            (1, [(1, 0, 2)], False),
            (1, [(1, 2, 1)], True),
        ]:
            positions = torch.cat([torch.arange(at, at + n) for _, at, n in spans]).int()
            rotation = Rotary(Rope(10_000), 16, CPU)(positions)
            tables = torch.tensor([[1], [0]], dtype=torch.int32)
            batch = Batch(torch.tensor(spans).int(), tables, positions, rotation, is_crowded)
            residual = embedding.lookup(positions)
            stack(residual, batch, list(pools[pool]))
            results.append(residual.clone())
        return torch.cat(results)

    pools = torch.zeros(2, 2, 2, 1, 2, backend.block_elements(16), dtype=backend.dtype)
    replayed = run(backend.record(layers), pools[0])
    assert calls == [3, 2]
    assert torch.equal(replayed, run(layers, pools[1]))
    assert torch.equal(*pools)
