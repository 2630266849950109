"""What `importlib.metadata` says of ONNX Runtime after `install`. Libraries ask it whether they may import that."""

from __future__ import annotations

import os
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from tensorkiln.ort.environment import NAME, VERSION


class Distribution(metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        files = {"METADATA": f"Metadata-Version: 2.1\nName: {NAME}\nVersion: {VERSION}\n", "top_level.txt": NAME}
        return files.get(filename)

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(__file__).parent / path


class DistributionFinder(metadata.DistributionFinder):
    def find_spec(self, *unused: object) -> None:
        """The modules are in `sys.modules` already."""

    def find_distributions(self, context: metadata.DistributionFinder.Context | None = None) -> Iterable[Distribution]:
        wanted = context and context.name
        return [Distribution()] if not wanted or wanted.lower() == NAME else []
