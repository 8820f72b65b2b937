"""A tool loop by LiteLLM. The route is the prefix of its model's name."""

import json

import litellm

from .weather import INSTRUCTIONS, MAX_TURNS, QUESTION, TOOL, Forecast, get_weather


async def loop(route, model, is_streamed, is_structured):
    messages = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": QUESTION}]
    options = {"model": f"{route}/{model}", "tools": [{"type": "function", "function": TOOL}]}
    if is_structured:
        options["response_format"] = Forecast
    reasoning, pieces = [], []
    for _ in range(MAX_TURNS):
        response = await litellm.acompletion(messages=messages, stream=is_streamed, **options)
        if is_streamed:
            chunks = [chunk async for chunk in response]
            pieces += [choice.delta.content for chunk in chunks for choice in chunk.choices]
            response = litellm.stream_chunk_builder(chunks)
        message = response.choices[0].message
        if text := getattr(message, "reasoning_content", None):
            reasoning.append(text)
        messages.append(message)
        for call in message.tool_calls or []:
            result = get_weather(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    answer = Forecast.model_validate_json(message.content) if is_structured else message.content
    return answer, reasoning, pieces
