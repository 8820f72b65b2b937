"""TGI's request bodies, and their meaning as a GenerationRequest."""

from typing import Any

from pydantic import Field

from plimsoll_proto import shard_pb2 as pb
from plimsoll_router.errors import InvalidRequestError
from plimsoll_router.frontend.api.body import Body, Items, refuse_unsupported
from plimsoll_router.frontend.requests.constraint import from_typed_value
from plimsoll_router.frontend.requests.request import GenerationRequest

FIELD_NAMES = {
    "prompts": "inputs",
    "choices": "best_of",
    "share_penalty": "frequency_penalty",
    "top_tokens": "top_n_tokens",
}
# TGI generates in slices of this many tokens, and checks only that the first fits the context.
_TGI_SLICE_TOKENS = 1024


class Parameters(Body):
    do_sample: bool = False
    temperature: float = Field(1, gt=0)
    top_k: int | None = None
    top_p: float | None = Field(None, gt=0, lt=1)
    typical_p: float | None = Field(None, gt=0, lt=1)
    repetition_penalty: float | None = None
    frequency_penalty: float = 0
    seed: int | None = Field(None, ge=0)
    max_new_tokens: int | None = Field(None, gt=0)
    stop: Items[str] = []
    truncate: int | None = None
    best_of: int = 1
    return_full_text: bool | None = None
    details: bool = False
    decoder_input_details: bool = False
    top_n_tokens: int = 0
    grammar: dict[str, Any] | None = Field(
        None, examples=[{"type": "json", "value": {}}, {"type": "regex", "value": "[0-9]+"}]
    )
    watermark: bool = False
    adapter_id: str | None = None

    @property
    def samples(self) -> bool:
        filters = self.top_k, self.top_p, self.typical_p
        return self.do_sample or self.temperature != 1 or any(f is not None for f in filters)


class GenerateBody(Body):
    inputs: str
    parameters: Parameters = Parameters(do_sample=True)
    stream: bool = False

    def to_request(self, is_streamed: bool, echoes: bool) -> GenerationRequest:
        given = self.parameters
        refuse_unsupported(given, "watermark", "adapter_id")
        if given.best_of > 1 and (is_streamed or given.seed is not None or not given.samples):
            raise InvalidRequestError("choices", "above 1 needs sampling, no seed and no stream")
        if given.decoder_input_details and is_streamed:
            raise InvalidRequestError("decoder_input_details", "is not available in a stream")
        is_scored = is_streamed or given.details or given.decoder_input_details or given.best_of > 1
        return GenerationRequest(
            prompts=[self.inputs],
            choices=given.best_of,
            truncate=given.truncate,
            max_new_tokens=given.max_new_tokens,
            clamps_with_room=_TGI_SLICE_TOKENS,
            temperature=given.temperature if given.samples else 0,
            top_k=given.top_k,
            top_p=given.top_p,
            typical_p=given.typical_p,
            seed=given.seed,
            repetition_penalty=given.repetition_penalty,
            share_penalty=given.frequency_penalty,
            constraint=None
            if given.grammar is None
            else from_typed_value("grammar", given.grammar),
            stop=given.stop,
            include_stop=True,
            logprobs=pb.LOGPROBS_PROCESSED if is_scored else pb.LOGPROBS_NONE,
            top_tokens=given.top_n_tokens,
            prompt_logprobs=given.decoder_input_details,
            echoes=echoes,
        )
