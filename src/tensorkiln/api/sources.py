"""Whatever a user may hand to `compile`, reduced to a file or to bytes, without importing onnx or torch."""

from __future__ import annotations

import os
import stat
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from tensorkiln.api import hub
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.runtime.artifact.format import MAGIC
from tensorkiln.runtime.files.sources import SourceFiles

if TYPE_CHECKING:
    import onnx

    from tensorkiln.frontends.onnx.file.source import OnnxSource


@dataclass(frozen=True)
class Source:
    content: OnnxSource
    """A ModelProto only if it is too large for protobuf to serialise. Only a path or bytes have a key in the cache."""
    hub_file: hub.HubFile | None = None
    files: SourceFiles | None = field(init=False)
    """What the content is read through, if it is a path."""

    def __post_init__(self) -> None:
        files = SourceFiles(self.content.absolute()) if isinstance(self.content, Path) else None
        object.__setattr__(self, "files", files)

    @staticmethod
    def of(model: object) -> Source:
        if isinstance(model, str) and model.startswith(hub.PREFIX):
            hub_file = hub.HubFile.parse(model)
            return Source(hub_file.fetch(), hub_file)
        if isinstance(model, str | os.PathLike):
            return Source(_file(Path(os.fsdecode(model))))
        if isinstance(model, bytes | bytearray | memoryview):
            return Source(bytes(model))
        if _is_instance(model, "onnx", "ModelProto"):
            return Source(_serialised(model))  # type: ignore[arg-type]
        if is_from_pytorch(model):
            raise UnsupportedError("this takes an ONNX model. Compile a PyTorch module with `kiln.compile`.")
        raise ModelError(
            "a model is a path, 'hf:owner/repo/file.onnx', bytes, an onnx.ModelProto or a PyTorch module, "
            f"but this is of type {type(model).__name__}."
        )

    @property
    def cached_content(self) -> SourceFiles | bytes | None:
        """What the cache can know it by."""
        return self.content if isinstance(self.content, bytes) else self.files

    @property
    def paths(self) -> list[Path]:
        """The files that it has been read from, which nothing may write over."""
        return self.files.paths if self.files else []

    @property
    def is_loose(self) -> bool:
        return _is_instance(self.content, "tensorkiln.frontends.onnx.file.source", "LooseModel")

    def whole(self) -> Source:
        """With a loose model's weights copied into it, so that it can leave the process."""
        return Source.of(self.content.whole()) if self.is_loose else self  # type: ignore[union-attr]

    def is_artifact(self) -> bool:
        if isinstance(self.content, Path):
            with self.content.open("rb") as file:
                return file.read(len(MAGIC)) == MAGIC
        return isinstance(self.content, bytes) and self.content.startswith(MAGIC)

    def for_compiler(self) -> OnnxSource:
        """The content, with any external data in place."""
        if self.is_artifact():
            what = f"'{self.content}'" if isinstance(self.content, Path) else "this"
            raise ModelError(f"{what} is a compiled artifact, and the ONNX model is needed. `kiln.load` opens it.")
        if self.hub_file and isinstance(self.content, Path):
            self.hub_file.fetch_external_data(self.content)
        return self.files or self.content


def is_from_pytorch(model: object) -> bool:
    return _is_instance(model, "torch.nn", "Module") or _is_instance(model, "torch.export", "ExportedProgram")


def _is_instance(value: object, module: str, name: str) -> bool:
    """Nothing can be an instance of a class whose module has not been imported."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _file(path: Path) -> Path | bytes:
    try:
        mode = path.stat().st_mode
        if stat.S_ISFIFO(mode):
            return path.read_bytes()
        if stat.S_ISDIR(mode):
            from tensorkiln.frontends.foreign import describe_folder

            raise ModelError(f"'{path}' is {describe_folder(path)}")
        if not stat.S_ISREG(mode):
            raise ModelError(f"'{path}' is not a regular file. Name the model's .onnx file.")
        path.open("rb").close()
    except FileNotFoundError:
        raise ModelError(f"the model file '{path}' does not exist.") from None
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read '{path}': {getattr(error, 'strerror', error)}.") from error
    return path.absolute()


def _serialised(model: onnx.ModelProto) -> bytes | onnx.ModelProto:
    from google.protobuf.message import EncodeError

    try:
        return bytes(model.SerializeToString(deterministic=True))
    except (EncodeError, ValueError):
        return model
