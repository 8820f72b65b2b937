"""Prints mistral-common's ids for the texts and chat requests that it reads, both as JSON."""

import json
import sys

from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

tokenizer = MistralTokenizer.from_file(sys.argv[1])


def ids_of(prompt):
    if isinstance(prompt, str):
        return tokenizer.instruct_tokenizer.tokenizer.encode(prompt, bos=True, eos=False)
    return tokenizer.encode_chat_completion(ChatCompletionRequest.from_openai(**prompt)).tokens


print(json.dumps(list(map(ids_of, json.load(sys.stdin)))))
