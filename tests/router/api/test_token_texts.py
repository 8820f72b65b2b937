from plimsoll_router.frontend.api.tgi.token_texts import TokenTexts
from plimsoll_router.frontend.requests.events import EventReader
from plimsoll_router.frontend.requests.outputs import SequenceOutput
from plimsoll_router.frontend.text.tokenizer import Tokenizer
from plimsoll_router.messages import FinishReason
from tests.support.checkpoints import sentencepiece_tokenizer
from tests.support.outputs import accepted_request


def test_byte_tokens_get_the_characters_that_they_complete(tmp_path):
    plain = sentencepiece_tokenizer()
    plain.save(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer(tmp_path / "tokenizer.json")
    pieces = ["<0x0A>", "<0xC3>", "<0xA9>", "▁water", "<0x0A>", "<s>", "a", "<0x0A>", "</s>"]
    sequence = SequenceOutput(accepted_request(tokenizer, 99, include_stop=True), 0, 0)
    sequence.output.extend(map(plain.token_to_id, pieces))
    sequence.finish = FinishReason.END_TOKEN
    reader = EventReader(sequence)
    texts = list(map(TokenTexts(tokenizer).text, reader.read()))
    assert texts == ["\n", "", "é", " water", "\n", "<s>", "a", "\n", "</s>"]
