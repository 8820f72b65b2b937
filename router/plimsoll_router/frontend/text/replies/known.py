"""Reply formats that are written by hand, for what probing cannot describe or got wrong."""

from dataclasses import replace

from plimsoll_router.reply_format import JSON_CALLS, ArgumentFormat, CallFormat, ReplyFormat

THINK_TAGS = "<think>\n$reasoning\n</think>\n\n"
JSON_IN_TAGS = CallFormat(
    (f"<tool_call>\n{JSON_CALLS.call[0]}\n</tool_call>",), separator="\n", after_content="\n"
)
_PARAMETER = "<parameter=$key>\n$value\n</parameter>\n"
FUNCTION_TAGS = replace(
    JSON_IN_TAGS,
    call=("<tool_call>\n<function=$name>\n$arguments</function>\n</tool_call>",),
    arguments=ArgumentFormat(_PARAMETER, _PARAMETER),
    after_content="\n\n",
)

# gpt-oss. Its template writes the recipient before the channel, and the model mostly after it.
_NEXT_MESSAGE = "<|end|><|start|>assistant"
_RECIPIENTS = (
    " to=functions.$name<|channel|>commentary",
    "<|channel|>commentary to=functions.$name",
    "<|channel|>analysis to=functions.$name",
)
HARMONY = ReplyFormat(
    reasoning=f"<|channel|>analysis<|message|>$reasoning{_NEXT_MESSAGE}",
    content=(
        "<|channel|>final<|message|>$content",
        "<|channel|>final <|constrain|>json<|message|>$content",
        "<|channel|>final json<|message|>$content",
        f"<|channel|>commentary<|message|>$content{_NEXT_MESSAGE}",
    ),
    calls=CallFormat(
        tuple(
            f"{recipient}{content_type}<|message|>$arguments"
            for recipient in _RECIPIENTS
            for content_type in (" json", " <|constrain|>json", "")
        ),
        end_of_turn="<|call|>",
    ),
)

# By the names of vLLM's tool call parsers, apart from the first.
BY_NAME = {
    "json": ReplyFormat(),
    "hermes": ReplyFormat(THINK_TAGS, calls=JSON_IN_TAGS),
    "qwen3_xml": ReplyFormat(THINK_TAGS, calls=FUNCTION_TAGS),
    "openai": HARMONY,
}
