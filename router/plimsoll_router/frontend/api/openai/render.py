"""vLLM's `/render` routes, as far as vllm-router reads them to find a request's prefix."""

from dataclasses import replace
from typing import Any

from plimsoll_router.frontend.api.endpoint import Endpoint
from plimsoll_router.frontend.api.response import GeneratedResponse, JsonResponse
from plimsoll_router.frontend.requests.model import Model


def rendering(endpoint: Endpoint, is_list: bool = False) -> Endpoint:
    """It checks a body as `endpoint` does, and gives the prompts' tokens without generating."""

    def translate(model: Model, data: dict[str, Any]) -> JsonResponse:
        # With no seed it would draw one, which under --seed changes later outputs.
        response = endpoint.translate(model, data | {"seed": 0})
        assert isinstance(response, GeneratedResponse)
        prompts = [{"token_ids": iter(prompt.tokens)} for prompt in response.request.prompts]
        return JsonResponse(iter(prompts) if is_list else prompts[0])

    return replace(endpoint, translate=translate, operation=None)
