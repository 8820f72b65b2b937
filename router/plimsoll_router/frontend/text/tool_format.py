"""How a tool call is written. The prompt, the grammar and the parser have to agree on it."""

import json
from typing import Any

OPENING_TAG, CLOSING_TAG = "<tool_call>", "</tool_call>"


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
