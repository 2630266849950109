"""Models on the Hugging Face Hub, named as `hf:owner/repo/file.onnx` or `hf:owner/repo@revision/file.onnx`."""

from __future__ import annotations

import os
import posixpath
import re
from dataclasses import dataclass, replace
from pathlib import Path

from tensorkiln.errors import ModelError, UnsupportedError

PREFIX = "hf:"


@dataclass(frozen=True)
class HubFile:
    repository: str
    revision: str
    name: str

    @staticmethod
    def parse(text: str) -> HubFile:
        match = re.fullmatch(rf"{PREFIX}([\w.-]+/[\w.-]+)(?:@(\w[\w.-]*))?/(.+)", text)
        if match is None or {"", ".", ".."} & set(match[3].split("/")):
            raise ModelError(f"{text!r} does not name a file on the Hugging Face Hub. Write hf:owner/repo/file.onnx.")
        return HubFile(match[1], match[2] or "main", match[3])

    def fetch(self) -> Path:
        """The local copy. Once there is one, neither the network nor `huggingface_hub` is touched."""
        return self._local_copy() or self._download()

    def fetch_external_data(self, model: Path) -> None:
        """Puts beside `model`, this file's local copy, the files that hold its weights."""
        from tensorkiln.frontends.onnx.declarations import external_locations

        # A branch may have moved on since the model was fetched; the folder of its snapshot names the commit.
        commit = model.parents[self.name.count("/")].name
        for location in external_locations(model):
            name = posixpath.normpath(posixpath.join(posixpath.dirname(self.name), location))
            if not name.startswith(("/", "..")):
                replace(self, revision=commit, name=name).fetch()

    def _local_copy(self) -> Path | None:
        """Follows the documented layout of the Hub's cache, as its client takes longer to import than we to start."""
        repository = _hub_cache() / f"models--{self.repository.replace('/', '--')}"
        try:
            commit = (repository / "refs" / self.revision).read_text().strip()
        except OSError:
            commit = self.revision
        path = repository / "snapshots" / commit / self.name
        return path if os.access(path, os.R_OK) else None

    def _download(self) -> Path:
        try:
            from huggingface_hub import hf_hub_download
        except ImportError:
            raise UnsupportedError(
                "fetching a model from the Hugging Face Hub needs `huggingface_hub`: pip install 'tensorkiln[hub]'"
            ) from None
        try:
            return Path(hf_hub_download(self.repository, self.name, revision=self.revision))
        # The client lets through the errors of whichever HTTP library it uses, and they share no base.
        except Exception as error:
            reason = " ".join(str(error).split())
            raise ModelError(f"cannot fetch '{self.name}' of '{self.repository}' from the Hub: {reason}") from error


def _hub_cache() -> Path:
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    return Path(os.environ.get("HF_HUB_CACHE") or Path(home, "hub")).expanduser()
