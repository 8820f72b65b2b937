"""Finding a model's files: in a folder, in the cache, or on the Hugging Face Hub."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from plimsoll_launcher.settings import Settings
from plimsoll_proto.errors import StartError
from plimsoll_shard.models.architecture import read_json

CONFIG_FILES = ["config.json"]
_TEXT_FILES = [
    "generation_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
]
_INDEX = "model.safetensors.index.json"
SMALL_FILES = [*CONFIG_FILES, *_TEXT_FILES, _INDEX]


def weight_files(folder: Path) -> list[str]:
    """Only those that the index names: some repositories hold a second copy in another layout."""
    if not (folder / _INDEX).exists():
        return ["model.safetensors"]
    return sorted(set(read_json(folder / _INDEX).get("weight_map", {}).values()))


@dataclass(frozen=True)
class Source:
    model_id: str
    revision: str | None
    cache: Path | None
    token: str | None = field(repr=False)

    @classmethod
    def of(cls, settings: Settings) -> Self:
        return cls(
            settings.model_id, settings.revision, settings.huggingface_hub_cache, settings.hub_token
        )

    @property
    def is_local(self) -> bool:
        return Path(self.model_id).expanduser().is_dir()

    def locate(self, files: list[str]) -> Path:
        """The model's folder, with those of `files` in it that the model has."""
        model_id = self.model_id
        if self.is_local:
            return Path(model_id).expanduser().absolute()
        if model_id.startswith(("/", ".", "~")) or model_id.count("/") > 1:
            raise StartError(f"--model-id is {model_id!r}, but there is no such folder.")

        # This takes a while to import, and is not needed for a folder.
        from huggingface_hub import errors, snapshot_download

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
        except errors.GatedRepoError:
            problem = "is gated. Accept its terms on the Hub, and set HF_TOKEN"
        except errors.RevisionNotFoundError:
            problem = f"has no revision {self.revision!r}"
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            problem = "is neither a folder nor a model on the Hub. If it is private, set HF_TOKEN"
        except Exception as error:  # the HTTP library's errors share no base with the Hub's
            reason = " ".join(str(error.__cause__ or error).split())
            problem = f"is not a folder, and could not be downloaded: {reason}"
        raise StartError(f"The model {model_id!r} {problem.rstrip('.')}.")
