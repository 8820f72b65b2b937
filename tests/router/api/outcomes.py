"""Asks for one response on either OpenAI route, and checks that its stream says the same."""

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
PROMPTS = {CHAT: {"messages": [{"role": "user", "content": "x"}]}, COMPLETIONS: {"prompt": "x"}}


def outcomes(server, path, **options):
    """Each choice's text and finish reason."""
    body = PROMPTS[path] | {"max_tokens": 200, "seed": 0} | options
    choices = server.post(path, **body)["choices"]
    whole = [(_text(choice, "message"), choice["finish_reason"]) for choice in choices]
    *chunks, _ = server.stream(path, **body, stream=True)
    for index, (text, reason) in enumerate(whole):
        parts = [c for chunk in chunks for c in chunk["choices"] if c["index"] == index]
        assert "".join(_text(part, "delta") for part in parts) == text
        assert [part["finish_reason"] for part in parts] == [None] * (len(parts) - 1) + [reason]
    return whole


def outcome(server, path, **options):
    (only,) = outcomes(server, path, **options)
    return only


def _text(choice, key):
    return choice["text"] if "text" in choice else choice[key]["content"]
