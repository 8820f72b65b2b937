"""Chat templates, one for each way in which models write reasoning and tool calls."""

from typing import NamedTuple


class Sample(NamedTuple):
    source: str
    # The marks that may be added tokens.
    marks: tuple[str, ...] = ()


def _template(assistant, prompt="", macros=""):
    return (
        macros + "{% for tool in tools or [] %}Tool: {{ tool | tojson }}\n{% endfor %}"
        "{% for m in messages %}<s>{{ m.role }}\n{% if m.role != 'assistant' %}{{ m.content }}"
        "{% else %}" + assistant + "{% endif %}</s>{% endfor %}"
        "{% if add_generation_prompt %}<s>assistant\n" + prompt + "{% endif %}"
    )


def _calls(call, opening="", separator="", closing=""):
    """The three around a call are the text of Jinja strings, which keeps their newlines."""
    return (
        "{% for c in m.tool_calls or [] %}{% set name = c.function.name %}"
        "{% set arguments = c.function.arguments %}"
        f"{{{{ '{opening}' if loop.first else '{separator}' }}}}{call}"
        f"{{{{ '{closing}' if loop.last }}}}{{% endfor %}}"
    )


def _each(argument):
    return "{% for key, value in arguments.items() %}" + argument + "{% endfor %}"


def _thinking(opening, closing):
    text = f"{{{{ '{opening}' + m.reasoning_content + '{closing}' }}}}"
    return "{% if m.reasoning_content %}" + text + "{% endif %}"


_CONTENT = "{{ m.content }}"
_PADDED_CONTENT = "{{ m.content }}{{ '\n\n' if m.content and m.tool_calls }}"
_THINK = _thinking("<think>\n", "\n</think>\n\n")
_RAW_OR_JSON = "{{ value if value is string else value | tojson }}"
_QUOTED_BY_MARK = (
    "{% macro write(v) %}{% if v is string %}<|q|>{{ v }}<|q|>{% elif v is mapping %}{{ '{' }}"
    "{% for k, x in v | dictsort %}{{ k }}:{{ write(x) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif v is sequence %}[{% for x in v %}{{ write(x) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
_NEXT = "<|end|><|start|>assistant"

SAMPLES = {
    "JSON in tags": Sample(
        _template(
            _THINK
            + _PADDED_CONTENT
            + _calls("<tool_call>\n{{ c.function | tojson }}\n</tool_call>", separator="\n")
        ),
        ("<think>", "</think>", "<tool_call>", "</tool_call>"),
    ),
    "bare JSON": Sample(
        _template(
            "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
            "{{ {'name': f.name, 'parameters': f.arguments} | tojson }}"
            "{% else %}{{ m.content }}{% endif %}"
        )
    ),
    "a bare list after content": Sample(
        _template(_PADDED_CONTENT + _calls("{{ c.function | tojson }}", "[", ", ", "]"))
    ),
    "a list after a token, with ids": Sample(
        _template(
            _thinking("[THINK]", "[/THINK]")
            + _CONTENT
            + _calls("{{ dict(c.function, id=c.id) | tojson }}", "[CALLS] [", ", ", "]")
        ),
        ("[THINK]", "[/THINK]", "[CALLS]"),
    ),
    "tokens between name, id and arguments": Sample(
        _template(
            _CONTENT + _calls("[CALL]{{ name }}[ID]{{ c.id }}[ARGS]{{ arguments | tojson }}")
        ),
        ("[CALL]", "[ID]", "[ARGS]"),
    ),
    "the name last, and indented": Sample(
        _template(
            _CONTENT + _calls("<run>{{ c.function | tojson(indent=2, sort_keys=true) }}</run>")
        ),
        ("<run>", "</run>"),
    ),
    "function and parameter tags": Sample(
        _template(
            "<think>\n{{ m.reasoning_content }}\n</think>\n\n"
            + _PADDED_CONTENT
            + _calls(
                "<tool_call>\n<function={{ name }}>\n"
                + _each("<parameter={{ key }}>\n" + _RAW_OR_JSON + "\n</parameter>\n")
                + "</function>\n</tool_call>",
                separator="\n",
            ),
            prompt="<think>\n{% if not enable_thinking %}{{ '\n</think>\n\n' }}{% endif %}",
        ),
        ("<think>", "</think>", "<tool_call>", "</tool_call>"),
    ),
    "values as Python prints them": Sample(
        _template(
            _CONTENT
            + _calls('<use tool="{{ name }}">' + _each("<{{ key }}>{{ value }}</v>") + "</use>")
        )
    ),
    "key and value tags": Sample(
        _template(
            _thinking("<ponder>", "</ponder>")
            + _CONTENT
            + _calls(
                "<call>{{ name }}\n"
                + _each("<key>{{ key }}</key>\n<value>" + _RAW_OR_JSON + "</value>\n")
                + "</call>",
                "\n",
                "\n",
            )
        ),
        ("<ponder>", "</ponder>", "<call>", "</call>", "<key>", "</key>", "<value>", "</value>"),
    ),
    "tags that tell strings from other values": Sample(
        _template(
            _CONTENT
            + _calls(
                '<｜invoke name="{{ name }}">\n'
                + _each(
                    '<｜arg name="{{ key }}" string="{{ value is string | tojson }}">'
                    + _RAW_OR_JSON
                    + "</｜arg>\n"
                )
                + "</｜invoke>",
                "<｜calls>\n",
                "\n",
                "\n</｜calls>",
            )
        ),
        ("<｜calls>", "</｜calls>"),
    ),
    "a section of fenced JSON, given as text": Sample(
        _template(
            _CONTENT
            + _calls(
                "<｜call｜>function<｜sep｜>{{ name }}:{{ loop.index0 }}\n"
                "{{ '```json\n' + arguments + '\n```' }}<｜/call｜>",
                "<｜calls｜>",
                "\n",
                "<｜/calls｜>",
            )
        ),
        ("<｜calls｜>", "<｜/calls｜>", "<｜call｜>", "<｜/call｜>", "<｜sep｜>"),
    ),
    "strings between marks, and content last": Sample(
        _template(
            _thinking("<|lane>thought\n", "\n<lane|>")
            + _calls("<|call>call:{{ name }}{{ write(arguments) }}<call|>")
            + _CONTENT,
            macros=_QUOTED_BY_MARK,
        ),
        ("<|lane>", "<lane|>", "<|call>", "<call|>", "<|q|>"),
    ),
    "Python calls, and content in tags": Sample(
        _template(
            "{% if m.content %}<|say|>{{ m.content }}<|said|>{% endif %}"
            + _calls(
                "{{ name }}("
                + _each("{{ key }}={{ value | tojson }}{{ ', ' if not loop.last }}")
                + ")",
                "<|do|>[",
                ", ",
                "]<|done|>",
            )
        ),
        ("<|say|>", "<|said|>", "<|do|>", "<|done|>"),
    ),
    "channels": Sample(
        _template(
            _thinking("<|channel|>analysis<|message|>", _NEXT)
            + "{% if m.tool_calls %}{% if m.content %}"
            + f"<|channel|>commentary<|message|>{_CONTENT}{_NEXT}"
            + "{% endif %}{% set f = m.tool_calls[0].function %}"
            "<|channel|>commentary to=functions.{{ f.name }} <|constrain|>json<|message|>"
            "{{ f.arguments | tojson(separators=(',', ':')) }}<|call|>"
            "{% else %}<|channel|>final<|message|>{{ m.content }}{% endif %}"
        ),
        ("<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|constrain|>", "<|call|>"),
    ),
}
