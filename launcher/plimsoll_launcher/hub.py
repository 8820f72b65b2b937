"""Finding a model's files: in a folder, in the cache, or on the Hugging Face Hub."""

import glob
import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from plimsoll_launcher.settings import Settings
from plimsoll_proto.errors import StartError
from plimsoll_shard.weights.files import INDEX_FILES, layouts, weight_files
from plimsoll_shard.weights.formats import SIDE_FILES

log = logging.getLogger(__name__)

_MOUNT_SECONDS = 30
_CONFIG_FILES = ["config.json", *SIDE_FILES]
TEXT_FILES = [
    "generation_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
]


@dataclass(frozen=True)
class Source:
    model_id: str
    revision: str | None
    cache: Path | None
    token: str | None = field(repr=False)
    trusts_remote_code: bool

    @classmethod
    def of(cls, settings: Settings) -> Self:
        return cls(
            settings.model_id,
            settings.revision,
            settings.huggingface_hub_cache,
            settings.hub_token,
            settings.trust_remote_code,
        )

    @property
    def is_local(self) -> bool:
        # Unlike Path's, this is false for a link into a process that may not be looked at yet.
        return os.path.isdir(Path(self.model_id).expanduser())  # noqa: PTH112

    def locate_config(self, *others: str) -> Path:
        code = ["*.py"] * self.trusts_remote_code
        return self._locate([*_CONFIG_FILES, *INDEX_FILES, *code, *others], may_be_partial=True)

    def download_weights(self, folder: Path, allows_pickles: bool) -> None:
        """Into the folder that `locate_config` gave, and so of the same commit."""

        def has(names: list[str]) -> bool:
            return all((folder / name).exists() for name in names)

        if not (self.is_local or any(map(has, layouts(folder, allows_pickles)))):
            log.info(f"Downloading the weights of {self.model_id}")
            began, commit = time.monotonic(), replace(self, revision=folder.name)
            for names in layouts(folder, allows_pickles, commit._list_files):
                commit._locate([glob.escape(name) for name in names])
                if has(names):
                    log.info(f"Downloaded in {time.monotonic() - began:.0f} s")
                    break
        weight_files(folder, allows_pickles)  # which says what is missing

    def _wait_for_folder(self) -> None:
        """KServe's modelcar links the folder in from a container that may start after this one."""
        path = Path(self.model_id).expanduser()
        if "KUBERNETES_SERVICE_HOST" in os.environ or os.path.islink(path):  # noqa: PTH114
            log.info(f"Waiting up to {_MOUNT_SECONDS} s for {path} to appear")
            deadline = time.monotonic() + _MOUNT_SECONDS
            while not self.is_local and time.monotonic() < deadline:
                time.sleep(0.1)
        if not self.is_local:
            raise StartError(f"--model-id is {self.model_id!r}, but there is no such folder.")

    def _locate(self, files: list[str], may_be_partial: bool = False) -> Path:
        """The model's folder, with those of `files` in it that the model has."""
        model_id = self.model_id
        is_path = model_id.startswith(("/", ".", "~")) or model_id.count("/") > 1
        if is_path and not self.is_local:
            self._wait_for_folder()
        if self.is_local:
            # Links are left as they are: through /proc/PID/root, their text leads elsewhere.
            return Path(model_id).expanduser().absolute()

        # This takes a while to import, and is not needed for a folder.
        from huggingface_hub import snapshot_download

        with self._asking_the_hub():
            try:
                return Path(
                    snapshot_download(
                        model_id,
                        revision=self.revision,
                        cache_dir=self.cache,
                        token=self.token,
                        allow_patterns=files,
                    )
                )
            except Exception as error:
                # Offline, a cache that another program filled may lack files that are never read.
                if may_be_partial and (cached := getattr(error, "snapshot_path", None)):
                    return Path(cached)
                raise

    def _list_files(self) -> list[str]:
        from huggingface_hub import HfApi

        with self._asking_the_hub():
            return HfApi(token=self.token).list_repo_files(self.model_id, revision=self.revision)

    @contextmanager
    def _asking_the_hub(self) -> Iterator[None]:
        from huggingface_hub import errors

        try:
            yield
            return
        except errors.GatedRepoError:
            problem = "is gated. Accept its terms on the Hub, and set HF_TOKEN"
        except errors.RevisionNotFoundError:
            problem = f"has no revision {self.revision!r}"
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            problem = "is neither a folder nor a model on the Hub. If it is private, set HF_TOKEN"
        except Exception as error:  # the HTTP library's errors share no base with the Hub's
            reason = " ".join(str(error.__cause__ or error).split())
            problem = f"is not a folder, and could not be downloaded: {reason}"
        raise StartError(f"The model {self.model_id!r} {problem.rstrip('.')}.")
