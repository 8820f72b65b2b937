"""The size of the check. The tests run the same logic at a tiny one."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Scale:
    """The defaults are Llama-3-8B's shape, and a server's own limits."""

    layers: int = 32
    hidden_size: int = 4096
    intermediate_size: int = 14336
    query_heads: int = 32
    kv_heads: int = 8
    vocab_size: int = 128256
    context: int = 8192
    step_tokens: int = 2048
    server_flags: tuple[str, ...] = ()
    # Of the copy and the square product that find the card's limits.
    copied_bytes: int = 2**30
    product_side: int = 8192
    worst_case_seconds: float = 180

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.query_heads

    @property
    def layer_parameters(self) -> int:
        heads = 2 * (self.query_heads + self.kv_heads) * self.head_size
        return self.hidden_size * (heads + 3 * self.intermediate_size)

    @property
    def vocabulary_parameters(self) -> int:
        return self.vocab_size * self.hidden_size
