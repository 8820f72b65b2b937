import asyncio

import pytest

from plimsoll_router.errors import GenerationError, HungUpError
from plimsoll_router.telemetry.calls import Calls
from plimsoll_router.telemetry.record import CHAT, RequestRecord


@pytest.mark.parametrize(
    ("error", "label"),
    [
        (KeyError, "incomplete"),
        (GenerationError, "generation"),
        (HungUpError, "dropped"),
        (TimeoutError, "dropped"),
        (asyncio.CancelledError, "dropped"),
    ],
)
def test_only_what_the_client_did_counts_as_dropped(error, label):
    calls = Calls(traces=None)
    with pytest.raises(error), calls.follow(RequestRecord("/", CHAT, {})):
        raise error
    assert f'tgi_request_failure{{err="{label}"}} 1\n' in b"".join(calls.series()).decode()
    assert calls.in_progress == 0
