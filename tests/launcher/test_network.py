import socket

import psutil

from plimsoll_launcher.nodes.network import interface_of, meeting_host


def test_each_address_leads_to_its_interface():
    for name, addresses in psutil.net_if_addrs().items():
        for family in (socket.AF_INET, socket.AF_INET6):
            if first := next((each.address for each in addresses if each.family == family), None):
                assert interface_of(first.partition("%")[0]) == name
    assert interface_of("192.0.2.255") is None


def test_a_leader_on_loopback_listens_only_there():
    assert [*map(meeting_host, ("localhost", "127.0.0.2", "[::1]"))] == [
        "127.0.0.1",
        "127.0.0.2",
        "::1",
    ]
    assert meeting_host("leader-0.group.default") in ("::", "0.0.0.0")
