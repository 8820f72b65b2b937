"""The router's text handling for a checkpoint folder, resolved as a server's is, without one."""

import json

from plimsoll_launcher.hub.messages import FetchConfig
from plimsoll_launcher.hub.text_config import resolve_text
from plimsoll_launcher.settings import Settings
from plimsoll_router.frontend.api.body import parse_as
from plimsoll_router.frontend.api.openai.chat_body import ChatBody
from plimsoll_router.frontend.requests.chat import with_tools
from plimsoll_router.frontend.text.chat import ChatTemplate
from plimsoll_router.frontend.text.prompts import PromptEncoder
from plimsoll_router.frontend.text.tokenizer import Tokenizer


def save_text_files(folder, tokenizer, template=None, **settings):
    """`settings` go in tokenizer_config.json."""
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text("{}")
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template} | settings
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def resolve(folder, private_folder, vocab_size=1000, **settings):
    private_folder.mkdir(exist_ok=True)
    config = FetchConfig.of(Settings(model_id=str(folder), **settings), private_folder)
    return resolve_text(folder, config, vocab_size)


class Text:
    def __init__(self, folder, private_folder, vocab_size=1000, limit=10**7):
        self.config = resolve(folder, private_folder, vocab_size)
        self.tokenizer = Tokenizer(self.config.tokenizer_file)
        self.template = ChatTemplate(self.config, max_characters=2_000_000)
        self.prompts = PromptEncoder(self.config, self.tokenizer, self.template, limit)

    def chat(self, messages, **fields):
        body = parse_as(ChatBody, {"messages": messages, **fields})
        return with_tools(body.chat(), body.toolbox())

    def render(self, messages, **fields):
        return self.template.render(self.chat(messages, **fields)).text

    def ids(self, messages, **fields):
        prompt = self.template.render(self.chat(messages, **fields))
        return self.prompts.encode(prompt, add_special_tokens=False)
