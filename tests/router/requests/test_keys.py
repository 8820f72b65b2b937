"""The keys file, as people write it, and the names that keys and certificates give."""

import asyncio
import re

import pytest

from plimsoll_proto.errors import StartError
from plimsoll_router.frontend.requests import keys as keys_module
from plimsoll_router.frontend.requests.keys import Keys
from plimsoll_router.frontend.transport.access import certificate_name, identify
from tests.router.transport.harness import config_with

SECRET = "s3cr3t"


def load(folder, content, **flags):
    (folder / "keys").write_bytes(content if isinstance(content, bytes) else content.encode())
    config = config_with(api_keys_file=folder / "keys", **flags)
    return config, Keys(config, list)


@pytest.mark.parametrize(
    "content",
    [
        "search: k1\nsearch: a2V5+/:#==\nAds.eu: k3\n",
        "\ufeffsearch: k1\r\n\r\nsearch: a2V5+/:#==\r\nAds.eu: k3",
        "# Teams\n  search=k1  # old\nsearch = a2V5+/:#==\nAds.eu:\tk3 \n",
        "search: \"k1\"\nsearch: 'a2V5+/:#=='\nAds.eu:k3\nAds.eu: k3\n",
    ],
)
def test_the_ways_to_write_a_file_give_the_same_keys(tmp_path, content):
    _, keys = load(tmp_path, content)
    found = [keys.caller_of(key) for key in (b"k1", b"a2V5+/:#==", b"k3", b"K1", b"", b"search")]
    assert found == ["search", "search", "Ads.eu", None, None, None]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        (" \r\n", "is empty"),
        (f"a: k\n{SECRET}\n", "line 2. Write NAME: KEY"),
        (f"{SECRET}==", "line 1. Write"),
        (f"{SECRET}=", "line 1. Write"),
        ("a:\n", "line 1. Write"),
        ('a: ""\n', "line 1. Write"),
        ("a: # none yet\n", "line 1. Write"),
        (f'a: "{SECRET}\n', "line 1. Write"),
        (f"a: {SECRET}, other\n", "line 1. Write"),
        (f"a: {SECRET}\u200b\n", "line 1. Write"),
        (f"team a: {SECRET}\n", "line 1. Write"),
        (f'{{"a": "{SECRET}"}}', "line 1. Write"),
        (f"a: {SECRET}\nb: {SECRET}", "line 2: an earlier line gives this key to another caller"),
        (f"ads: k\nAds: {SECRET}", "line 2: an earlier line has this name in another letter case"),
        *((f"a: {key}", "a placeholder or a list") for key in ("NULL", "${KEY}", "[b]", "b,c")),
        (f"sk-{3 * SECRET}: ads", "its name looks like a key"),
        (f"Anonymous: {SECRET}", "the name anonymous is reserved"),
        (f"a: {SECRET}".encode("utf-16"), "is not UTF-8"),
        (f"a: {SECRET}\n" * 30_000, "is over 256 KiB"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_file_stops_the_start_with_its_cause_and_no_key(tmp_path, content, cause):
    with pytest.raises(StartError, match=re.escape(cause)) as caught:
        load(tmp_path, content)
    assert SECRET not in str(caught.value).replace(str(tmp_path), "")


@pytest.mark.parametrize("name", ["missing", "."])
def test_a_path_that_is_no_file_stops_the_start(tmp_path, name):
    with pytest.raises(StartError, match="cannot be read"):
        Keys(config_with(api_keys_file=tmp_path / name), list)


def test_a_file_with_no_keys_lets_nobody_in(tmp_path):
    config, keys = load(tmp_path, "# Nobody yet\n")
    assert identify(config, keys, b"", b"", None) is None


def test_half_a_key_in_a_file_that_is_being_written_is_never_valid(tmp_path, monkeypatch):
    _, keys = load(tmp_path, "a: old")
    reads, valid = [b"a: n", b"a: ne", b"a: new", b"a: new"], []

    def read(_):
        valid.append([key for key in (b"old", b"n", b"ne", b"new") if keys.caller_of(key)])
        return reads.pop(0)

    monkeypatch.setattr(keys_module, "_read", read)
    monkeypatch.setattr(keys_module, "POLL_SECONDS", 0)
    with pytest.raises(IndexError):
        asyncio.run(keys.watch())
    assert valid == 4 * [[b"old"]] + [[b"new"]]


@pytest.mark.parametrize(
    ("authorization", "api_key", "certificate", "caller"),
    [
        (b"Bearer named", b"", None, "team"),
        (b"bearer placeholder", b"named", None, "team"),
        (b"Bearer both", b"", None, "team"),
        (b"Bearer flag", b"", None, "default"),
        (b"Bearer flag", b"", "service", "service"),
        (b"Bearer named", b"", "gateway", "team"),
        (b"Bearer wrong", b"", "service", None),
        (b"", b"", "service", None),
    ],
)
def test_a_named_key_goes_before_a_certificate_and_that_before_the_flags_key(
    tmp_path, authorization, api_key, certificate, caller
):
    config, keys = load(tmp_path, "team: named\nteam: both", api_key=["flag", "both"])
    assert identify(config, keys, authorization, api_key, certificate) == caller


def test_a_certificates_name_is_bounded_plain_and_never_anothers():
    assert certificate_name(["", "spiffe://mesh/ns/ads"]) == "spiffe://mesh/ns/ads"
    given = ["a b\nc", "a%20b%0Ac", "anonymous", "CN=anonymous", "x" * 300, "x" * 301, "船" * 64]
    names = [certificate_name([each]) for each in given]
    assert len({*names, "anonymous"}) == len(given) + 1
    assert all(re.fullmatch(r"[!-~]{1,128}", name) for name in names)
