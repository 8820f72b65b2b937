"""A real server whose model says what a test tells it to, with a template for agents."""

import json
import secrets
from contextlib import contextmanager

from tests.support.checkpoints import (
    END_TOKEN,
    byte_level_tokenizer,
    save_tiny_llama,
    save_tokenizer,
)
from tests.support.server import ForkedServer

AGENT_TEMPLATE = (
    "{% for tool in tools or [] %}Tool: {{ tool | tojson }}\n{% endfor %}"
    "{% if reasoning_effort %}Effort: {{ reasoning_effort }}\n{% endif %}"
    "{% for message in messages %}<s>{{ message.role }}\n"
    "{% if message.reasoning_content %}"
    "<think>\n{{ message.reasoning_content }}\n</think>\n\n{% endif %}{{ message.content }}"
    "{% for call in message.tool_calls or [] %}"
    "{{ '\n' if message.content or not loop.first }}"
    "<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)
AGENT_TOKENS = ("<think>", "</think>", "<tool_call>", "</tool_call>")


def reply(content="", reasoning=None, calls=()):
    """As the model of AGENT_TEMPLATE writes it. Each call is a name and its arguments."""
    thinking = "" if reasoning is None else f"<think>\n{reasoning}\n</think>\n\n"
    functions = (json.dumps({"name": n, "arguments": a}, ensure_ascii=False) for n, a in calls)
    written = [f"<tool_call>\n{function}\n</tool_call>" for function in functions]
    return thinking + "\n".join(filter(None, [content, *written]))


class ScriptedServer(ForkedServer):
    def __init__(self, folder, tokenizer, **flags):
        self.tokenizer, self._scripts = tokenizer, folder / "scripts.json"
        self._prompts = folder / "prompts.jsonl"
        env = {"SCRIPTS": self._scripts, "PROMPTS": self._prompts}
        super().__init__(folder, inject="scripted_shard", env=env, **flags)

    def says(self, *texts):
        """The next sequences each write one of these, in order. Any after that write the last."""
        encode = self.tokenizer.encode
        scripts = [[*encode(text, add_special_tokens=False).ids, END_TOKEN] for text in texts]
        self._scripts.write_text(json.dumps([secrets.token_hex(), scripts]))
        self._prompts.write_text("")

    def prompts(self):
        """Those that the model has been given since `says`."""
        lines = self._prompts.read_text().splitlines()
        return self.tokenizer.decode_batch([*map(json.loads, lines)], skip_special_tokens=False)


@contextmanager
def scripted_server(folder, template=AGENT_TEMPLATE, tokens=AGENT_TOKENS, special=(), **flags):
    """There is room for 8 added tokens."""
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens(list(tokens))
    tokenizer.add_special_tokens(list(special))
    save_tokenizer(save_tiny_llama(folder, max_position_embeddings=4096), tokenizer, template)
    with ScriptedServer(folder, tokenizer, **{"max_batch_total_tokens": 16_384} | flags) as server:
        yield server
