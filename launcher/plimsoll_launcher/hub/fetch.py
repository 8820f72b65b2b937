"""A short-lived process that downloads a model and reads its tokenizer and chat template.

It exits before any weights are loaded, so the shards get all the memory that it used.
"""

import os
import sys
from multiprocessing.connection import Connection

from plimsoll_launcher.hub.messages import Described, Downloading, FetchConfig, Fetched
from plimsoll_launcher.hub.model_files import TEXT_FILES
from plimsoll_launcher.hub.text_config import resolve_text
from plimsoll_launcher.private_folder import writing_to
from plimsoll_proto.control import run_child
from plimsoll_shard.models.reading import read_spec


def fetch(config: FetchConfig, launcher: Connection) -> None:
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"  # the launcher shows the progress
    source = config.source
    folder = source.locate_config(*TEXT_FILES)
    sha = None if source.is_local else folder.name
    spec = read_spec(folder, config.options)
    launcher.send(Described(folder, sha, spec))
    launcher.recv()  # wait until the launcher has checked that the model can be served

    if not config.options.trusts_remote_code:
        # transformers converts older tokenizer files three times as fast without torch.
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"
    with writing_to(config.private_folder):
        text = resolve_text(folder, config, spec.vocab_size)
    if config.needs_weights:
        source.download_weights(
            folder, config.options.allows_pickles, lambda size: launcher.send(Downloading(size))
        )
    launcher.send(Fetched(text))


if __name__ == "__main__":
    run_child(fetch)
