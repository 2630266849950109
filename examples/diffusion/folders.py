"""The files of a pipeline, in a folder or on the Hugging Face hub."""

import json
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, HFValidationError

import tensorkiln as kiln


class Folder:
    def __init__(self, name: str) -> None:
        self.name, self._is_local = name, Path(name).is_dir()
        try:
            self.index = self._json("model_index.json")
        except (HfHubHTTPError, HFValidationError) as error:
            raise kiln.ModelError(f"'{name}' is no folder here, and the hub does not give it: {error}") from None
        if "unet" not in self.index:
            raise kiln.ModelError(f"'{name}' has no model_index.json that names a UNet. Give a diffusers pipeline.")

    def has(self, component: str) -> bool:
        return self.class_name(component) is not None

    def class_name(self, component: str) -> str | None:
        return self.index.get(component, (None, None))[1]

    def config(self, component: str, file: str = "config.json") -> dict[str, Any]:
        """Empty if there is none, as in some ONNX folders."""
        return self._json(f"{component}/{file}") or ({} if self.subfolder() else self._json(file))

    def subfolder(self, component: str = "unet") -> str:
        """The first pipelines that were published keep all of their files at the top."""
        return "" if self._file("scheduler/scheduler_config.json") is None else component

    def onnx_model(self, component: str) -> str | None:
        """As `kiln.compile` takes it. That fetches any external weights itself."""
        file = f"{component}/model.onnx"
        return self._file(file) and (f"{self.name}/{file}" if self._is_local else f"hf:{self.name}/{file}")

    def _json(self, file: str) -> dict[str, Any]:
        path = self._file(file)
        return json.loads(path.read_bytes()) if path else {}

    def _file(self, file: str) -> Path | None:
        if self._is_local:
            return path if (path := Path(self.name, file)).is_file() else None
        try:
            return Path(hf_hub_download(self.name, file))
        except EntryNotFoundError:
            return None
