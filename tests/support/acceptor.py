"""Checks texts against a grammar in this process, with one token for each byte."""

from functools import cache

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from plimsoll_router.grammar.matching import Vocabulary
from plimsoll_router.grammar.messages import Failure


class GrammarError(Exception):
    pass


@cache
def _vocabulary():
    names = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end of text>"])
    return Vocabulary(tokenizer.to_str(), 257, [256])


def _mask(matcher):
    mask = _vocabulary().mask(matcher)
    if isinstance(mask, Failure):
        raise GrammarError(mask.reason)
    return mask


def acceptor(source):
    """A function that says whether the Lark grammar matches a text."""
    matcher = _vocabulary().compile("lark", source)
    _mask(matcher)
    return lambda text: _vocabulary().is_complete(matcher.deep_copy(), text)
