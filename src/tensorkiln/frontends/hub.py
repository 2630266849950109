"""Models on the Hugging Face Hub, named as `hf:owner/repo/file.onnx` or `hf:owner/repo@revision/file.onnx`."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath
from urllib.parse import unquote

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontends.formats import HUB_PREFIX

#: The Hub's own `hf://` addresses fit too. A slash in a revision is written %2F, except in the Hub's special refs.
_ADDRESS = (
    rf"{HUB_PREFIX}(?://(?:models/)?)?(?P<repository>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/pr/\d+|refs/convert/[\w.-]+|[\w.%-]+))?/(?P<name>.+)"
)
_SPELLING = "Write hf:owner/repo/file.onnx, with the owner."


@dataclass(frozen=True)
class HubFile:
    repository: str
    revision: str
    name: str

    @staticmethod
    def parse(text: str) -> HubFile:
        if match := re.fullmatch(_ADDRESS, text):
            file = HubFile(match["repository"], unquote(match["revision"] or "main"), match["name"])
            if _stays_inside(file.revision) and _stays_inside(file.name):
                return file
        raise ModelError(f"{text!r} does not name a file on the Hugging Face Hub. {_SPELLING}")

    def fetch(self) -> Path:
        """The local copy. Once there is one, the network is not touched."""
        return self._local_copy() or self._download()

    def fetch_external_data(self, model: Path, locations: Iterable[str]) -> None:
        """Puts the files that hold its weights beside `model`, which is this file's local copy."""
        # A branch may have moved on since the model was fetched; the folder of its snapshot names the commit.
        commit = model.parents[self.name.count("/")].name
        for location in locations:
            name = posixpath.normpath(posixpath.join(posixpath.dirname(self.name), location))
            if _stays_inside(name):
                replace(self, revision=commit, name=name).fetch()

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
