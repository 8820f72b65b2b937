"""The front end's objects for one request, without a server."""

from array import array

from plimsoll_router.frontend.requests.request import AcceptedRequest
from plimsoll_router.frontend.text.decoder import TextOptions
from plimsoll_router.messages import Prompt, SamplingParams


def accepted_request(tokenizer, max_new_tokens, prompts=1, **text_options):
    params = SamplingParams()
    return AcceptedRequest(
        prompts=[Prompt(array("i", [1, 2]), max_new_tokens, params)] * prompts,
        params=params,
        priority=0,
        tokenizer=tokenizer,
        text=TextOptions(**text_options),
        echoes=[None] * prompts,
        characters=0,
        has_offsets=False,
        output_cutter=None,
    )
