"""The front-end protocol, format detection, and `Source`: a model in any format, before it is read.

To add a format, implement `Frontend` and give it a row in `_FORMATS`. A front end is imported only when something has
to be read, so a file that is in the cache starts without its framework.
"""

from __future__ import annotations

import importlib
import os
import re
import stat
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontends import hub
from tensorkiln.options import CompileOptions
from tensorkiln.runtime.artifact.format import MAGIC
from tensorkiln.runtime.artifact.program import Manifest
from tensorkiln.runtime.files.sources import SourceFiles

if TYPE_CHECKING:
    from tensorkiln.graph import Network, Tensor

_HEADER_BYTES = 256


class _Format(NamedTuple):
    """How to detect a format without importing it."""

    #: Its `Frontend`, as a dotted name under this package.
    frontend: str
    #: The classes of its models in memory.
    classes: tuple[str, ...] = ()
    #: A regular expression for the start of its files.
    magic: bytes | None = None
    #: Whether a model is code, which has a graph only once it is traced on example inputs.
    is_traced: bool = False


_FORMATS = (
    _Format("torch.frontend.TorchFrontend", ("torch.nn.Module", "torch.export.ExportedProgram"), is_traced=True),
    # ONNX has no magic number, so it comes last and takes every other file.
    _Format("onnx.frontend.OnnxFrontend", ("onnx.ModelProto",), magic=b""),
)


class Imported(NamedTuple):
    network: Network
    #: For the diagnostics: each tensor by every name that the source has for it. Empty if it has only their own.
    tensors: Mapping[str, Tensor]


class CallingConvention(Protocol):
    """Lets a compiled model take and give what the code that it was traced from does. It can be pickled."""

    def feeds(self, positional: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
        """The network's inputs among these arguments."""

    def call(self, run: Callable[[dict[str, Any]], dict[str, Any]], feeds: dict[str, Any]) -> Any:
        """The outputs of `run`, in the structure that the code returns."""


class Frontend(ABC):
    """One model, as the importer of its format sees it.

    It is constructed from `SourceFiles`, bytes or one of the format's classes. That of a traced format is also given
    the options, `example_inputs` and `dynamic_shapes`.
    """

    #: What the cache knows a traced model by, since no bytes stand for it.
    fingerprint: bytes | None = None
    convention: CallingConvention | None = None

    @abstractmethod
    def read(self, options: CompileOptions) -> Imported:
        """A fresh network. `NeedsValues` if its structure depends on inputs that the options do not fix."""

    def ports(self, options: CompileOptions) -> Manifest:
        """The declared inputs, outputs and metadata, as a manifest, for a model that `read` refuses."""
        return {"inputs": [], "outputs": [], "metadata": {}}

    def files(self) -> dict[str, Path]:
        """The files of external data, by the model's names for them."""
        return {}

    def overridable_initializers(self) -> frozenset[str]:
        """The weights that a call may feed, as if they were inputs."""
        return frozenset()

    def serialized(self) -> bytes | None:
        """A model in memory as the content of a file, if it can be."""
        return None

    def retained(self) -> Frontend | None:
        """What a compiled model may keep of a model in memory, in order to read it again. None if too much."""
        return None


class Source:
    """Whatever a user may hand to `compile`, reduced to a file, bytes, or a front end that holds it in memory."""

    def __init__(self, content: Path | bytes | Frontend, hub_file: hub.HubFile | None = None) -> None:
        self.content, self._hub_file = content, hub_file
        #: What a path is read through.
        self.files = SourceFiles(content.absolute()) if isinstance(content, Path) else None

    @staticmethod
    def of(model: object) -> Source:
        """Any model that needs no tracing."""
        if isinstance(model, str) and model.startswith(hub.PREFIX):
            hub_file = hub.HubFile.parse(model)
            return Source(hub_file.fetch(), hub_file)
        if isinstance(model, str | os.PathLike):
            return Source(_checked_file(Path(os.fsdecode(model))))
        if isinstance(model, bytes | bytearray | memoryview):
            return Source(bytes(model))
        if needs_tracing(model):
            raise UnsupportedError("this takes an ONNX model. Compile a PyTorch module with `kiln.compile`.")
        frontend = _frontend_for(model)(model)
        return Source(frontend if (content := frontend.serialized()) is None else content)

    @staticmethod
    def traced(model: object, options: CompileOptions, example_inputs: Any, dynamic_shapes: Any) -> Source:
        return Source(_frontend_for(model)(model, options, example_inputs, dynamic_shapes))

    @property
    def frontend(self) -> Frontend:
        if isinstance(self.content, Frontend):
            return self.content
        return _frontend_for(self._header())(self.files or self.content)

    @property
    def cache_identity(self) -> SourceFiles | bytes | None:
        """What the cache can know it by."""
        if isinstance(self.content, Frontend):
            return self.content.fingerprint
        return self.content if isinstance(self.content, bytes) else self.files

    @property
    def paths(self) -> list[Path]:
        """The files that it has been read from, which nothing may write over."""
        return self.files.paths if self.files else []

    def is_artifact(self) -> bool:
        return self._header().startswith(MAGIC)

    def read(self, options: CompileOptions) -> Imported:
        if self.is_artifact():
            what = f"'{self.content}'" if isinstance(self.content, Path) else "this"
            raise ModelError(f"{what} is a compiled artifact, and the ONNX model is needed. `kiln.load` opens it.")
        if self._hub_file and isinstance(self.content, Path):
            self._hub_file.fetch_external_data(self.content, self.frontend.files())
        return self.frontend.read(options)

    def _header(self) -> bytes:
        if not isinstance(self.content, Path):
            return self.content[:_HEADER_BYTES] if isinstance(self.content, bytes) else b""
        try:
            with self.content.open("rb") as file:
                return file.read(_HEADER_BYTES)
        except OSError:
            return b""  # The front end will say why it cannot be read.


def needs_tracing(model: object) -> bool:
    return any(_is_in(each, model) for each in _FORMATS if each.is_traced)


def _frontend_for(model: object) -> Callable[..., Frontend]:
    """Detects the format of a model in memory, or of a file by its first bytes."""
    for each in _FORMATS:
        if _is_in(each, model):
            module, _, name = each.frontend.rpartition(".")
            frontend: type[Frontend] = getattr(importlib.import_module(f"{__package__}.{module}"), name)
            return frontend
    raise ModelError(
        "a model is a path, 'hf:owner/repo/file.onnx', bytes, an onnx.ModelProto or a PyTorch module, "
        f"but this is of type {type(model).__name__}."
    )


def _is_in(format: _Format, model: object) -> bool:
    if isinstance(model, bytes):
        return format.magic is not None and re.match(format.magic, model, re.DOTALL) is not None
    # Nothing can be an instance of a class whose module has not been imported.
    places = (name.rpartition(".") for name in format.classes)
    return any(isinstance(model, getattr(sys.modules.get(module), name, ())) for module, _, name in places)


def _checked_file(path: Path) -> Path | bytes:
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
