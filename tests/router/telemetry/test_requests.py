import asyncio

import pytest

from plimsoll_router.errors import GenerationError, HungUpError
from plimsoll_router.telemetry.record import CHAT, RequestRecord
from plimsoll_router.telemetry.requests import RequestTracker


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
    tracker = RequestTracker(traces=None)
    with pytest.raises(error), tracker.track(RequestRecord("/", CHAT, {})):
        raise error
    assert f'tgi_request_failure{{err="{label}"}} 1\n' in b"".join(tracker.series()).decode()
    assert tracker.in_progress == 0
