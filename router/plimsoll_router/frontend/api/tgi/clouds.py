"""The routes that TGI has for SageMaker and Vertex AI."""

from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Any

from pydantic import Field

from plimsoll_router.errors import InvalidRequestError
from plimsoll_router.frontend.api.body import Body, Items, parse_as
from plimsoll_router.frontend.api.client import Client
from plimsoll_router.frontend.api.exchange import Endpoint
from plimsoll_router.frontend.api.openai.chat import CHAT, ChatReply
from plimsoll_router.frontend.api.openai.completions import COMPLETIONS
from plimsoll_router.frontend.api.tgi.generate import DIALECT, ROOT, GenerateReply
from plimsoll_router.frontend.api.tgi.schema import FIELD_NAMES, GenerateBody
from plimsoll_router.frontend.requests.model import Model


class VertexBody(Body):
    instances: Items[dict[str, Any]] = Field(
        min_length=1, description="Each is the body of /generate or of /v1/chat/completions."
    )


class _Predictions:
    """Each instance has its own parameters, so each is a call, and takes a slot."""

    def __init__(self, model: Model, data: dict[str, Any]) -> None:
        instances, caps = parse_as(VertexBody, data).instances, model.limits.caps
        limit = min(caps.max_client_batch_size, caps.max_concurrent_requests)
        if len(instances) > limit:
            raise InvalidRequestError(
                "instances", f"takes at most {limit}. Given: {len(instances)}"
            )
        self._engine = model.engine
        self._replies = [
            ChatReply(model, instance)
            if instance.get("messages") is not None
            else GenerateReply(model, parse_as(GenerateBody, instance), is_streamed=False)
            for instance in instances
        ]
        model.validator.check_size(sum(reply.request.bytes for reply in self._replies))

    async def deliver(self, client: Client) -> None:
        async with AsyncExitStack() as calls:
            generations = []
            for reply in self._replies:
                call = self._engine.generate(reply.request, client.record, is_streamed=False)
                generations.append(await calls.enter_async_context(call))
                client.waits_for(generations[-1])
            predictions = [
                reply.prediction(await generation.result())
                for reply, generation in zip(self._replies, generations, strict=True)
            ]
            await client.write_json(200, {}, {"predictions": predictions})


VERTEX = Endpoint(DIALECT, FIELD_NAMES, _Predictions)
INVOCATIONS = replace(ROOT, alternatives={"inputs": ROOT, "messages": CHAT, "prompt": COMPLETIONS})
