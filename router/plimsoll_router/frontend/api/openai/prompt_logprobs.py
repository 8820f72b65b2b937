"""vLLM's `prompt_logprobs`: for each token of a prompt, its own logprob and the likeliest."""

import codecs
from collections.abc import Iterator
from typing import Any

from plimsoll_router.frontend.requests import events
from plimsoll_router.frontend.requests.outputs import SequenceOutput


def prompt_logprobs(sequence: SequenceOutput, top_tokens: int) -> Iterator[dict[str, Any] | None]:
    """As in vLLM, a character of several tokens is the text of the one that completes it."""
    token_bytes = sequence.request.tokenizer.token_bytes
    decoder = codecs.getincrementaldecoder("utf-8")("ignore")
    for token, score in events.prompt_scores(sequence):
        unfinished, _ = decoder.getstate()
        decoder.decode(token_bytes(token))
        if score is None:
            yield None
            continue
        ranked = {token: (score.logprob, score.rank)}
        for rank, (other, logprob) in enumerate(score.top[:top_tokens], 1):
            ranked[other] = logprob, rank
        yield {
            str(each): {
                "logprob": logprob,
                "rank": rank,
                "decoded_token": (unfinished + token_bytes(each)).decode(errors="ignore"),
            }
            for each, (logprob, rank) in ranked.items()
        }
