import contextlib
import gc
import weakref
from types import SimpleNamespace

import pytest

from plimsoll_router.errors import ChatTemplateError
from plimsoll_router.text.chat import Chat, ChatTemplate

MACRO = "{% macro show(m) %}{{ m.role.strip() }}{% endmacro %}"
SOURCES = {
    "plain": "{{ messages[0].role }}",
    "macro": MACRO + "{{ show(messages[0]) }}",
    "refusal": "{{ raise_exception('Roles must alternate') }}",
    "error": "{{ messages[0].missing.too }}",
    "too long": MACRO + "{% for _ in range(100) %}{{ show(messages[0]) }}{% endfor %}",
    "collected meanwhile": MACRO + "{{ collect() }}{{ show(messages[0]) }}",
}


class Message(dict):
    pass


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_no_message_outlives_its_rendering(source):
    config = SimpleNamespace(chat_templates={"default": source}, special_tokens={})
    template, message = ChatTemplate(config, max_characters=100), Message(role="user")
    is_held = weakref.ref(message)
    gc.disable()
    try:
        with contextlib.suppress(ChatTemplateError):
            template.render(Chat([message], variables={"collect": gc.collect}))
        del message
        assert is_held() is None
    finally:
        gc.enable()
