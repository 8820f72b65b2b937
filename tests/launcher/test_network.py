import asyncio
import socket

import psutil
import pytest

from plimsoll_launcher.nodes import link as links
from plimsoll_launcher.nodes import network
from plimsoll_launcher.nodes.network import interface_of, rendezvous_host


def test_each_address_leads_to_its_interface():
    for name, addresses in psutil.net_if_addrs().items():
        for family in (socket.AF_INET, socket.AF_INET6):
            if first := next((each.address for each in addresses if each.family == family), None):
                assert interface_of(first.partition("%")[0]) == name
    assert interface_of("192.0.2.255") is None


EVERY_INTERFACE = "::" if socket.has_dualstack_ipv6() else "0.0.0.0"


@pytest.mark.parametrize(
    ("leader", "hostname", "expected"),
    [
        ("LocalHost", "0.0.0.0", "127.0.0.1"),
        ("127.0.0.2", "127.0.0.1", "127.0.0.2"),
        ("[::1]", "127.0.0.1", "::1"),
        ("10.0.0.1", "127.0.0.1", "10.0.0.1"),
        ("leader.example", "0.0.0.0", "10.0.0.1"),
        ("loopback.example", "127.0.0.1", "127.0.0.3"),
        # The leader does not have the address that the workers will call.
        ("nat.example", "10.0.0.1", "10.0.0.1"),
        ("not-yet.example", "127.0.0.1", EVERY_INTERFACE),
        ("this-machine", "127.0.0.1", EVERY_INTERFACE),
    ],
)
def test_a_leader_listens_only_where_its_workers_will_call(monkeypatch, leader, hostname, expected):
    names = {
        "leader.example": ["10.0.0.1"],
        "loopback.example": ["127.0.0.3"],
        "nat.example": ["192.0.2.255"],
        "this-machine": ["127.0.1.1"],
    }
    monkeypatch.setattr(
        socket,
        "getaddrinfo",
        lambda name, *_, **__: [(0, 0, 0, "", (each, 0)) for each in names.get(name, [])],
    )
    monkeypatch.setattr(socket, "gethostname", lambda: "this-machine")
    monkeypatch.setattr(network, "is_local", lambda a: a.startswith(("127.", "10.", "::1")))
    assert rendezvous_host(leader, hostname) == expected


@pytest.mark.parametrize(
    ("startup_timeout", "is_serving", "seconds"),
    [(3600, False, 60), (30, False, 15), (30, True, 4)],
)
def test_a_node_may_be_silent_for_longer_while_it_starts(
    monkeypatch, startup_timeout, is_serving, seconds
):
    ticks, plain_timeout = [], asyncio.timeout
    monkeypatch.setattr(asyncio, "timeout", lambda tick: ticks.append(tick) or plain_timeout(0))

    async def hear_nothing(address):
        link = links.Link(*await asyncio.open_connection(*address))
        link.begin_starting(startup_timeout)
        if is_serving:
            link.begin_serving()
        with pytest.raises(links.LinkLostError, match=f"silent for {seconds} s"):
            await link.receive()
        link.close()

    with socket.create_server(("127.0.0.1", 0)) as silent:
        asyncio.run(hear_nothing(silent.getsockname()))
    assert sum(ticks) == seconds
