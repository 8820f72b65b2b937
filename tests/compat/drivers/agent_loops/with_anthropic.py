"""A tool loop by the `anthropic` client: written out, or left to its tool runner."""

import anthropic

from .weather import INSTRUCTIONS, MAX_TURNS, QUESTION, TOOL, Forecast, get_weather


async def read(stream, pieces):
    pieces += [piece async for piece in stream.text_stream]
    return await stream.get_final_message()


async def messages(client, options, is_streamed, pieces):
    tool = {"name": TOOL["name"], "description": TOOL["description"]}
    options["tools"] = [tool | {"input_schema": TOOL["parameters"]}]
    create = client.messages.parse if "output_format" in options else client.messages.create
    for _ in range(MAX_TURNS):
        if is_streamed:
            async with client.messages.stream(**options) as stream:
                message = await read(stream, pieces)
        else:
            message = await create(**options)
        yield message
        results = [
            {"type": "tool_result", "tool_use_id": block.id, "content": get_weather(**block.input)}
            for block in message.content
            if block.type == "tool_use"
        ]
        options["messages"] += [
            {"role": "assistant", "content": message.content},
            {"role": "user", "content": results},
        ]


async def tool_runner(client, options, is_streamed, pieces):
    @anthropic.beta_async_tool(name=TOOL["name"], description=TOOL["description"])
    async def tool(city: str, days: int) -> str:
        return get_weather(city, days)

    runner = client.beta.messages.tool_runner(
        tools=[tool], stream=is_streamed, max_iterations=MAX_TURNS, **options
    )
    async for turn in runner:
        yield await read(turn, pieces) if is_streamed else turn


async def loop(route, model, is_streamed, is_structured):
    options = {"model": model, "max_tokens": 1024, "system": INSTRUCTIONS}
    options["messages"] = [{"role": "user", "content": QUESTION}]
    if is_structured:
        options["output_format"] = Forecast
    turns = {"messages": messages, "tool_runner": tool_runner}[route]
    reasoning, pieces = [], []
    async with anthropic.AsyncAnthropic() as client:
        async for message in turns(client, options, is_streamed, pieces):
            reasoning += [block.thinking for block in message.content if block.type == "thinking"]
    text = "".join(block.text for block in message.content if block.type == "text")
    return message.parsed_output if is_structured else text, reasoning, pieces
