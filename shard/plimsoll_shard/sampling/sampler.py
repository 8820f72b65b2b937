"""Takes rows of logits through the logits processors, sampling and logprobs."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from plimsoll_proto import shard_pb2 as pb
from plimsoll_proto.sizes import powers_of_two
from plimsoll_shard.devices.transfer import Transfer
from plimsoll_shard.kernels.operation import Kernels
from plimsoll_shard.kernels.sampling import Sample
from plimsoll_shard.sampling.cost import chunk_sizes, costliest_parameters
from plimsoll_shard.sampling.history import TokenHistory
from plimsoll_shard.sampling.logits_processors import LogitsProcessors
from plimsoll_shard.sampling.parameters import Row, SequenceParams
from plimsoll_shard.sampling.scoring import ScoredRows, Scorer

# torch has other kernels for 16 indexes or fewer, and for rows of a multiple of 16 bytes.
_LIST_SIZES = 1, 2, 32


class Sampler:
    def __init__(self, kernels: Kernels, transfer: Transfer, vocab_size: int) -> None:
        chunks = chunk_sizes(on_gpu=kernels.device.type != "cpu")
        self.logits = torch.zeros(kernels.logit_rows, vocab_size, device=kernels.device)
        self.history = TokenHistory(transfer, kernels.device)
        self._device, self._sample = kernels.device, kernels.build(Sample)
        self._upload = transfer.upload
        self._processors = LogitsProcessors(transfer, self.history, chunks.history_tokens)
        self._scorer = Scorer(transfer, chunks.logprob_rows, vocab_size, kernels.device)
        self._raw = torch.zeros_like(self.logits)
        self._no_masks = torch.zeros(1, 1, dtype=torch.uint8, device=kernels.device)
        self._banned: Tensor | None = None

    def ban(self, tokens: Sequence[int]) -> None:
        """From now on, in every request."""
        self._banned = torch.tensor(tokens, device=self._device) if tokens else None

    def load_kernels(self, limits: pb.WarmupRequest) -> None:
        """Run each of torch's GPU kernels that sampling can reach, on logits that mean nothing.

        torch chooses them by the number of rows, the length of a list of tokens, and top-k's k.
        """
        vocab_size, context = self.logits.shape[1], self.history.tokens.shape[1]
        most_top_tokens = min(limits.max_top_tokens, vocab_size)
        for count in powers_of_two(len(self.logits)):
            logits, rows = self.logits[:count], range(count)
            tokens = self._upload(np.zeros(count, np.int32))
            for size in _LIST_SIZES:
                lists = pb.WarmupRequest(max_biased_tokens=size)
                sampling = costliest_parameters(lists, vocab_size)
                row = Row(SequenceParams(pb.SlotStart(sampling=sampling)), min(size, context))
                self._processors.apply(logits, dict.fromkeys(rows, row))
                listed = dict.fromkeys(rows, row.params.logprob_tokens[:size])
                self._scorer.score(logits, tokens, rows, 0, listed, 0)
            for top_tokens in powers_of_two(most_top_tokens):
                self._scorer.score(logits, tokens, rows, top_tokens, {}, 0)

    def sample(
        self, logits: Tensor, rows: list[Row], masks: Iterator[bytes], out: Tensor, first_place: int
    ) -> list[ScoredRows]:
        """Write a token for each row to `out`, and score those that ask for it."""
        scored, listed = defaultdict(list), {}
        for index, (params, _) in enumerate(rows):
            if params.logprobs != pb.LOGPROBS_NONE:
                scored[params.logprobs == pb.LOGPROBS_RAW, params.top_tokens].append(index)
                if len(params.logprob_tokens):
                    listed[index] = params.logprob_tokens
        if any(is_raw for is_raw, _ in scored):
            self._raw[: len(rows)] = logits
        self.choose(logits, rows, masks, out)
        return [
            part
            for (is_raw, top_tokens), indexes in scored.items()
            for part in self._scorer.score(
                self._raw if is_raw else logits,
                out.clamp(min=0),
                indexes,
                top_tokens,
                listed,
                first_place,
            )
        ]

    def choose(self, logits: Tensor, rows: list[Row], masks: Iterator[bytes], out: Tensor) -> None:
        """Write a token for each row to `out`, without scoring any."""
        if processed := {i: row for i, row in enumerate(rows) if row.params.has_processors}:
            self._processors.apply(logits, processed)
        if self._banned is not None:
            logits.index_fill_(1, self._banned, -math.inf)
        self._draw(logits, rows, masks, out)

    def score(
        self, logits: Tensor, token_ids: Sequence[int], top_tokens: int, first_place: int
    ) -> list[ScoredRows]:
        tokens = self._upload(np.array(token_ids))
        return self._scorer.score(
            logits, tokens, range(len(token_ids)), top_tokens, {}, first_place
        )

    def _draw(self, logits: Tensor, rows: list[Row], masks: Iterator[bytes], out: Tensor) -> None:
        kernel_rows, in_force = [], list[bytes]()
        for params, length in rows:
            kernel_rows.append(params.kernel_row(length))
            if params.is_masked and (mask := next(masks)):
                kernel_rows[-1] = kernel_rows[-1]._replace(mask=len(in_force))
                in_force.append(mask)
        bits = self._no_masks
        if in_force:
            joined = np.frombuffer(bytearray().join(in_force), np.uint8)
            bits = self._upload(joined.reshape(len(in_force), -1))
        self._sample(logits, self._upload(np.array(kernel_rows, dtype=np.float32)), bits, out)
