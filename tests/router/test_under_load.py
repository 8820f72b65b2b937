"""The router stays correct when a shard as fast as a GPU keeps it busy."""

import pytest

from tests.support.paced_server import (
    events_and_times,
    overload,
    paced_server,
    read_streams,
    streaming_bodies,
)
from tests.support.probes import probing

pytestmark = pytest.mark.soak


@pytest.fixture(scope="module")
def paced(tmp_path_factory):
    with paced_server(tmp_path_factory.mktemp("paced")) as paced:
        yield paced


def test_each_of_256_streams_gets_its_own_text_with_one_event_for_each_token(paced):
    bodies = streaming_bodies()
    for body, reads in zip(bodies, read_streams(paced.server, bodies), strict=True):
        (*events, last), _ = events_and_times(reads)
        assert len(events) == body["max_tokens"]
        text = "".join(event["choices"][0]["text"] for event in events)
        assert text == paced.expected_text(body, last["usage"]["prompt_tokens"])
    assert paced.server.metric("plimsoll_parkings_total") == 0
    for path in "/metrics", "/health":
        assert paced.server.http.get(path).status_code == 200


def test_probes_pass_and_streams_finish_while_the_router_is_overloaded(paced):
    with probing(paced.server) as probes:
        streams, statuses = overload(paced.server)
    assert probes["HTTP"]
    assert probes["gRPC"]
    assert all(b"[DONE]" in b"".join(data for _, data in reads) for reads in streams)
    assert statuses <= {200, 429}
