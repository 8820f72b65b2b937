"""Penalties and biases, applied to many rows at once."""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from plimsoll_shard.devices.transfer import Transfer
from plimsoll_shard.sampling.options import HUGE, Row

# Given slots and a length, the first that many token ids of each. Those past its end mean nothing.
ReadPasts = Callable[[Tensor, int], Tensor]


class Adjuster:
    def __init__(self, transfer: Transfer, read_pasts: ReadPasts, past_tokens: int) -> None:
        """Pasts are read `past_tokens` at a time, or one at a time if they are longer."""
        self._upload = transfer.upload
        self._read_pasts = read_pasts
        self._past_tokens = past_tokens

    def adjust(self, logits: Tensor, rows: dict[int, Row]) -> None:
        """`rows` are by their index in `logits`."""
        flat, width = logits.view(-1), logits.shape[1]
        for part in self._parts({i: row for i, row in rows.items() if row.options.has_penalty}):
            self._penalise(flat, width, part)
        self._bias(flat, width, rows)
        self._adjust_ends(flat, width, rows)

    def _parts(self, rows: dict[int, Row]) -> Iterator[dict[int, Row]]:
        longest_first = sorted(rows.items(), key=lambda item: -item[1].length)
        while longest_first:
            count = max(1, self._past_tokens // longest_first[0][1].length)
            yield dict(longest_first[:count])
            del longest_first[:count]

    def _penalise(self, flat: Tensor, width: int, rows: dict[int, Row]) -> None:
        whole = [(i * width, o.slot, n, o.prompt_length) for i, (o, n) in rows.items()]
        penalties = np.array([row.options.penalties for row in rows.values()], dtype=np.float32)
        offsets, slots, lengths, prompts = self._upload(np.array(whole).T.copy())[:, :, None]
        repetition, share, frequency, presence = self._upload(penalties.T.copy())[:, :, None]
        longest = max(row.length for row in rows.values())
        places = torch.arange(longest, device=flat.device)
        is_past = places < lengths
        # Padding names a row's last token again, and so changes nothing that it would not.
        tokens = self._read_pasts(slots[:, 0], longest).gather(1, places.minimum(lengths - 1))
        seen = tokens + offsets

        def subtract_for_each(amounts: Tensor) -> None:
            flat.index_add_(0, seen.view(-1), amounts.view(-1), alpha=-1)

        if (penalties[:, 0] != 1).any():
            values = flat[seen]
            scaled = torch.where(values > 0, values / repetition, values * repetition)
            flat[seen] = scaled.clamp_(-HUGE, HUGE)
        if penalties[:, 1].any():
            subtract_for_each(is_past * (share / lengths))
        if penalties[:, 2].any():
            subtract_for_each((is_past & (places >= prompts)) * frequency)
        if penalties[:, 3].any():
            output = torch.where(places >= prompts, seen, seen[:, -1:])
            flat[output] = flat[output] - presence * (lengths > prompts)

    def _bias(self, flat: Tensor, width: int, rows: dict[int, Row]) -> None:
        if biased := [(i, row.options) for i, row in rows.items() if len(row.options.biases)]:
            places = np.concatenate([options.biased_tokens + i * width for i, options in biased])
            amounts = np.concatenate([options.biases for _, options in biased])
            flat.index_add_(0, self._upload(places), self._upload(amounts))

    def _adjust_ends(self, flat: Tensor, width: int, rows: dict[int, Row]) -> None:
        ends = [
            (options.end_tokens + index * width, growth)
            for index, (options, length) in rows.items()
            if len(options.end_tokens) and (growth := options.end_growth(length))
        ]
        if ends:
            places = self._upload(np.concatenate([tokens for tokens, _ in ends]))
            by_row = np.array([growth for _, growth in ends], dtype=np.float32)
            growths = self._upload(by_row.repeat([len(tokens) for tokens, _ in ends]))
            values = flat[places]
            grown = (values + values.abs() * growths).clamp_(max=HUGE)
            flat[places] = grown.masked_fill_(growths < 0, -math.inf)
