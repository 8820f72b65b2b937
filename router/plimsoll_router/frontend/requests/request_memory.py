"""The memory that a request will take in both processes once it is sent to the router."""

import sys

from plimsoll_router.frontend.requests.request import AcceptedRequest
from plimsoll_router.frontend.text.replies.options import MAX_HELD_CHARACTERS
from plimsoll_router.memory import SEQUENCE_BYTES

_TOKEN_ID_BYTES = 4
# A sequence's block table and the digests of its blocks, for each token.
_TABLE_BYTES = 1
# For each sequence: a stop string finder, or a second decoder to count offsets.
_TEXT_STATE_BYTES = 640
# For each sequence of a chat: its parser, with the most text that it holds back.
_PARSER_BYTES = 2048 + 4 * MAX_HELD_CHARACTERS
# A decoder, and the generators that pass its text to a parser.
_READER_BYTES = 3072
_SET_ENTRY_BYTES = 128
# The router's copy of a tile's description, and its entry in the encoder cache.
_TILE_BYTES = 512
# Each sequence's sampling parameters are copied into a plan, and that into gRPC's buffers.
_SAMPLING_COPIES, _STARTS_IN_FLIGHT = 4, 512
# Logprobs that are listed by id outgrow the memory that is set aside for messages. Those of the two
# steps in flight are in gRPC's buffers, parsed, in arrays, and pickled in both processes.
_LISTED_COPIES = 2 * 5
# When the budget is full, a request still gets the step that pauses it and the two in flight.
_STEPS_BEFORE_A_PAUSE = 3


def initial_bytes(request: AcceptedRequest) -> int:
    """The memory that it needs before its first token, apart from the AcceptedRequest itself."""
    params = request.params
    logprobs = _logprob_bytes(params.prompt_top_tokens) if params.prompt_logprobs else 0
    logprobs *= 1 if params.scores_prompt_once else params.n
    per_prompt_token = _TOKEN_ID_BYTES + params.n * _TABLE_BYTES + _with_slack(logprobs)
    # Finding a stop string and writing the text each hold back some text, and its hidden tokens.
    finders = 2 * _finder_bytes(request)
    per_sequence = SEQUENCE_BYTES + finders + request.has_offsets * _TEXT_STATE_BYTES
    per_sequence += _PARSER_BYTES if request.reply and not request.reply.is_plain else 0
    starts = min(request.sequence_count, _STARTS_IN_FLIGHT)
    return (
        request.prompt_tokens * per_prompt_token
        + request.sequence_count * per_sequence
        + _TILE_BYTES * sum(len(prompt.tiles) for prompt in request.prompts)
        + _SET_ENTRY_BYTES * len(params.end_tokens)
        + _SAMPLING_COPIES * params.sampling.ByteSize() * starts
        + _LISTED_COPIES * _listed_bytes(request) * request.tokens_per_step
        + _STEPS_BEFORE_A_PAUSE * bytes_per_token(request) * request.tokens_per_step
        + (sys.getsizeof(params.grammar.source) if params.grammar else 0)
    )


def bytes_per_token(request: AcceptedRequest) -> int:
    """For each output token. Both processes keep its id, and the front end its logprobs."""
    sampling = request.params.sampling
    logprobs = _logprob_bytes(sampling.top_tokens) if sampling.logprobs else 0
    held = request.tokenizer.longest_token if request.reply and request.reply.holds_values else 0
    return (
        _with_slack(2 * _TOKEN_ID_BYTES + logprobs + _listed_bytes(request) + held) + _TABLE_BYTES
    )


def max_output_bytes(request: AcceptedRequest) -> int:
    tokens = request.params.n * sum(prompt.max_new_tokens for prompt in request.prompts)
    return tokens * bytes_per_token(request)


def rereader_bytes(request: AcceptedRequest) -> int:
    """For each further reader that a response keeps, to read a chat's output again."""
    return _READER_BYTES + _PARSER_BYTES + _finder_bytes(request)


def _finder_bytes(request: AcceptedRequest) -> int:
    stops = request.text.stop
    return _TEXT_STATE_BYTES + 16 * max(map(len, stops)) if stops else 0


def _logprob_bytes(top_tokens: int) -> int:
    return 8 + 8 * top_tokens


def _listed_bytes(request: AcceptedRequest) -> int:
    return 4 * len(request.params.sampling.logprob_tokens)


def _with_slack(size: int) -> int:
    """An array that grows keeps some room to spare."""
    return size * 9 // 8
