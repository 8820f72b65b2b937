"""Checks that token ids mean the same to the draft model as to the target model."""

from pathlib import Path

from tokenizers import Tokenizer

from plimsoll_launcher.hub.tokenizer import load_tokenizer
from plimsoll_proto.errors import StartError


def require_same_tokenizer(target_file: Path, draft_folder: Path, trusts_remote_code: bool) -> None:
    """Added tokens may differ, as they do between a base model and its fine-tunes."""
    ours = _ordinary_tokens(Tokenizer.from_file(str(target_file)))
    theirs = _ordinary_tokens(load_tokenizer(draft_folder, trusts_remote_code).pipeline)
    if different := [id_ for id_, token in ours.items() if theirs.get(id_, token) != token]:
        first = min(different)
        raise StartError(
            f"Its tokenizer is not the model's: {len(different):,} token ids differ. For example, "
            f"{first} is {ours[first]!r} to the model and {theirs[first]!r} to the draft model. "
            "Use a smaller model of the same family."
        )


def _ordinary_tokens(tokenizer: Tokenizer) -> dict[int, str]:
    added = tokenizer.get_added_tokens_decoder()
    return {id_: token for token, id_ in tokenizer.get_vocab().items() if id_ not in added}
