"""ONNX behind the front-end protocol.

A `ModelProto` whose code is in the cache needs only `serialized`, so the compiler is imported inside the methods.
"""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from google.protobuf.message import EncodeError

from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx.file.protos import ModelProto
from tensorkiln.frontends.onnx.file.source import LooseModel, OnnxSource, locations_in, open_model
from tensorkiln.frontends.onnx.file.tensors import external_path
from tensorkiln.frontends.source import Frontend, Imported
from tensorkiln.options import CompileOptions
from tensorkiln.runtime.artifact.program import Manifest
from tensorkiln.runtime.files.sources import SourceFiles


class OnnxFrontend(Frontend):
    def __init__(self, model: OnnxSource) -> None:
        self.model = model

    def read(self, options: CompileOptions) -> Imported:
        from tensorkiln.frontends.onnx.reader import read

        return read(self.model, options)

    def ports(self, options: CompileOptions) -> Manifest:
        from tensorkiln.frontends.onnx.reader import declared_manifest

        return declared_manifest(open_model(self.model)[0], options)

    def as_onnx(self, options: CompileOptions) -> Frontend:
        return self

    def overridable_initializers(self) -> frozenset[str]:
        from tensorkiln.frontends.onnx.reader import overridable_in

        return overridable_in(open_model(self.model)[0])

    def files(self) -> dict[str, Path]:
        paths: dict[str, Path] = {}
        # A search is many times as fast as parsing.
        if isinstance(files := self.model, SourceFiles) and files.read(files.path).find(b"location") >= 0:
            for location in locations_in(open_model(files)[0]):
                with suppress(ModelError):  # It lies outside the model's folder, which `read` reports.
                    paths[location] = external_path(files.path, location)
        return paths

    def serialized(self) -> bytes | None:
        """Protobuf stops at 2 GB."""
        model = self.model.whole() if isinstance(self.model, LooseModel) else self.model
        with suppress(EncodeError, ValueError):
            return bytes(model.SerializeToString(deterministic=True)) if isinstance(model, ModelProto) else None
        return None

    def retained(self) -> Frontend | None:
        """A `LooseModel` shares its weights with the model that it was made from."""
        return self if isinstance(self.model, LooseModel) else None
