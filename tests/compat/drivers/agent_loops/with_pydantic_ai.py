"""A run of a pydantic-ai agent. The route is the prefix of its model's name."""

from pydantic_ai import Agent, ModelResponse, NativeOutput, ThinkingPart, UsageLimits

from .weather import INSTRUCTIONS, MAX_TURNS, QUESTION, Forecast, get_weather


async def loop(route, model, is_streamed, is_structured, is_native=False):
    output_type = NativeOutput(Forecast) if is_native else Forecast if is_structured else str
    agent = Agent(
        f"{route}:{model}", instructions=INSTRUCTIONS, tools=[get_weather], output_type=output_type
    )
    limits = UsageLimits(request_limit=MAX_TURNS)
    pieces = []
    if is_streamed:
        async with agent.run_stream(QUESTION, usage_limits=limits) as result:
            if is_structured:
                pieces = [partial async for partial in result.stream_output(debounce_by=None)]
            else:
                pieces = [text async for text in result.stream_text(delta=True, debounce_by=None)]
            answer = await result.get_output()
    else:
        result = await agent.run(QUESTION, usage_limits=limits)
        answer = result.output
    replies = [message for message in result.all_messages() if isinstance(message, ModelResponse)]
    parts = [part for reply in replies for part in reply.parts if isinstance(part, ThinkingPart)]
    return answer, [text_of(part) for part in parts], pieces


def text_of(part):
    """Of a reasoning item, `content` is the summary. The reasoning itself is kept aside."""
    return part.content or "".join(part.provider_details["raw_content"])
