"""A tool loop by the `openai` client, which sends each reply back as it came."""

import json

import openai

from .weather import (
    INSTRUCTIONS,
    MAX_TURNS,
    QUESTION,
    TOOL,
    Forecast,
    WeatherArguments,
    get_weather,
)


async def chat(client, model, is_streamed, is_structured):
    messages = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": QUESTION}]
    options = {"model": model, "tools": [{"type": "function", "function": TOOL}]}
    create = client.chat.completions.create
    if is_structured:
        tool = openai.pydantic_function_tool(WeatherArguments, name=TOOL["name"])
        options |= {"tools": [tool], "response_format": Forecast}
        create = client.chat.completions.parse
    reasoning, pieces = [], []
    for _ in range(MAX_TURNS):
        if is_streamed:
            async with client.chat.completions.stream(messages=messages, **options) as stream:
                pieces += [event.delta async for event in stream if event.type == "content.delta"]
                completion = await stream.get_final_completion()
        else:
            completion = await create(messages=messages, **options)
        message = completion.choices[0].message
        reasoning.append(message.reasoning)
        messages.append(message)
        for call in message.tool_calls or []:
            result = get_weather(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return message.parsed if is_structured else message.content, reasoning, pieces


async def responses(client, model, is_streamed, is_structured):
    items = [{"role": "user", "content": QUESTION}]
    options = {
        "model": model,
        "instructions": INSTRUCTIONS,
        "tools": [{"type": "function", **TOOL}],
    }
    create = client.responses.create
    if is_structured:
        options["text_format"] = Forecast
        create = client.responses.parse
    reasoning, pieces = [], []
    for _ in range(MAX_TURNS):
        if is_streamed:
            async with client.responses.stream(input=items, **options) as stream:
                pieces += [e.delta async for e in stream if e.type == "response.output_text.delta"]
                response = await stream.get_final_response()
        else:
            response = await create(input=items, **options)
        items += response.output
        for item in response.output:
            if item.type == "reasoning":
                reasoning += [part.text for part in item.content]
            elif item.type == "function_call":
                result = get_weather(**json.loads(item.arguments))
                items.append(
                    {"type": "function_call_output", "call_id": item.call_id, "output": result}
                )
    return response.output_parsed if is_structured else response.output_text, reasoning, pieces


async def loop(route, **options):
    async with openai.AsyncOpenAI() as client:
        return await {"chat": chat, "responses": responses}[route](client, **options)
