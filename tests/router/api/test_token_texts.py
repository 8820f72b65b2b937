from array import array
from types import SimpleNamespace

from plimsoll_router.engine.scheduling.sequence import Call, FinishReason, Prompt, Work
from plimsoll_router.frontend.api.tgi.token_texts import TokenTexts
from plimsoll_router.frontend.requests.events import Reader
from plimsoll_router.frontend.text.decoder import TextOptions
from plimsoll_router.frontend.text.tokenizer import Tokenizer
from tests.support.checkpoints import sentencepiece_tokenizer


def test_byte_tokens_get_the_characters_that_they_complete(tmp_path):
    plain = sentencepiece_tokenizer()
    plain.save(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer(tmp_path / "tokenizer.json")
    pieces = ["<0x0A>", "<0xC3>", "<0xA9>", "▁water", "<0x0A>", "<s>", "a", "<0x0A>", "</s>"]
    sequence = Call(Work([Prompt(array("i", [1]), 99)]), arrival=0).next_sequence()
    sequence.output.extend(map(plain.token_to_id, pieces))
    sequence.finish = FinishReason.END_TOKEN
    reader = Reader(sequence, SimpleNamespace(text=TextOptions(include_stop=True)), tokenizer)
    texts = list(map(TokenTexts(tokenizer).text, reader.read()))
    assert texts == ["\n", "", "é", " water", "\n", "<s>", "a", "\n", "</s>"]
