"""Compile options, which decide the generated code, and the runtime configuration, which does not.

A warm start needs both to find its artifact, so this imports nothing of the compiler.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.targets import Target


@dataclass(frozen=True)
class CompileOptions:
    """A source and these decide an artifact. The fields from `fixed_values` on are set by `api.specialize`."""

    targets: Sequence[Target] = ()
    precision: str | None = None
    #: Which function to compile, of a file that holds several. None is its default.
    signature: str | None = None
    #: Sizes to fix, by input or by dimension name.
    shapes: Mapping[str, int | Sequence[int]] = field(default_factory=dict)
    #: Shapes to tune for, by an input's name or position.
    example_shapes: Mapping[str | int, Sequence[int]] = field(default_factory=dict)
    #: Whether ONNX Runtime or the standard decides where the two disagree, and the file's shapes do not.
    follows_onnxruntime: bool = False
    #: The values of the inputs that a rank or an axis depends on. They stay inputs, but the graph holds constants.
    fixed_values: Mapping[str, Array] = field(default_factory=dict)
    #: Likewise their sizes, by input and axis.
    fixed_sizes: Mapping[tuple[str, int], int] = field(default_factory=dict)
    #: The initialisers that a call overrides, which become inputs.
    fed_initializers: Sequence[str] = ()
    #: The reshape nodes whose computed shapes may hold a 0 or a -1.
    exact_reshapes: Sequence[str] = ()
    #: The activations that half precision leaves alone, by name. None is all of them.
    kept_in_fp32: Sequence[str] | None = ()

    def key(self) -> str:
        """The cache key. It follows from the fields, so that a new one cannot cause a stale hit."""
        return repr([_canonical(value) for value in vars(self).values()])


class RuntimeConfig(NamedTuple):
    """Where and how a model runs."""

    #: "cpu" or "opencl:N".
    device: str = "cpu"
    #: None is every core that the process may use.
    threads: int | None = None
    uses_cache: bool = False


def sha256(*pieces: Any) -> str:
    """For cache keys. Importing `hashlib` loads OpenSSL, which would add 2 % to the start of a loaded artifact."""
    import hashlib

    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()


def _canonical(value: Any) -> Any:
    """Plain data, whose `repr` is the same in every process."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, list | tuple):
        return [_canonical(item) for item in value]
    if isinstance(value, np.ndarray):
        return value.dtype.name, value.shape, sha256(value.tobytes())
    if isinstance(value, Target):
        return value.name, str(value.gpu)
    return sorted([(repr(key), _canonical(item)) for key, item in value.items()])
