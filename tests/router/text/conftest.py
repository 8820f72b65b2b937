import pytest

from plimsoll_router.frontend.text.tokenizer import Tokenizer
from tests.support.checkpoints import byte_level_tokenizer, sentencepiece_tokenizer


@pytest.fixture(scope="session", params=[byte_level_tokenizer, sentencepiece_tokenizer])
def pair(request, tmp_path_factory):
    """The router's tokenizer, and the library's own on the same file."""
    plain, file = request.param(), tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"
    plain.save(str(file))
    return Tokenizer(file), plain
