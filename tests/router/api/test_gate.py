"""Who may make a request: callers with a key, and web pages."""

import grpc
import pytest

from plimsoll_proto.generation_pb2 import ModelInfoRequest
from plimsoll_proto.generation_pb2_grpc import GenerationServiceStub
from plimsoll_router.frontend.requests.service import Service
from tests.router.transport.harness import call_app, config_with
from tests.support.server import COMMAND, ForkedServer

CHROME = "Mozilla/5.0 (X11; Linux) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/140 Safari/537.36"
POWERSHELL = "Mozilla/5.0 (Windows NT; Windows NT 10.0; en-US) WindowsPowerShell/5.1"
REBOUND = {"host": "evil.example:3000"}
LOCAL = {"host": "localhost:3000", "user-agent": CHROME}
FOREIGN_PAGES = {
    "a rebound POST": REBOUND | {"origin": "http://evil.example:3000"},
    "a rebound GET": REBOUND | {"referer": "http://evil.example:3000/page"},
    "a rebound GET with no Referer": REBOUND | {"user-agent": CHROME},
    "a rebound GET over TLS": REBOUND | {"sec-fetch-site": "same-origin"},
    "a rebound tab": REBOUND | {"sec-fetch-site": "none", "sec-fetch-dest": "document"},
    "a sandboxed frame": LOCAL | {"origin": "null"},
    "another site": LOCAL | {"origin": "https://evil.example"},
    "another site's image": LOCAL | {"sec-fetch-site": "cross-site", "sec-fetch-dest": "image"},
    "a name that begins like ours": LOCAL | {"origin": "http://localhost.evil.example"},
    "a name that begins like an address": LOCAL | {"origin": "http://127.0.0.1.evil.example"},
    "a malformed origin": LOCAL | {"origin": "http://[::1"},
}
OTHER_CLIENTS = {
    "curl with any Host": REBOUND,
    "Node's fetch": REBOUND | {"sec-fetch-mode": "cors", "user-agent": "node"},
    "PowerShell": REBOUND | {"user-agent": POWERSHELL},
    "a typed address": LOCAL | {"sec-fetch-site": "none", "sec-fetch-dest": "document"},
    "a link to /docs": LOCAL
    | {"sec-fetch-site": "cross-site", "sec-fetch-dest": "document", "referer": "https://a.test/"},
    "the /docs page's GET": LOCAL | {"referer": "http://localhost:3000/docs"},
    "the /docs page's POST": LOCAL | {"origin": "http://localhost:3000"},
    "another local port": LOCAL | {"origin": "http://127.0.0.1:5173"},
    "capitals": {"host": "LOCALHOST:3000", "origin": "HTTP://LocalHost:3000"},
    "IPv6": {"host": "[::1]:3000", "origin": "http://[::1]:3000"},
    "IPv6 with no Referer": {"host": "[::1]:3000", "user-agent": CHROME},
}


def status(headers, **flags):
    """Of /metrics, on a router that has no model yet."""
    return call_app(Service(config_with(**flags)), "GET", "/metrics", headers=headers).status_code


@pytest.mark.parametrize("page", FOREIGN_PAGES)
def test_a_keyless_server_on_loopback_refuses_a_foreign_page(tiny_server, page):
    http, headers = tiny_server.http, FOREIGN_PAGES[page]
    for path in "/info", "/metrics", "/health", "/docs", "/v1/models":
        assert http.get(path, headers=headers).status_code == 403
    response = http.post("/v1/completions", json={"prompt": "x"}, headers=headers)
    assert response.status_code == 403
    assert "--cors-allow-origin" in response.json()["error"]["message"]


@pytest.mark.parametrize("client", OTHER_CLIENTS)
def test_it_answers_local_pages_and_other_clients(tiny_server, client):
    http, headers = tiny_server.http, OTHER_CLIENTS[client]
    for path in "/info", "/docs":
        assert http.get(path, headers=headers).status_code == 200
    assert http.post("/tokenize", json={"inputs": "x"}, headers=headers).status_code == 200


@pytest.mark.parametrize("page", [name for name in FOREIGN_PAGES if "rebound" in name])
def test_a_page_is_answered_if_it_is_allowed_or_loopback_is_not_the_only_guard(page):
    headers = FOREIGN_PAGES[page]
    assert status(headers, hostname="::1") == 403
    assert status(headers, cors_allow_origin=["http://evil.example:3001"]) == 403
    assert status(headers, cors_allow_origin=["HTTP://Evil.example:3000/"]) == 200
    assert status(headers, cors_allow_origin=["*"]) == 200
    assert status(headers, api_key=["key"]) == 200
    assert status(headers, hostname="0.0.0.0") == 200


def test_every_key_is_valid_over_http_and_grpc(tiny_model):
    command = COMMAND, "serve", "--api-key", "first,key", "--api-key", "second"
    expected = {"first,key": True, "second": True, "first": False, "key": False, "": False}
    with (
        ForkedServer(tiny_model, command=command, max_batch_total_tokens=64) as server,
        grpc.insecure_channel(server.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        for key, is_valid in expected.items():
            header = {"authorization": f"Bearer {key}".strip()}
            assert server.http.get("/info", headers=header).status_code == (
                200 if is_valid else 401
            )
            call = GenerationServiceStub(channel).ModelInfo.future(
                ModelInfoRequest(), metadata=[*header.items()]
            )
            assert call.code().name == ("OK" if is_valid else "UNAUTHENTICATED")
