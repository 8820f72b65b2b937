"""A run of the OpenAI Agents SDK."""

import agents

from .weather import INSTRUCTIONS, MAX_TURNS, QUESTION, Forecast, get_weather


async def loop(route, model, is_streamed, is_structured):
    if route == "chat":
        agents.set_default_openai_api("chat_completions")
    agent = agents.Agent(
        name="Forecaster",
        model=model,
        instructions=INSTRUCTIONS,
        tools=[agents.function_tool(get_weather)],
        output_type=Forecast if is_structured else None,
    )
    pieces = []
    if is_streamed:
        result = agents.Runner.run_streamed(agent, QUESTION, max_turns=MAX_TURNS)
        events = [e.data async for e in result.stream_events() if e.type == "raw_response_event"]
        pieces = [event.delta for event in events if event.type == "response.output_text.delta"]
    else:
        result = await agents.Runner.run(agent, QUESTION, max_turns=MAX_TURNS)
    items = [item.raw_item for item in result.new_items if item.type == "reasoning_item"]
    reasoning = ["".join(part.text for part in item.content or item.summary) for item in items]
    return result.final_output, reasoning, pieces
