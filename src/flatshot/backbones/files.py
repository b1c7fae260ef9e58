"""Finds a backbone's files, in a folder or on the Hugging Face hub, and knows it by their contents."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from flatshot.core.errors import FlatshotError
from flatshot.core.extras import need

# Only what the libraries read, so that a model card or an ONNX copy is neither fetched nor part of the identity.
_SETTINGS = (
    *("config.json", "adapter_config.json", "preprocessor_config.json", "processor_config.json"),
    *("modules.json", "config_sentence_transformers.json", "sentence_*_config.json", "chat_template.jinja"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "vocab.*"),
    *("merges.txt", "bpe.codes", "*.model", "*.spm", "*.tiktoken"),
)
_SAFE_WEIGHTS = ("model*.safetensors", "model.safetensors.index.json", "adapter_model.safetensors")
_PICKLED_WEIGHTS = ("pytorch_model*.bin", "pytorch_model.bin.index.json")


@dataclass(frozen=True)
class Files:
    name: str
    """On the hub, or the folder's absolute path."""
    revision: str | None
    """The hub's commit."""
    folder: Path

    @cached_property
    def module_folders(self) -> list[str]:
        """Those of a sentence-transformers model, in order. Any other model has none."""
        listing = self.folder / "modules.json"
        modules = json.loads(listing.read_bytes()) if listing.is_file() else []
        for module in modules:
            if not module["type"].startswith("sentence_transformers."):
                raise FlatshotError(f"its module {module['type']} is code of its own, which is never run")
        return [module["path"] for module in modules]

    @property
    def parts(self) -> list[str]:
        """Every subfolder that is read, the folder itself included."""
        return sorted({"", *self.module_folders})

    @cached_property
    def digest(self) -> str:
        lines = []
        for part in self.parts:
            weights = self.matching(part, _SAFE_WEIGHTS) or self.matching(part, _PICKLED_WEIGHTS)
            for path in self.matching(part, _SETTINGS) + weights:
                with path.open("rb") as file:
                    lines.append(f"{part}/{path.name} {hashlib.file_digest(file, 'sha256').hexdigest()}")
        return hashlib.sha256("\n".join(lines).encode()).hexdigest()

    def matching(self, part: str, patterns: Sequence[str]) -> list[Path]:
        return sorted({path for pattern in patterns for path in (self.folder / part).glob(pattern)}, key=str)


def find(name: str, revision: str | None = None) -> Files:
    """A folder's files, or else the hub's, which are downloaded once."""
    if (folder := Path(name).expanduser()).is_dir():
        return Files(str(folder.resolve()), None, folder.resolve())
    if folder.is_absolute() or name.startswith("."):
        raise FlatshotError("there is no such folder")
    patterns: list[str] = []

    def download(commit: str | None, parts: Iterable[str], more: Sequence[str]) -> Files:
        patterns.extend(Path(part, pattern).as_posix() for part in parts for pattern in more)
        snapshot = Path(need("huggingface_hub").snapshot_download(name, revision=commit, allow_patterns=patterns))
        return Files(name, snapshot.name, snapshot)

    files = download(revision, [""], _SETTINGS)
    download(files.revision, files.parts, _SETTINGS + _SAFE_WEIGHTS)
    without_safe_weights = [part for part in files.parts if not files.matching(part, _SAFE_WEIGHTS)]
    return download(files.revision, without_safe_weights, _PICKLED_WEIGHTS)


def require_no_missing_modules(files: Files) -> None:
    """Offline, only the hub's list of files tells a plain model from one whose `modules.json` was never fetched.

    A snapshot's download keeps that list, and is checked against it. transformers fetches single files without it.
    """
    if files.revision is None or files.module_folders:
        return
    try:
        need("huggingface_hub").get_cached_repo_tree(files.name, revision=files.revision)
    except need("huggingface_hub.errors").CachedRepoTreeNotFoundError:
        raise FlatshotError(
            "the cache does not show whether it has sentence-transformers modules; "
            "load it once with a connection, or give a folder that holds all its files"
        ) from None


def whereabouts(recorded: str, digest: str | None = None) -> str:
    """Where the backbone that a run names is now. Its `digest` shows if another has taken its place."""
    moved = os.environ.get("FLATSHOT_BACKBONE")
    if not Path(recorded).is_absolute():
        return recorded
    if Path(recorded).is_dir():
        return moved if moved and digest and find(recorded).digest != digest else recorded
    if moved:
        return moved
    raise FlatshotError(f"the run's backbone is no longer in {recorded}; set FLATSHOT_BACKBONE to its folder")


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Whatever goes wrong inside is blamed on the backbone. The libraries' reports of unused weights are held back."""
    logging = need("transformers").logging
    bars, verbosity = logging.is_progress_bar_enabled(), logging.get_verbosity()
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    try:
        yield
    except Exception as error:  # The hub, the files and each architecture raise their own kinds.
        raise FlatshotError(f"cannot use the backbone {name}: {' '.join(str(error).split())[:300]}") from error
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
