"""Every error that Tensorkiln raises on purpose, and the codes that tell messages apart."""

from __future__ import annotations

from collections.abc import Iterable
from enum import StrEnum
from typing import Any


class Code(StrEnum):
    """What a failed check, a fault or a remark means to a program. Artifacts store the values, which never change."""

    RESHAPE = "reshape"
    BAD_INDEX = "bad_index"
    BAD_MATRIX = "bad_matrix"

    #: A sum behind such a factor may hide the collapse from a trace, which sees only what is stored.
    VANISHING_FACTOR = "vanishing_factor"
    GENERIC_KERNEL = "generic_kernel"
    SPLIT_K = "split_k"
    #: Why a tensor was stored instead of being fused into its readers. The first stands for any other reason.
    STORED = "stored"
    STORED_FOR_LAYOUT = "stored_for_layout"
    STORED_WHOLE = "stored_whole"
    STORED_AS_OUTPUT = "stored_as_output"
    STORED_FOR_UPDATE = "stored_for_update"
    STORED_FOR_READERS = "stored_for_readers"


class Coded(str):
    """A message or a remark that carries its code through the compiler, so that its words are free to change."""

    code: Code | None

    def __new__(cls, text: str, code: Code | None = None) -> Coded:
        coded = super().__new__(cls, text)
        coded.code = code
        return coded


def code_of(text: str) -> Code | None:
    return text.code if isinstance(text, Coded) else None


class Error(Exception):
    """The base of Tensorkiln's errors."""


class ModelError(Error):
    """The source is not a valid model."""


class UnsupportedError(Error):
    """The model or the request is valid, but beyond Tensorkiln."""


class InputError(Error):
    """An input or an option does not suit the model."""

    def __init__(self, *args: object, code: str | None = None) -> None:
        super().__init__(*args)
        self.code = code


class ContextError(InputError):
    """A prompt does not fit a language model's context."""


class SourceNeededError(InputError):
    """A diagnostic needs the model's source, which is not at hand. The message says why, and what to do."""

    ARTIFACT = "a compiled artifact holds only machine code. Give the file that it was compiled from"

    def __str__(self) -> str:
        return f"this needs the source model, but {self.args[0]}."


class ReshapeError(InputError):
    """A computed entry of a new shape was compiled as a plain size, but stands for a copied or an open one."""

    #: The message of the check that finds this.
    CHECK = Coded(
        "computes a 0 or a -1 that is no size, which the code for it does not expect. "
        "Run the model from its source and not as a stream, or fix its sizes with shapes=",
        Code.RESHAPE,
    )

    def __init__(self, message: str, nodes: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.nodes = tuple(nodes)


class DeviceError(Error):
    """A device is missing, or cannot do what was asked of it."""


class ArtifactError(Error):
    """An artifact cannot be written, read or run on this machine."""


class DynamicSizeError(UnsupportedError):
    """A size that varies would have to be known when compiling. If an input's axes decide it, they can be fixed."""

    def __init__(self, message: str, *sizes: Any) -> None:
        super().__init__(message)
        self.sizes = sizes


class NeedsValues(UnsupportedError):  # noqa: N818
    """A rank or an axis depends on the values of these inputs, so the model compiles only once they are known.

    With `axes`, it is the sizes of those that must be known, each given as an input's name and a place in its shape.
    With neither, examples of the inputs' shapes will do.
    """

    def __init__(self, names: Iterable[str] = (), axes: Iterable[tuple[str, int]] = ()) -> None:
        self.names, self.axes = tuple(names), tuple(axes)
        #: The inputs, outputs and metadata that the model declares, as a `Manifest` of the layer above.
        self.manifest: Any = None
        super().__init__(self.names, self.axes)

    @property
    def has_containers(self) -> bool:
        """Whether the model takes or gives a sequence or an optional."""
        ports = [*self.manifest["inputs"], *self.manifest["outputs"]] if self.manifest else []
        return any(port.get("is_sequence") or port.get("is_optional") for port in ports)

    def __str__(self) -> str:
        if not self.names:
            return "a rank in the model depends on the shapes of its inputs, which are not known yet."
        listed = ", ".join(map(repr, self.names))
        if self.has_containers:
            return f"the model has sequences or optionals as inputs or outputs ({listed}), so it compiles when called."
        return f"the model's structure depends on the values of {listed}, which are not known yet."


class CompilerError(Error):
    """Tensorkiln broke one of its own rules. This is a fault in Tensorkiln, never in the model."""
