"""One call of a `text_generation` client."""

import asyncio
import inspect
import json
import sys

import text_generation
from pydantic import BaseModel


async def call(client, method, options):
    result = getattr(client, method)(**options)
    if inspect.isawaitable(result):
        return await result
    if inspect.isasyncgen(result):
        return [event async for event in result]
    return list(result) if inspect.isgenerator(result) else result


url, timeout, kind, method, options = json.loads(sys.argv[1])
client = getattr(text_generation, kind)(url, timeout=timeout)
try:
    result = asyncio.run(call(client, method, options))
except text_generation.errors.ValidationError as error:
    result = {"validation_error": str(error)}
print(json.dumps(result, default=BaseModel.model_dump))
