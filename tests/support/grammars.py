"""Grammars that are costly, each in its own way."""

import json
import random
import string

# Every way to split a text into words is a parse, so each mask costs more than the one before.
AMBIGUOUS = "start: w+\nw: c+\nc: /[a-z ]/"


def tools(count, parameters, salt=""):
    """In OpenAI's shape. With 128 of them, each parameter adds 0.7 MiB to the compiled grammar."""

    def tool(index):
        kinds = [
            {"type": "string", "maxLength": 3},
            {"type": "integer", "minimum": 0, "maximum": 100 + index},
            {"enum": [f"a{index}", "b"]},
            {"type": "boolean"},
        ]
        fields = {f"p{salt}{index}_{at}": kinds[at % 4] for at in range(parameters)}
        schema = {"type": "object", "properties": fields, "required": list(fields)}
        return {"type": "function", "function": {"name": f"t{salt}_{index}", "parameters": schema}}

    return [tool(index) for index in range(count)]


def slow_schema(salt, integers=800):
    """Each bounded integer takes about half a millisecond and 16 KiB to compile."""
    fields = {
        f"f{at}": {"type": "integer", "minimum": -7919 * at, "maximum": 10**12 + 104729 * at + salt}
        for at in range(integers)
    }
    return {"type": "object", "properties": fields, "required": list(fields)}


def heavy(mebibytes, salt=0):
    """Takes about this much memory but little time to compile, and begins with endless digits."""
    letters = "".join(random.Random(salt).choices(string.ascii_lowercase, k=1750 * mebibytes))
    return f'start: /[0-9]{{100000}}/ PART\nPART: %regex {{"substring_chars": "{letters}"}}'


def as_lark(schema):
    return f"start: %json {json.dumps(schema | {'x-guidance': {'whitespace_flexible': False}})}"
