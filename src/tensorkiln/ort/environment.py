"""Execution providers and the settings of the whole process."""

from __future__ import annotations

import operator
import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from tensorkiln import version

NAME = "onnxruntime"
#: The release of ONNX Runtime whose interface this follows. Programs compare it with the oldest that they accept.
VERSION = "1.32.0"

#: Under this name programs hand over NumPy arrays and ask for nothing else, whichever device does the work.
PROVIDER = "CPUExecutionProvider"

Providers: TypeAlias = Sequence[str | tuple[str, Mapping[Any, Any]]]

_seed: int | None = None


def check_providers(providers: Providers | None, options: Sequence[Mapping[Any, Any]] | None) -> None:
    if providers is None:
        return
    if isinstance(providers, str) or not isinstance(providers, Sequence):
        raise ValueError(f"providers must be a list of names or of (name, options) pairs, but it is {providers!r}.")
    if options is not None and len(options) != len(providers):
        raise ValueError(f"there are {len(providers)} providers, but provider_options has {len(options)} entries.")
    for provider in providers:
        match provider:
            case str(name) | (str(name), Mapping()):
                if name != PROVIDER:
                    warnings.warn(
                        f"the provider {name!r} is not available, and {PROVIDER!r} is used. "
                        "TENSORKILN_DEVICE chooses where the model runs.",
                        stacklevel=3,
                    )
            case _:
                raise ValueError(f"a provider is a name or a (name, options) pair, but this is {provider!r}.")


def get_available_providers() -> list[str]:
    return [PROVIDER]


def get_all_providers() -> list[str]:
    return [PROVIDER]


def get_device() -> str:
    return "CPU"


def get_version_string() -> str:
    return VERSION


def get_build_info() -> str:
    return f"Tensorkiln {version.__version__}, with the interface of ONNX Runtime {VERSION}"


def has_collective_ops() -> bool:
    return False


def print_debug_info() -> None:
    sys.stdout.write(f"{get_build_info()}\nPython {sys.version}\n")


def set_seed(seed: int) -> None:
    """Seeds the random operators that have no seed of their own, in every session that is made from now on."""
    global _seed
    _seed = operator.index(seed)


def current_seed() -> int | None:
    return _seed


def _no_op(*arguments: object, **keywords: object) -> None:
    """Accepted, and does nothing."""


disable_telemetry_events = enable_telemetry_events = _no_op
set_default_logger_severity = set_default_logger_verbosity = set_default_logger_callback = _no_op
create_and_register_allocator = create_and_register_allocator_v2 = _no_op
register_execution_provider_library = unregister_execution_provider_library = _no_op
preload_dlls = set_global_thread_pool_sizes = _no_op
