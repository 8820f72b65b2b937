"""From a conversation and its tools to the one request: the prompt, the grammar and the parser."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from plimsoll_router.errors import InvalidRequestError
from plimsoll_router.frontend.requests.constraint import Constraint, check_size
from plimsoll_router.frontend.requests.model import Model
from plimsoll_router.frontend.requests.reply_grammar.arguments import ArgumentGrammar
from plimsoll_router.frontend.requests.reply_grammar.builder import Builder
from plimsoll_router.frontend.requests.reply_grammar.reply import AllowedTokens, ReplyGrammar
from plimsoll_router.frontend.requests.reply_grammar.schemas import ToolSchema, to_bytes
from plimsoll_router.frontend.requests.request import GenerationRequest, ReasoningBudget
from plimsoll_router.frontend.requests.schema import adjusted
from plimsoll_router.frontend.requests.tools import Toolbox
from plimsoll_router.frontend.text.conversation import Chat
from plimsoll_router.frontend.text.replies.arguments import ArgumentTypes
from plimsoll_router.frontend.text.replies.options import ReplyOptions, Start
from plimsoll_router.frontend.text.replies.patterns import spelling
from plimsoll_router.frontend.text.replies.syntax import Syntax
from plimsoll_router.frontend.text.replies.tokens import ReplyTokens

# Enough of a prompt's end to hold the marks of reasoning.
_END_CHARACTERS = 256


def thinking_switch(is_enabled: bool) -> dict[str, Any]:
    """The template's variables. DeepSeek's and Granite's templates read the second."""
    return {"enable_thinking": is_enabled, "thinking": is_enabled}


def with_effort(variables: Mapping[str, Any], effort: str | None) -> dict[str, Any]:
    """A client's own switch for thinking wins over what its effort implies."""
    if effort is None:
        return dict(variables)
    switch = variables.get("enable_thinking", variables.get("thinking", effort != "none"))
    return {**thinking_switch(switch), **variables, "reasoning_effort": effort}


def with_tools(chat: Chat, toolbox: Toolbox) -> Chat:
    return replace(chat, tools=[tool.definition for tool in toolbox.shown] or chat.tools)


def chat_request(
    model: Model,
    chat: Chat,
    toolbox: Toolbox,
    options: GenerationRequest,
    thinking_budget: int | None = None,
) -> GenerationRequest:
    """`options` has all but the prompt. Its constraint is for the content alone."""
    if options.stop and toolbox.must_call:
        problem = "could cut a tool call short, so it needs `tool_choice` auto"
        raise InvalidRequestError("stop", problem)
    if thinking_budget is not None and thinking_budget < 0:
        problem = f"must be at least 0. Given: {thinking_budget}"
        raise InvalidRequestError("thinking_token_budget", problem)
    tokens, prompt = model.reply_tokens, model.chat.render(with_tools(chat, toolbox))
    start = reply_start(tokens.syntax, chat, prompt.text)
    reply, constraint = reply_rules(tokens, start, toolbox, options, thinking_budget is not None)
    budget = None
    if constraint and (reply.may_open_reasoning or start is Start.IN_REASONING):
        budget = ReasoningBudget(
            tokens=thinking_budget,
            leaves_room=reply.must_call or reply.is_constrained,
            opening=None if start is Start.IN_REASONING else tokens.reasoning_opening,
            padding=tokens.reasoning_padding,
            closing=tokens.reasoning_closing,
        )
    return replace(
        options,
        prompts=[prompt],
        begins_message=not chat.continue_final_message,
        constraint=constraint,
        reports_incomplete=reply.is_constrained,  # the parser checks calls
        shown_tokens=tokens.shown(toolbox.is_active),
        reply=reply,
        reasoning_budget=budget,
    )


def reply_rules(
    tokens: ReplyTokens,
    start: Start,
    toolbox: Toolbox,
    options: GenerationRequest,
    has_budget: bool = False,
) -> tuple[ReplyOptions, Constraint | None]:
    """What the parser needs, and the grammar of the whole reply if it needs one."""
    syntax, builder = tokens.syntax, Builder(tokens.ids)
    answer = None if toolbox.must_call else options.constraint
    rules, types = _arguments(builder, tokens, toolbox)
    is_free = not (answer or toolbox.must_call)
    reply = ReplyOptions(
        syntax,
        start,
        types,
        toolbox.must_call,
        is_constrained=answer is not None,
        has_exact_padding=answer is not None and not answer.is_json,
        content_follows_calls=is_free and _content_follows(syntax, toolbox, options),
        hidden_marks=tokens.hidden_marks(bool(rules)) if options.skip_special_tokens else (),
    )
    may_reason = reply.may_open_reasoning or start is Start.IN_REASONING
    has_marks = syntax.contents or (syntax.reasoning and start is not Start.IN_CONTENT)
    if not (rules or (answer and has_marks) or (has_budget and may_reason)):
        return reply, answer
    marks = AllowedTokens(tokens.marks_in_reasoning, tokens.marks_in_content(reply))
    ReplyGrammar(builder, reply, rules, marks, toolbox.is_parallel).write()
    if answer is not None:
        has_strict_tool = any(tool.is_strict for tool in toolbox.callable)
        field = f"tools` or `{answer.field}" if has_strict_tool else answer.field
        return reply, replace(answer, field=field, outer=builder.source())
    field = "tools" if rules else "thinking_token_budget"
    return reply, Constraint(field, "lark", "", builder.source(), is_open_ended=is_free)


def _content_follows(syntax: Syntax, toolbox: Toolbox, options: GenerationRequest) -> bool:
    calls = syntax.format.calls
    # If only another call may follow, a model that has more to say repeats its call instead.
    could_repeat = toolbox.is_parallel and calls.separator is not None and not calls.closing
    is_safer = could_repeat and not syntax.calls[0].is_anchored
    return calls.content_follows or is_safer or options.min_new_tokens > 0


def _arguments(
    builder: Builder, tokens: ReplyTokens, toolbox: Toolbox
) -> tuple[dict[str, str], dict[str, ArgumentTypes]]:
    rules, types, size = {}, {}, 0
    grammar = ArgumentGrammar(builder, tokens.syntax, tokens.marks_in_strings)
    for tool in toolbox.callable:
        # Where calling is optional, one keyword in one tool should not fail every request.
        is_strict = tool.is_strict or toolbox.must_call
        schema = adjusted("tools", tool.schema, is_strict, is_for_tool=True)
        size += len(to_bytes(schema))
        check_size("tools", size)
        rules[tool.name], types[tool.name] = grammar.of(
            ToolSchema(schema, is_strict, builder.charge)
        )
    return rules, types


def reply_start(syntax: Syntax, chat: Chat, prompt: str) -> Start:
    reasoning = syntax.reasoning
    if reasoning is None or reasoning.end is None:
        return Start.IN_CONTENT if chat.continue_final_message else Start.BEGINNING
    if chat.continue_final_message:
        written = chat.messages[-1].text.lstrip()
        is_open = written.startswith(spelling(reasoning.opening).lstrip())
        if is_open and reasoning.end.text not in written:
            return Start.IN_REASONING
        if written and not written.rstrip().endswith(spelling(reasoning.closing)):
            return Start.IN_CONTENT
    end = "".join(prompt[-_END_CHARACTERS:].split())
    if end.endswith("".join(spelling(reasoning.opening).split())):
        return Start.IN_REASONING
    # gpt-oss closes reasoning as it closes any message.
    is_closed = not reasoning.rest and end.endswith(reasoning.end.text)
    return Start.AFTER_REASONING if is_closed else Start.BEGINNING
