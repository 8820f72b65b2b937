"""Penalties, logit bias, the rules for end tokens and allowed tokens, applied to many rows."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from plimsoll_shard.devices.transfer import Transfer
from plimsoll_shard.sampling.history import TokenHistory
from plimsoll_shard.sampling.parameters import HUGE, Row


class LogitsProcessors:
    def __init__(self, transfer: Transfer, history: TokenHistory, chunk_tokens: int) -> None:
        """Token histories are read `chunk_tokens` at a time, or one by one if they are longer."""
        self._upload = transfer.upload
        self._history = history
        self._chunk_tokens = chunk_tokens

    def apply(self, logits: Tensor, rows: dict[int, Row]) -> None:
        """`rows` are by their index in `logits`."""
        flat, width = logits.view(-1), logits.shape[1]
        for chunk in self._chunks({i: row for i, row in rows.items() if row.params.has_penalty}):
            self._penalise(flat, width, chunk)
        self._bias(flat, width, rows)
        self._boost_or_ban_end_tokens(flat, width, rows)
        self._keep_allowed(logits, rows)

    def _chunks(self, rows: dict[int, Row]) -> Iterator[dict[int, Row]]:
        longest_first = sorted(rows.items(), key=lambda item: -item[1].length)
        while longest_first:
            count = max(1, self._chunk_tokens // longest_first[0][1].length)
            yield dict(longest_first[:count])
            del longest_first[:count]

    def _penalise(self, flat: Tensor, width: int, rows: dict[int, Row]) -> None:
        whole = [(i * width, p.slot, n, p.prompt_length) for i, (p, n) in rows.items()]
        penalties = np.array([row.params.penalties for row in rows.values()], dtype=np.float32)
        offsets, slots, lengths, prompts = self._upload(np.array(whole).T.copy())[:, :, None]
        repetition, share, frequency, presence = self._upload(penalties.T.copy())[:, :, None]
        longest = max(row.length for row in rows.values())
        places = torch.arange(longest, device=flat.device)
        is_token = places < lengths
        # Shorter histories are padded with their last token, which is penalised in any case.
        tokens = self._history.read(slots[:, 0], longest).gather(1, places.minimum(lengths - 1))
        seen = tokens + offsets

        def subtract_for_each(amounts: Tensor) -> None:
            flat.index_add_(0, seen.view(-1), amounts.view(-1), alpha=-1)

        if (penalties[:, 0] != 1).any():
            values = flat[seen]
            scaled = torch.where(values > 0, values / repetition, values * repetition)
            flat[seen] = scaled.clamp_(-HUGE, HUGE)
        if penalties[:, 1].any():
            subtract_for_each(is_token * (share / lengths))
        if penalties[:, 2].any():
            subtract_for_each((is_token & (places >= prompts)) * frequency)
        if penalties[:, 3].any():
            output = torch.where(places >= prompts, seen, seen[:, -1:])
            flat[output] = flat[output] - presence * (lengths > prompts)

    def _bias(self, flat: Tensor, width: int, rows: dict[int, Row]) -> None:
        if biased := [(i, row.params) for i, row in rows.items() if len(row.params.biases)]:
            places = np.concatenate([params.biased_tokens + i * width for i, params in biased])
            amounts = np.concatenate([params.biases for _, params in biased])
            flat.index_add_(0, self._upload(places), self._upload(amounts))

    def _boost_or_ban_end_tokens(self, flat: Tensor, width: int, rows: dict[int, Row]) -> None:
        ends = [
            (params.end_tokens + index * width, growth)
            for index, (params, length) in rows.items()
            if len(params.end_tokens) and (growth := params.end_growth(length))
        ]
        if ends:
            places = self._upload(np.concatenate([tokens for tokens, _ in ends]))
            by_row = np.array([growth for _, growth in ends], dtype=np.float32)
            growths = self._upload(by_row.repeat([len(tokens) for tokens, _ in ends]))
            values = flat[places]
            grown = (values + values.abs() * growths).clamp_(max=HUGE)
            flat[places] = grown.masked_fill_(growths < 0, -math.inf)

    def _keep_allowed(self, logits: Tensor, rows: dict[int, Row]) -> None:
        """Set the allowed logits aside and put them back, which needs no mask of a row's width."""
        allowed = {i: p.allowed_tokens for i, (p, _) in rows.items() if len(p.allowed_tokens)}
        if allowed:
            flat, width = logits.view(-1), logits.shape[1]
            places = self._upload(np.concatenate([ids + i * width for i, ids in allowed.items()]))
            kept = flat[places]
            logits.index_fill_(0, self._upload(np.array(list(allowed))), -math.inf)
            flat[places] = kept
