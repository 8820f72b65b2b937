"""Logprobs, ranks and likeliest tokens: computed on the device, and read once the step is over."""

from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from plimsoll_proto import shard_pb2 as pb
from plimsoll_shard.devices.transfer import Transfer

# By row of logits, the tokens whose logprobs it reports. Most rows have none, and are left out.
ListedTokens = Mapping[int, NDArray[np.int32]]


class Listed(NamedTuple):
    """The logprobs of several rows' listed tokens, one row after another."""

    places: Sequence[int]
    counts: Sequence[int]
    logprobs: Tensor


class ScoredRows(NamedTuple):
    places: Sequence[int]  # only their order matters
    listed: Listed | None
    logprobs: Tensor
    likelier: Tensor
    top_ids: Tensor
    top_logprobs: Tensor


def write_scores(parts: list[ScoredRows], out: pb.Scores) -> None:
    rows = [
        row
        for places, _, *columns in parts
        for row in zip(places, *(column.tolist() for column in columns), strict=True)
    ]
    for _, logprob, likelier, top_ids, top_logprobs in sorted(rows):
        out.logprobs.append(logprob)
        out.ranks.append(1 + int(likelier))
        out.top_ids.extend(top_ids)
        out.top_logprobs.extend(top_logprobs)
    listed = [
        row
        for places, counts, logprobs in filter(None, (part.listed for part in parts))
        for row in zip(places, np.split(logprobs.numpy(), np.cumsum(counts[:-1])), strict=True)
    ]
    out.listed_logprobs = b"".join(row.data for _, row in sorted(listed, key=itemgetter(0)))


class Scorer:
    def __init__(self, transfer: Transfer, rows: int, width: int, device: torch.device) -> None:
        self._transfer = transfer
        self._logits, self._logprobs = torch.zeros(2, rows, width, device=device)

    def score(
        self,
        logits: Tensor,
        tokens: Tensor,
        rows: Sequence[int],
        top_tokens: int,
        listed_tokens: ListedTokens,
        first_place: int,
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
            listed = self._select_listed(logprobs, some, listed_tokens, first_place)
            # Counting the likelier tokens overwrites the logprobs, so it comes last.
            columns = own[:, 0], logprobs.gt_(own).sum(dim=1), top.indices, top.values
            places = [first_place + row for row in some]
            parts.append(ScoredRows(places, listed, *map(self._transfer.download, columns)))
        return parts

    def _select_listed(
        self, logprobs: Tensor, rows: Sequence[int], listed_tokens: ListedTokens, first_place: int
    ) -> Listed | None:
        """One flat index takes all rows' tokens, however much their lists differ in length."""
        offsets = {
            first_place + row: listed_tokens[row] + index * logprobs.shape[1]
            for index, row in enumerate(rows)
            if row in listed_tokens
        }
        if not offsets:
            return None
        indexes = self._transfer.upload(np.concatenate(list(offsets.values())))
        selected = self._transfer.download(logprobs.view(-1).index_select(0, indexes))
        return Listed(list(offsets), list(map(len, offsets.values())), selected)
