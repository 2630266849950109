"""Models on the Hugging Face Hub, named as `hf:owner/repo/file.onnx` or `hf:owner/repo@revision/file.onnx`.

A language model's folder is `hf:owner/repo`, or `hf:owner/repo/folder/`.
"""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath
from urllib.parse import unquote

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontends.formats import (
    GENAI_CONFIG,
    HUB_PREFIX,
    HUGGING_FACE_CONFIG,
    SAFETENSORS,
    SAFETENSORS_INDEX,
    TEXT_FILES,
)

#: The Hub's own `hf://` addresses fit too. A slash in a revision is written %2F, except in the Hub's special refs.
_ADDRESS = (
    rf"{HUB_PREFIX}(?://(?:models/)?)?(?P<repository>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/pr/\d+|refs/convert/[\w.-]+|[\w.%-]+))?(?:/(?P<name>.*))?"
)
#: A repository is not called so, but a file whose owner has been left out is.
_FILE_NAME = r".*\.(onnx|ort|gguf|tflite|keras|h5|kiln|mlir|json|safetensors)"
_SPELLING = "Write hf:owner/repo/file.onnx, with the owner."


@dataclass(frozen=True)
class HubFile:
    repository: str
    revision: str
    #: That of a folder is empty, or ends in a slash.
    name: str

    @staticmethod
    def parse(text: str) -> HubFile:
        if match := re.fullmatch(_ADDRESS, text):
            file = HubFile(match["repository"], unquote(match["revision"] or "main"), match["name"] or "")
            is_named = _stays_inside(file.name.removesuffix("/")) if file.name else not re.fullmatch(_FILE_NAME, text)
            if is_named and _stays_inside(file.revision):
                return file
        raise ModelError(f"{text!r} does not name a file on the Hugging Face Hub. {_SPELLING}")

    def fetch(self) -> tuple[Path, HubFile]:
        """The local copy of the model's main file, and that file. Once there is a copy, the network is not touched."""
        if self.name and not self.name.endswith("/"):
            return self._local_copy() or self._download(), self
        names = dict.fromkeys((HUGGING_FACE_CONFIG, SAFETENSORS_INDEX, *TEXT_FILES))
        files = {name: replace(self, name=self.name + name) for name in names}
        copies = {name: file._local_copy() for name, file in files.items()}
        if not self._is_whole(copies):
            # The weights wait until the config is known to be supported.
            is_begun = any(copies.values())
            copies = {name: copies[name] or file._download_if_there(is_begun) for name, file in files.items()}
        for name in (GENAI_CONFIG, HUGGING_FACE_CONFIG):
            if path := copies[name]:
                return path, files[name]
        raise ModelError(
            f"'{self.repository}' on the Hub has no {self.name}{HUGGING_FACE_CONFIG}. "
            f"If it holds GGUF or ONNX files, name one: {HUB_PREFIX}{self.repository}/FILE."
        )

    def fetch_external_data(self, model: Path, locations: Callable[[], Iterable[str]]) -> None:
        """Puts the files that hold its weights beside `model`, which is this file's local copy. Those may name more."""
        # A branch may have moved on since the model was fetched; the folder of its snapshot names the commit.
        commit = model.parents[self.name.count("/")].name
        while True:
            names = (posixpath.normpath(posixpath.join(posixpath.dirname(self.name), each)) for each in locations())
            files = [replace(self, revision=commit, name=name) for name in names if _stays_inside(name)]
            downloaded = [file for file in files if not file._local_copy() and file._download()]
            if not any(file._local_copy() for file in downloaded):
                return

    @staticmethod
    def _is_whole(copies: Mapping[str, Path | None]) -> bool:
        """Whether a folder has a tokeniser, and weights or their index. Another program may have fetched only some."""
        if not (tokenizer := copies["tokenizer.json"]) or not copies["tokenizer_config.json"]:
            return False
        has_weights = copies[SAFETENSORS_INDEX] or tokenizer.with_name(SAFETENSORS).exists()
        return bool(copies[GENAI_CONFIG] or (copies[HUGGING_FACE_CONFIG] and has_weights))

    def _download_if_there(self, may_be_offline: bool) -> Path | None:
        from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

        try:
            return self._download()
        except ModelError as error:
            is_offline = isinstance(error.__cause__, LocalEntryNotFoundError)
            if isinstance(error.__cause__, EntryNotFoundError) and (may_be_offline or not is_offline):
                return None
            raise

    def _local_copy(self) -> Path | None:
        """Follows the documented layout of the Hub's cache, whose reader takes longer to import than we to start."""
        repository = _hub_cache() / f"models--{self.repository.replace('/', '--')}"
        try:
            commit = (repository / "refs" / self.revision).read_text("ascii").strip()
        except OSError:
            commit = self.revision
        path = repository / "snapshots" / commit / self.name
        return path if os.access(path, os.R_OK) else None

    def _download(self) -> Path:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import RepositoryNotFoundError

        try:
            return Path(hf_hub_download(self.repository, self.name, revision=self.revision))
        # The client lets through the errors of whichever HTTP library it uses, and they share no base.
        except Exception as error:
            reason = " ".join(str(error).split())
            advice = f"\n{_SPELLING}" if isinstance(error, RepositoryNotFoundError) else ""
            raise ModelError(
                f"cannot fetch '{self.name}' of '{self.repository}' from the Hub: {reason}{advice}"
            ) from error


def _stays_inside(path: str) -> bool:
    """Whether it names something below a folder, on Windows too."""
    return not ({"", ".", ".."} & set(re.split(r"[/\\]", path)) or PureWindowsPath(path).drive)


def _hub_cache() -> Path:
    """This one module of the client takes a millisecond to import."""
    try:
        from huggingface_hub import constants
    except ImportError:
        raise UnsupportedError(
            'a model from the Hugging Face Hub needs `huggingface_hub`: pip install "tensorkiln[hub]"'
        ) from None
    return Path(constants.HF_HUB_CACHE)
