"""Whether a reply format, learnt or given by the operator, is one that can be parsed."""

from plimsoll_router.reply_format import SLOT, CallFormat, ReplyFormat


def check_format(form: ReplyFormat) -> None:
    """Raises ValueError."""
    if form.reasoning is not None:
        _check_slots("reasoning", form.reasoning, {"reasoning"})
        if not all(map(str.strip, form.reasoning.split("$reasoning"))):
            raise ValueError("reasoning needs a mark before $reasoning, and one after it")
    if not form.content:
        raise ValueError("content needs at least one pattern")
    for content in form.content:
        _check_slots("content", content, {"content"})
    check_calls(form.calls)


def check_calls(form: CallFormat) -> None:
    if not form.call:
        raise ValueError("call needs at least one pattern")
    for name in "opening", "separator", "closing", "after_content", "end_of_turn":
        _check_slots(name, getattr(form, name) or "", set())
    if (form.after_content or "").strip():
        raise ValueError("after_content can only be white space")
    for call in form.call:
        _check_slots("call", call, {"arguments"}, {"name", "id", "index"})
        head, tail = call.split("$arguments")
        if "$name" not in call:
            raise ValueError("call needs $name")
        if not (form.opening + head).strip():
            raise ValueError("call needs something before $arguments")
        if form.arguments and ("$name" not in head or not tail.strip() or tail.strip()[0] == "$"):
            raise ValueError("with tagged arguments, call needs $name before and a mark after them")
    if arguments := form.arguments:
        _check_slots("separator", arguments.separator, set())
        if not arguments.quote.strip():
            raise ValueError("quote cannot be empty")
        for name, pattern in ("value", arguments.value), ("string", arguments.string):
            if pattern is None:
                continue
            _check_slots(name, pattern, {"value"}, {"key"})
            before, after = pattern.split("$value")
            if "$key" not in before or not before.rpartition("$key")[2].strip():
                raise ValueError(f"{name} needs $key, and a mark between that and $value")
            if name == "string" and (not after or after.lstrip().startswith("$")):
                raise ValueError("string needs a mark after $value")


def _check_slots(name: str, pattern: str, once: set[str], others: set[str] | None = None) -> None:
    slots = SLOT.findall(pattern)
    for slot in sorted(once):
        if slots.count(slot) != 1:
            raise ValueError(f"{name} needs ${slot}, once")
    if unknown := sorted(set(slots) - once - (others or set())):
        raise ValueError(f"{name} cannot have ${unknown[0]}")
