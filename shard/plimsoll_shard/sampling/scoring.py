"""Logprobs, ranks and likeliest tokens: computed on the device, and read once the step is over."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from plimsoll_proto import shard_pb2 as pb
from plimsoll_shard.devices.transfer import Transfer


class ScoredRows(NamedTuple):
    places: Sequence[int]  # only their order matters
    logprobs: Tensor
    likelier: Tensor
    top_ids: Tensor
    top_logprobs: Tensor


def write_scores(parts: list[ScoredRows], out: pb.Scores) -> None:
    rows = [
        row
        for places, *columns in parts
        for row in zip(places, *(column.tolist() for column in columns), strict=True)
    ]
    for _, logprob, likelier, top_ids, top_logprobs in sorted(rows):
        out.logprobs.append(logprob)
        out.ranks.append(1 + int(likelier))
        out.top_ids.extend(top_ids)
        out.top_logprobs.extend(top_logprobs)


class Scorer:
    def __init__(self, transfer: Transfer, rows: int, width: int, device: torch.device) -> None:
        self._transfer = transfer
        self._logits, self._logprobs = torch.zeros(2, rows, width, device=device)

    def score(
        self, logits: Tensor, tokens: Tensor, rows: Sequence[int], top_tokens: int, first_place: int
    ) -> list[ScoredRows]:
        """Score the token of each of `rows`, which takes the place `first_place` + row."""
        parts = []
        for first in range(0, len(rows), len(self._logits)):
            some = rows[first : first + len(self._logits)]
            indexes = self._transfer.upload(np.array(some))
            picked = torch.index_select(logits, 0, indexes, out=self._logits[: len(some)])
            logprobs = torch.log_softmax(picked, dim=1, out=self._logprobs[: len(some)])
            own = logprobs.gather(1, tokens[indexes, None].long())
            top = logprobs.topk(top_tokens)
            columns = own[:, 0], logprobs.gt_(own).sum(dim=1), top.indices, top.values
            places = [first_place + row for row in some]
            parts.append(ScoredRows(places, *map(self._transfer.download, columns)))
        return parts
