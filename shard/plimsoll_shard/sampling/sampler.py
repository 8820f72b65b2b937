"""Takes a slice of a step's logits through adjusting, drawing and scoring."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from plimsoll_proto import shard_pb2 as pb
from plimsoll_shard.devices.transfer import Transfer
from plimsoll_shard.kernels.operation import Kernels
from plimsoll_shard.kernels.sampling import Sample
from plimsoll_shard.sampling.adjusting import Adjuster, ReadPasts
from plimsoll_shard.sampling.options import Row
from plimsoll_shard.sampling.scoring import ScoredRows, Scorer
from plimsoll_shard.spec.workspace import LOGIT_ROWS


class Sampler:
    def __init__(
        self, kernels: Kernels, transfer: Transfer, read_pasts: ReadPasts, vocab_size: int
    ) -> None:
        # A processor is quickest on what fits its cache, and a GPU on few and large calls.
        scored_rows, past_tokens = (
            (2, 2**14) if kernels.device.type == "cpu" else (LOGIT_ROWS, 2**19)
        )
        self._device, self._sample = kernels.device, kernels.build(Sample)
        self._upload = transfer.upload
        self._adjuster = Adjuster(transfer, read_pasts, past_tokens)
        self._scorer = Scorer(transfer, scored_rows, vocab_size, kernels.device)
        self._raw = torch.zeros(LOGIT_ROWS, vocab_size, device=kernels.device)
        self._no_masks = torch.zeros(1, 1, dtype=torch.uint8, device=kernels.device)
        self._banned: Tensor | None = None

    def ban(self, tokens: Sequence[int]) -> None:
        """From now on, in every request."""
        self._banned = torch.tensor(tokens, device=self._device) if tokens else None

    def sample(
        self, logits: Tensor, rows: list[Row], masks: Iterator[bytes], out: Tensor, first_place: int
    ) -> list[ScoredRows]:
        """Write a token for each row to `out`, and score those that ask for it."""
        scored = defaultdict(list)
        for index, (options, _) in enumerate(rows):
            if options.logprobs != pb.LOGPROBS_NONE:
                scored[options.logprobs == pb.LOGPROBS_RAW, options.top_tokens].append(index)
        if any(is_raw for is_raw, _ in scored):
            self._raw[: len(rows)] = logits
        if adjusted := {index: row for index, row in enumerate(rows) if row.options.adjusts}:
            self._adjuster.adjust(logits, adjusted)
        if self._banned is not None:
            logits.index_fill_(1, self._banned, -math.inf)
        self._draw(logits, rows, masks, out)
        return [
            part
            for (is_raw, top_tokens), indexes in scored.items()
            for part in self._scorer.score(
                self._raw if is_raw else logits, out.clamp(min=0), indexes, top_tokens, first_place
            )
        ]

    def score(
        self, logits: Tensor, token_ids: Sequence[int], top_tokens: int, first_place: int
    ) -> list[ScoredRows]:
        tokens = self._upload(np.array(token_ids))
        return self._scorer.score(logits, tokens, range(len(token_ids)), top_tokens, first_place)

    def _draw(self, logits: Tensor, rows: list[Row], masks: Iterator[bytes], out: Tensor) -> None:
        parameters, in_force = [], list[bytes]()
        for options, length in rows:
            parameters.append(options.parameters(length))
            if options.is_masked and (mask := next(masks)):
                parameters[-1] = parameters[-1]._replace(mask=len(in_force))
                in_force.append(mask)
        bits = self._no_masks
        if in_force:
            joined = np.frombuffer(bytearray().join(in_force), np.uint8)
            bits = self._upload(joined.reshape(len(in_force), -1))
        self._sample(logits, self._upload(np.array(parameters, dtype=np.float32)), bits, out)
