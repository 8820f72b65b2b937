"""`--reply-format`: a known format's name, or JSON that replaces parts of what was learnt."""

from dataclasses import asdict
from pathlib import Path

from pydantic import ConfigDict, TypeAdapter, ValidationError

from plimsoll_proto.errors import StartError, os_reason
from plimsoll_router.frontend.text.replies.checking import check_format
from plimsoll_router.frontend.text.replies.known import BY_NAME
from plimsoll_router.reply_format import ReplyFormat

_OBJECT = TypeAdapter(dict[str, object])
_FORMATS = TypeAdapter(list[ReplyFormat], config=ConfigDict(extra="forbid"))


def overridden(learnt: ReplyFormat, given: str) -> ReplyFormat:
    if named := BY_NAME.get(given.strip().lower()):
        return named
    try:
        text = given if given.lstrip().startswith("{") else Path(given).read_text("utf-8-sig")
        (form,) = _FORMATS.validate_python([asdict(learnt) | _OBJECT.validate_json(text)])
        check_format(form)
    except OSError as error:
        problem = f"it is not JSON or one of {', '.join(BY_NAME)}. As a file: {os_reason(error)}"
    except ValidationError as error:
        first = error.errors()[0]
        problem = f"{'.'.join(map(str, first['loc'][1:]))}: {first['msg']}".removeprefix(": ")
    except ValueError as error:
        problem = str(error)
    else:
        return form
    raise StartError(f"--reply-format cannot be used: {problem}.")
