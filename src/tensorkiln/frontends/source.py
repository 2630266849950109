"""The front-end protocol, and `Source`: a model in any format, before it is read.

To add a format, implement `Frontend`, or `converted.ConvertedFrontend`, and give it a row in `formats.FORMATS`.
A front end is imported only when something has to be read.
"""

from __future__ import annotations

import importlib
import os
import stat
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from tensorkiln.errors import InputError, ModelError, UnsupportedError
from tensorkiln.frontends.formats import HUB_PREFIX, Format, format_of_file, format_of_object, header_of, main_file_in
from tensorkiln.options import CompileOptions
from tensorkiln.runtime.artifact.format import MAGIC
from tensorkiln.runtime.artifact.program import Manifest
from tensorkiln.runtime.files.sources import SourceFiles

if TYPE_CHECKING:
    from tensorkiln.frontends.hub import HubFile
    from tensorkiln.graph import Network, Tensor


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

    It is constructed from `SourceFiles`, bytes or one of the format's classes. With a class that is traced it is also
    given the options, `example_inputs` and `dynamic_shapes`, of which the last two may be None.
    """

    #: What the cache knows a traced model by, since no bytes stand for it.
    fingerprint: bytes | None = None
    convention: CallingConvention | None = None
    #: Whether its files may hold several functions, of which `CompileOptions.signature` chooses one.
    has_signatures = False
    #: False once `read` has found that the program's own code has a part in the model, so that no cache may hold it.
    is_self_contained = True

    @abstractmethod
    def read(self, options: CompileOptions) -> Imported:
        """A fresh network. `NeedsValues` if its structure depends on inputs that the options do not fix."""

    def check(self) -> None:  # noqa: B027
        """Raises what `read` would for a damaged language model, but touches none of its matrices."""

    def ports(self, options: CompileOptions) -> Manifest:
        """The declared inputs, outputs and metadata, as a manifest, for a model that `read` refuses."""
        return {"inputs": [], "outputs": [], "metadata": {}}

    def files(self) -> dict[str, Path]:
        """The files of external data, by the model's names for them. The format's companions are not among them."""
        return {}

    def as_onnx(self, options: CompileOptions) -> Frontend | None:
        """The same model under ONNX's front end, if it can be: quantising and `kiln trace --dump` write ONNX files."""
        return None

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

    def __init__(self, content: Path | bytes | Frontend, hub_file: HubFile | None = None) -> None:
        self.content, self._hub_file = content, hub_file
        #: That of a file or of bytes.
        self.format = None if isinstance(content, Frontend) else format_of_file(content)
        #: What a path is read through.
        self.files = None
        #: As its front end has found.
        self.is_self_contained = True
        if isinstance(content, Path) and self.format:
            self.files = SourceFiles(content.absolute(), self.format.companions_of(content.absolute()))

    @staticmethod
    def of(model: object) -> Source:
        """Any model that declares its inputs."""
        if isinstance(model, str) and model.startswith(HUB_PREFIX):
            from tensorkiln.frontends.hub import HubFile

            return Source(*HubFile.parse(model).fetch())
        if isinstance(model, str | os.PathLike):
            return Source(_checked_file(Path(os.fsdecode(model))))
        if isinstance(model, bytes | bytearray | memoryview):
            return Source(bytes(model))
        if needs_tracing(model):
            return Source.traced(model, CompileOptions(), None, None)
        frontend = _construct(_checked_format(model), model)
        return Source(frontend if (content := frontend.serialized()) is None else content)

    @staticmethod
    def traced(model: object, options: CompileOptions, example_inputs: Any, dynamic_shapes: Any) -> Source:
        return Source(_construct(_checked_format(model), model, options, example_inputs, dynamic_shapes))

    @property
    def frontend(self) -> Frontend:
        if isinstance(self.content, Frontend):
            return self.content
        assert self.format
        return _construct(self.format, self.files or self.content)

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

    @property
    def is_language_model(self) -> bool:
        return self.format is not None and self.format.is_language_model

    @property
    def artifact_path(self) -> Path | None:
        """The file, if it is to be loaded and not compiled. A `.kiln` file is, even if damage has hidden what it is."""
        if isinstance(self.content, Path) and (self.content.suffix == ".kiln" or self.is_artifact()):
            return self.content
        return None

    def is_artifact(self) -> bool:
        return not isinstance(self.content, Frontend) and header_of(self.content).startswith(MAGIC)

    def check(self) -> None:
        """A language model's header shows any damage at once, where hashing its file would take seconds."""
        if self.is_language_model:
            with self._opened(frontend := self.frontend):
                frontend.check()

    def read(self, options: CompileOptions) -> Imported:
        what = f"'{self.content}'" if isinstance(self.content, Path) else "the model"
        if self.is_artifact():
            raise ModelError(f"{what} is a compiled artifact, and its source is needed. `kiln.load` opens it.")
        if options.precision == "int4" and not self.is_language_model:
            raise InputError(
                f"precision 'int4' is for language models in GGUF files or folders, but {what} is not one."
            )
        frontend = self.frontend
        if options.signature is not None and not frontend.has_signatures:
            raise InputError(f"signature is {options.signature!r}, but {what} has no signatures to choose from.")
        with self._opened(frontend):
            imported = frontend.read(options)
        self.is_self_contained = frontend.is_self_contained
        return imported

    @contextmanager
    def _opened(self, frontend: Frontend) -> Iterator[None]:
        with needing_extra(self.format and self.format.extra):
            if self._hub_file and isinstance(self.content, Path):
                self._hub_file.fetch_external_data(self.content, frontend.files)
            yield


def needs_tracing(model: object) -> bool:
    return (format := format_of_object(model)) is not None and format.is_traced


def _checked_format(model: object) -> Format:
    if format := format_of_object(model):
        return format
    raise ModelError(
        "a model is a path, 'hf:owner/repo/file.onnx', bytes, an onnx.ModelProto, a PyTorch module, a Keras model, "
        f"a tf.function or a jitted JAX function, but this is of type {type(model).__name__}."
    )


def _construct(format: Format, *arguments: Any) -> Frontend:
    module, _, name = format.frontend.rpartition(".")
    with needing_extra(format.extra):
        frontend: Frontend = getattr(importlib.import_module(f"{__package__}.{module}"), name)(*arguments)
    return frontend


@contextmanager
def needing_extra(extra: str | None) -> Iterator[None]:
    """A module that the block cannot find is one that this extra of the package installs."""
    try:
        yield
    except ModuleNotFoundError as error:
        if extra is None:
            raise
        package = str(error.name).partition(".")[0]
        raise UnsupportedError(f'this model needs `{package}`: pip install "tensorkiln[{extra}]"') from error


def _checked_file(path: Path) -> Path | bytes:
    try:
        mode = path.stat().st_mode
        if stat.S_ISFIFO(mode):
            return path.read_bytes()
        if stat.S_ISDIR(mode):
            if main := main_file_in(path):
                return main.absolute()
            from tensorkiln.frontends.foreign import describe_folder

            raise ModelError(f"'{path}' is {describe_folder(path)}")
        if not stat.S_ISREG(mode):
            raise ModelError(f"'{path}' is not a regular file. Name the model's file.")
        path.open("rb").close()
    except FileNotFoundError:
        raise ModelError(f"the model file '{path}' does not exist.") from None
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read '{path}': {getattr(error, 'strerror', error)}.") from error
    return path.absolute()
