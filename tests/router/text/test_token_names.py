from plimsoll_router.frontend.text.token_names import TokenNames
from plimsoll_router.frontend.text.tokenizer import Tokenizer
from tests.support.checkpoints import VOCAB_SIZE, sentencepiece_tokenizer


def test_every_row_of_the_model_has_a_name_of_its_own(pair):
    tokenizer, plain = pair
    names = list(map(TokenNames(tokenizer).name, range(VOCAB_SIZE)))
    assert len(set(names)) == VOCAB_SIZE
    assert {"<s>", "\n", " water", r"bytes:\xe3"} <= set(names)
    assert plain.id_to_token(VOCAB_SIZE - 1) is None
    assert names[-1] == f"token_id:{VOCAB_SIZE - 1}"


def test_twins_and_tokens_that_look_like_names(tmp_path):
    plain = sentencepiece_tokenizer()
    plain.add_tokens([r"bytes:\x61", "token_id:7", " water"])
    plain.save(str(tmp_path / "tokenizer.json"))
    names = TokenNames(Tokenizer(tmp_path / "tokenizer.json"))

    def name(piece):
        return names.name(plain.token_to_id(piece))

    assert (name("a"), name("<0x61>"), name("▁water")) == ("a", r"bytes:\x61", " water")
    for piece in r"bytes:\x61", "token_id:7", " water":
        assert name(piece) == f"token_id:{plain.token_to_id(piece)}"
