"""Limits on what clients may send."""

from functools import partial
from typing import Annotated

from pydantic import Field

from plimsoll_launcher.settings.fields import Topic, TopicSettings, setting
from plimsoll_launcher.settings.values import (
    Bytes,
    NonNegative,
    Positive,
)

_setting = partial(setting, Topic.REQUESTS)


class RequestSettings(TopicSettings):
    max_concurrent_requests: Positive = _setting(
        1024, "The most requests that may be queued or running. Further requests get status 429."
    )
    max_client_batch_size: Positive = _setting(512, "The most prompts in one request.")
    max_best_of: Positive = _setting(16, "The highest best_of or n that a request may ask for.")
    max_stop_sequences: NonNegative = _setting(16, "The most stop strings in one request.")
    max_top_n_tokens: NonNegative = _setting(
        20, "The highest top_n_tokens or top_logprobs that a request may ask for."
    )
    payload_limit: Annotated[Bytes, Field(gt=0, lt=2**31)] = _setting(
        2_000_000, "The largest HTTP body or gRPC message, in bytes.", metavar="SIZE"
    )
    client_timeout: Annotated[float, Field(gt=0)] = _setting(
        60,
        "Disconnect a client that takes this many seconds to send a request, or that leaves a "
        "response unread for that long. It does not apply between requests on a keep-alive "
        "connection.",
        metavar="SECONDS",
    )
    disable_grammar_support: bool = _setting(
        False, "Refuse structured output and tools. That frees the memory reserved for grammars."
    )
    max_new_tokens: Positive = _setting(
        1024, "gRPC only: both the limit on a request's max_new_tokens and its default."
    )
    default_include_stop_seqs: bool = _setting(
        True, "gRPC only: keep the stop sequence in the output, unless the request says otherwise."
    )
