"""The members of an object, in any order: each at most once, and every required one."""

from collections.abc import Sequence
from typing import NamedTuple

from plimsoll_router.frontend.requests.reply_grammar.builder import Builder, either

# A rule's parameter has one bit for each member that has been written.
_BITS = 64


class Member(NamedTuple):
    rule: str  # a sequence of symbols
    is_required: bool


def in_any_order(
    builder: Builder, members: Sequence[Member], other: str | None, separator: str
) -> str:
    """`other` is a member that the schema does not name, if it allows those."""
    required = [member.rule for member in members if member.is_required]
    optional = [member.rule for member in members if not member.is_required]
    # Past the parameter's bits, required members come first and in order, and others may repeat.
    required, ordered = required[:_BITS], required[_BITS:]
    counted = [*required, *optional][:_BITS]
    repeated = [*optional[_BITS - len(required) :], *filter(None, [other])]
    if not counted:
        return f"({other} ({separator} {other})*)?" if other else '""'
    if len(counted) == 1 and not repeated:
        return counted[0] if required else f"({counted[0]})?"

    one, more = builder.new_name(), builder.new_name()
    choices = [
        f"{rule} {more}::set_bit({bit}) %if bit_clear({bit})" for bit, rule in enumerate(counted)
    ]
    has_more = f"%if not(is_ones([0:{len(counted)}]))"
    if repeated:
        choices.append(f"{builder.rule(either(repeated))} {more}::_")
        has_more = ""
    is_complete = f"%if is_ones([0:{len(required)}])" if required else ""
    builder.define(f"{one}::_", " | ".join(choices))
    builder.define(
        f"{more}::_", f'"" {is_complete} | {builder.rule(separator)} {one}::_ {has_more}'
    )
    start = builder.rule(f"{one}::0x0")
    return f" {separator} ".join([*ordered, start]) + "?" * (not required)
