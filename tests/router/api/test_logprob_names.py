from tests.router.api.outcomes import CHAT, COMPLETIONS
from tests.support.server import greedy

JAPANESE = "船の喫水線は、安全に積める重さを示す。"


def test_parts_of_characters_each_have_a_name_and_a_value_of_their_own(real_server):
    body = greedy(JAPANESE, 8, echo=True, logprobs=10)
    named, by_id = (
        real_server.post(COMPLETIONS, **body, **options)["choices"][0]["logprobs"]
        for options in ({}, {"return_tokens_as_token_ids": True})
    )
    columns = named["tokens"], named["token_logprobs"], named["top_logprobs"], by_id["top_logprobs"]
    for token, logprob, top, top_by_id in list(zip(*columns, strict=True))[1:]:
        assert len(top) in (10, 11)
        assert top[token] == logprob
        assert list(top.values()) == list(top_by_id.values())

    def raw(name):
        is_part = name.startswith("bytes:")
        return bytes.fromhex(name[6:].replace("\\x", "")) if is_part else name.encode()

    assert any(name.startswith("bytes:\\xe") for name in named["tokens"])
    before = b""
    for name, offset in zip(named["tokens"][:-8], named["text_offset"], strict=False):
        assert offset == len(before.decode(errors="ignore"))
        before += raw(name)
    assert before.decode() == JAPANESE


def test_chat_names_parts_of_characters_in_the_same_way(tiny_server):
    body = {"messages": [{"role": "user", "content": "x"}], "logprobs": True, "top_logprobs": 20}
    (choice,) = tiny_server.post(CHAT, **body, guided_choice=["🦑"])["choices"]
    *parts, _ = entries = choice["logprobs"]["content"]
    assert bytes(byte for part in parts for byte in part["bytes"]).decode() == "🦑"
    assert "".join(part["token"].removeprefix("bytes:") for part in parts) == r"\xf0\x9f\xa6\x91"
    assert {len({top["token"] for top in entry["top_logprobs"]}) for entry in entries} == {20}
