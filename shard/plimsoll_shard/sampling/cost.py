"""What sampling costs, for warmup and `plimsoll plan`. Importing this does not load torch."""

from typing import NamedTuple

from plimsoll_proto import MAX_LOGPROB_TOKENS
from plimsoll_proto import shard_pb2 as pb
from plimsoll_shard.spec.workspace import logit_rows

# A listed logprob is held as a tensor, joined to the others, in its message, and serialized.
_LISTED_COPIES = 4


class ChunkSizes(NamedTuple):
    """How much is worked on at a time."""

    logprob_rows: int
    history_tokens: int


def chunk_sizes(on_gpu: bool) -> ChunkSizes:
    """A CPU is quickest on what fits its cache, and a GPU on few and large calls."""
    return ChunkSizes(64, 2**19) if on_gpu else ChunkSizes(2, 2**14)


def workspace_bytes(vocab_size: int, on_gpu: bool) -> int:
    """A sampler's float32 buffers: raw and processed logits, and two for computing logprobs."""
    return 4 * vocab_size * 2 * (logit_rows(on_gpu) + chunk_sizes(on_gpu).logprob_rows)


def listed_logprob_bytes(rows: int) -> int:
    """The host memory for a step's result, if each sampled row lists the most logprobs by id."""
    return 4 * MAX_LOGPROB_TOKENS * rows * _LISTED_COPIES


def history_bytes(slots: int, context: int) -> int:
    return 4 * slots * context


def costliest_parameters(limits: pb.WarmupRequest, vocab_size: int) -> pb.Sampling:
    """Every sampling parameter, at the value that takes the most memory.

    A new field of `pb.Sampling` needs a value here, and a test fails until it has one.
    """
    # One token is left that is not an end token, so that there is something to sample.
    listed = range(min(limits.max_biased_tokens, vocab_size - 1))
    return pb.Sampling(
        repetition_penalty=1.1,
        share_penalty=0.1,
        frequency_penalty=0.1,
        presence_penalty=0.1,
        biased_tokens=listed,
        biases=[0.1] * len(listed),
        end_boost_start=1,
        end_boost=1.1,
        min_tokens=2**31,
        end_tokens=listed,
        allowed_tokens=[token + 1 for token in listed],
        is_masked=True,
        temperature=1.5,
        # Each filter keeps nearly all tokens for the next one.
        top_k=vocab_size - 1,
        top_p=0.999,
        min_p=1e-9,
        typical_p=0.999,
        logprobs=pb.LOGPROBS_RAW,
        top_tokens=min(limits.max_top_tokens, vocab_size),
        logprob_tokens=range(min(MAX_LOGPROB_TOKENS, vocab_size)),
    )


def costliest_filtering(limits: pb.WarmupRequest, vocab_size: int) -> pb.Sampling:
    """The same with all tokens allowed. A CPU's filters take memory for each token that is left."""
    sampling = costliest_parameters(limits, vocab_size)
    sampling.ClearField("allowed_tokens")
    return sampling
