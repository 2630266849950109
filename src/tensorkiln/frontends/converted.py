"""The base of front ends that have an established converter write ONNX, and import that."""

from __future__ import annotations

import tempfile
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from xxhash import xxh3_128

from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx.file.source import LooseModel, OnnxSource
from tensorkiln.frontends.onnx.frontend import OnnxFrontend
from tensorkiln.frontends.source import Frontend, Imported
from tensorkiln.frontends.tracing import Spec
from tensorkiln.options import CompileOptions
from tensorkiln.runtime.artifact.program import Manifest
from tensorkiln.runtime.files.snapshots import FileChangedError
from tensorkiln.runtime.files.sources import SourceFiles


class ModelFiles(Frontend):
    """A model's files, or the bytes of one, which another library is to open."""

    #: What bytes are called when they are staged.
    file_name = "model"

    def __init__(self, model: SourceFiles | bytes) -> None:
        self.model = model
        #: The subject of an error's sentence.
        self.what = f"'{model.path}'" if isinstance(model, SourceFiles) else "the model given as bytes"

    @contextmanager
    def staged(self) -> Iterator[Path]:
        """The main file in a private copy of the model's snapshots, for a converter that wants a path."""
        with tempfile.TemporaryDirectory(prefix="tensorkiln-", ignore_cleanup_errors=True) as name:
            folder = Path(name)
            if isinstance(files := self.model, bytes):
                (main := folder / self.file_name).write_bytes(files)
            else:
                main = folder / files.path.name
                for path in (files.path, *files.companions):
                    _copy(files, path, folder / path.relative_to(files.path.parent))
                # An export that is under way could have given us some of each model.
                if files.companions and (changed := files.changed()):
                    raise ModelError(f"{FileChangedError(changed)}.")
            yield main


class ConvertedFrontend(ModelFiles):
    """A subclass imports its framework only inside `convert`."""

    @abstractmethod
    def convert(self, signature: str | None) -> OnnxSource:
        """The model in ONNX, with the framework's names on its nodes. Its faults are raised as our own errors."""

    def as_onnx(self, options: CompileOptions) -> Frontend:
        return OnnxFrontend(self.convert(options.signature))

    def read(self, options: CompileOptions) -> Imported:
        return self.as_onnx(options).read(options)

    def ports(self, options: CompileOptions) -> Manifest:
        return self.as_onnx(options).ports(options)


def _copy(files: SourceFiles, path: Path, destination: Path) -> None:
    try:
        content = files.read(path)
    except OSError as error:
        raise ModelError(f"cannot read '{path}': {error.strerror}.") from None
    destination.parent.mkdir(parents=True, exist_ok=True)
    destination.write_bytes(content)


class ConvertedInMemory(Frontend):
    """A model that is converted as it is traced. It keeps nothing of its framework, so it can be pickled."""

    def hold(self, model: LooseModel, specs: Iterable[Spec]) -> None:
        self.model = model
        self._examples = {spec.name: spec.example for spec in specs if spec.example is not None}
        digest = xxh3_128(model.proto.SerializeToString(deterministic=True) + repr(self._examples).encode())
        for name, array in model.weights.items():
            digest.update(f"{name} {array.dtype} {array.shape}".encode())
            digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        self.fingerprint = digest.digest()

    def as_onnx(self, options: CompileOptions) -> Frontend:
        return OnnxFrontend(self.model)

    def read(self, options: CompileOptions) -> Imported:
        examples: Mapping[str | int, Sequence[int]] = {
            name: shape for name, shape in self._examples.items() if not options.shapes
        }
        return self.as_onnx(options).read(replace(options, example_shapes=options.example_shapes or examples))

    def ports(self, options: CompileOptions) -> Manifest:
        return self.as_onnx(options).ports(options)

    def retained(self) -> Frontend:
        """Its weights are the framework's own buffers, until the framework changes them."""
        return self
