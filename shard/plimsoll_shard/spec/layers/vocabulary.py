"""The embedding and the LM head. Both are split over the ranks along the vocabulary."""

from collections.abc import Mapping
from dataclasses import dataclass

from plimsoll_shard.spec.layers.base import LayerSpec, LoraShapes
from plimsoll_shard.spec.partition import Rank
from plimsoll_shard.spec.weights import LinearWeight, Weight, column_parallel
from plimsoll_shard.spec.workspace import Buffer, Element, ElementBytes, logit_rows


@dataclass(frozen=True, kw_only=True)
class Vocabulary(LayerSpec):
    vocab_size: int
    hidden_size: int
    is_tied: bool = False
    embedding_scale: float = 1
    logit_scale: float = 1
    logit_softcap: float = 0  # logits become softcap * tanh(logit / softcap); 0 is off
    name: str = "embed_tokens"

    @property
    def max_shards(self) -> int:
        return self.vocab_size

    def weights(self, rank: Rank) -> Mapping[str, Weight]:
        if self.is_tied:  # the checkpoint may hold either one
            return {"embedding": self.matrix(rank, self.name, "lm_head")}
        return {"embedding": self.matrix(rank, self.name), "head": self.matrix(rank, "lm_head")}

    def matrix(self, rank: Rank, *names: str) -> LinearWeight:
        size, own = self.vocab_size, rank.share(self.vocab_size)
        return column_parallel(
            *names, outputs=size, inputs=self.hidden_size, own=own, is_quantizable=False
        )

    def workspace(self, rank: Rank) -> tuple[Buffer, ...]:
        head_input = Buffer("head_input", self.hidden_size, Element.ACTIVATION, logit_chunks=1)
        if rank.world_size == 1:
            return (head_input,)
        # A gather needs parts of one size. The first rank's is the widest.
        widest = len(Rank(0, rank.world_size).share(self.vocab_size))
        gathered = rank.world_size if rank.index == 0 else 0
        return (
            head_input,
            Buffer("own_logits", widest, Element.FLOAT32, logit_chunks=1),
            Buffer("gathered_logits", widest, Element.FLOAT32, logit_chunks=gathered),
        )

    def lora_shapes(self, rank: Rank) -> Mapping[str, LoraShapes]:
        """None: adapters update the embedding and the head apart, even if the two are tied."""
        return {}

    def lora_buffers(self, ranks: int) -> tuple[Buffer, Buffer]:
        """For a token's row of the adapters' embedding tables, `ranks` columns in all."""
        return (
            Buffer("lora_embedding", ranks, Element.FLOAT32),
            Buffer("lora_embedding_input", ranks, Element.ACTIVATION),
        )

    def scratch_bytes(self, rank: Rank, step_tokens: int, sizes: ElementBytes) -> int:
        """On a GPU, the logits come out of their matmul in the model's dtype."""
        rows = logit_rows(on_gpu=True) if sizes.on_gpu else 0
        return rows * len(rank.share(self.vocab_size)) * sizes.output
