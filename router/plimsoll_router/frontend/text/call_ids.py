"""The ids of tool calls. One that the model wrote travels inside the id that the client gets."""

import hashlib
import re

_WITH_WRITTEN_ID = re.compile(r"call_[0-9a-f]{24}-(.+)", re.DOTALL)


def new_call_id(unique: str, written: str | None) -> str:
    """`unique` is any text that no other call has. A model's own ids may repeat."""
    own = "call_" + hashlib.blake2b(unique.encode(), digest_size=12).hexdigest()
    return f"{own}-{written}" if written else own


def written_id(call_id: str) -> str | None:
    """The id that the model wrote, if `call_id` came from `new_call_id` with one."""
    match = _WITH_WRITTEN_ID.fullmatch(call_id)
    return match[1] if match else None
