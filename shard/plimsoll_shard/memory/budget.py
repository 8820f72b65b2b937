"""The arithmetic of fitting a pool under a limit, for warmup's measurements and for estimates.

Importing this does not load torch.
"""

from dataclasses import dataclass

from plimsoll_proto.errors import StartError
from plimsoll_proto.host import MemoryLimit
from plimsoll_proto.sizes import GIB, MIB, ceil_div, format_size, round_up
from plimsoll_shard.config import Demand
from plimsoll_shard.spec.cache import BLOCK_TOKENS

# The pool of a server that has no limit of its own, unless one context needs more.
MODEST_POOL_BYTES = 2 * GIB


def safety_margin(limit: int) -> int:
    """For what no process is shown as using: page tables, socket buffers, allocators' slack."""
    return 16 * MIB + limit // 100


@dataclass(frozen=True)
class Budget:
    limit: MemoryLimit
    terms: dict[str, int]  # all that is needed beside the pool
    block_bytes: int

    def blocks_that_fit(self) -> int:
        spare = self.limit.bytes - safety_margin(self.limit.bytes) - sum(self.terms.values())
        return max(0, spare // self.block_bytes)

    def pool_blocks(self, demand: Demand) -> int:
        blocks = self.blocks_that_fit()
        if demand.max_pool_tokens is not None:
            blocks = min(blocks, ceil_div(demand.max_pool_tokens, BLOCK_TOKENS))
        if not self.limit.is_granted:
            one_context = ceil_div(demand.longest_context, BLOCK_TOKENS)
            blocks = min(blocks, max(MODEST_POOL_BYTES // self.block_bytes, one_context))
        return blocks

    def with_pool(self, blocks: int) -> dict[str, int]:
        pool = blocks * self.block_bytes
        return {**self.terms, "pool": pool, "margin": safety_margin(self.limit.bytes)}

    def require(self, context: int, blocks: int) -> None:
        """Fail, with values that would work, unless `blocks` hold one sequence of `context`."""
        missing = ceil_div(context, BLOCK_TOKENS) - blocks
        if missing <= 0:
            return
        terms = self.with_pool(blocks + missing)
        # A retry can leave fewer blocks than the terms account for.
        needed = sum(terms.values()) + max(0, self.blocks_that_fit() - blocks) * self.block_bytes
        # Measurements differ a little from one start to the next, and estimates a little more.
        slack = 16 * MIB + needed // 50
        enough = f"{round_up(needed + slack, 16 * MIB) // MIB}MiB"
        is_flag = self.limit.source == "--memory-limit"
        remedies = [f"--memory-limit {enough}" if is_flag else f"{enough} of memory"]
        shorter = (blocks - ceil_div(slack, self.block_bytes)) * BLOCK_TOKENS
        if shorter > 0:
            remedies.append(f"--max-total-tokens {shorter} --max-input-tokens {shorter - 1}")
        parts = ", ".join(f"{name} {format_size(size)}" for name, size in terms.items() if size)
        raise StartError(
            f"Not enough memory for a context of {context:,} tokens: that needs {needed:,} bytes "
            f"({format_size(needed)}: {parts}), and {self.limit.source} allows "
            f"{self.limit.bytes:,} bytes ({format_size(self.limit.bytes)}). "
            f"It would start with {', or with '.join(remedies)}."
        )
