"""From a request's prompt to the token ids that the model gets."""

from plimsoll_router.errors import InvalidRequestError
from plimsoll_router.text.chat import Chat, ChatTemplate
from plimsoll_router.text.tokenizer import Tokenizer


class PromptEncoder:
    def __init__(self, tokenizer: Tokenizer, chat: ChatTemplate, max_input_tokens: int) -> None:
        self._tokenizer = tokenizer
        self._chat = chat
        self._limit = max_input_tokens

    def encode(
        self, source: str | list[int] | Chat, add_special_tokens: bool, truncate: int | None
    ) -> list[int]:
        limit = self._limit
        problem = f"must have at most {limit} tokens (max_input_tokens)"
        if isinstance(source, list):
            tokens = source[-truncate:] if truncate else source
            if len(tokens) > limit:
                raise InvalidRequestError("prompts", f"{problem}. Given: {len(tokens)}")
            return tokens
        text = self._chat.render(source) if isinstance(source, Chat) else source
        if not text:
            return []
        if truncate:
            return self._tokenizer.encode_end(text, add_special_tokens, truncate)
        encoded = self._tokenizer.encode(text, add_special_tokens, limit)
        if encoded is None:
            raise InvalidRequestError("prompts", f"{problem}. Given: more")
        return encoded
