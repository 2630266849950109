"""Checks the keywords of `compile` and `load`, and turns them into `CompileOptions` and a `RuntimeConfig`."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensorkiln import targets
from tensorkiln.errors import DeviceError, InputError
from tensorkiln.options import CompileOptions, RuntimeConfig
from tensorkiln.targets import Target, gpus

Shape = tuple[int, ...]

PRECISIONS = ("fp16", "bf16", "int16", "int8")
_MAX_THREADS = 4096


def checked_config(device: object = "cpu", threads: object = None, cache: object = True) -> RuntimeConfig:
    if not isinstance(cache, bool):
        raise InputError(f"cache must be True or False, but it is {cache!r}. TENSORKILN_CACHE_DIR chooses the folder.")
    count = checked_threads(threads)
    return RuntimeConfig(check_device(device), count, cache)


def checked_options(
    config: RuntimeConfig,
    *,
    target: object = None,
    precision: object = None,
    shapes: object = None,
    example_inputs: object = None,
    signature: object = None,
    is_tentative: bool = False,
) -> CompileOptions:
    """A tentative target does not wait for the trial of a GPU's matrix unit. Only `build_runnable` can take one."""
    if signature is not None and not isinstance(signature, str):
        raise InputError(f"signature must be a name such as 'serving_default', or None, but it is {signature!r}.")
    return CompileOptions(
        targets=_checked_targets(target, config.device, is_tentative),
        precision=_checked_precision(precision),
        signature=signature,
        shapes=_checked_shapes(shapes),
        example_shapes=_example_shapes(example_inputs),
    )


def runnable_target(options: CompileOptions, device: str) -> Target:
    """A target whose code runs on the device: one of the options', if possible."""
    if device != "cpu":
        from tensorkiln.api.devices import target_of

        return target_of(device)
    return targets.best_runnable(each for each in options.targets if not each.gpu) or targets.host()


def check_device(device: object) -> str:
    """Gives "cpu", or the "opencl:N" of a device that can be opened."""
    if gpus.is_opencl(device):
        from tensorkiln.runtime.opencl.device import open_device

        return open_device(str(device)).name
    if not isinstance(device, str) or device != "cpu":
        raise DeviceError(
            f"there is no device {device!r}. Give 'cpu', 'opencl' for the best GPU of any maker, "
            "or 'opencl:N' as `kiln.devices()` numbers it."
        )
    return device


def checked_threads(threads: object) -> int | None:
    if threads is None:
        return None
    count = _whole_number(threads)
    if count is None or not 1 <= count <= _MAX_THREADS:
        raise InputError(f"threads must be a whole number from 1 to {_MAX_THREADS}, or None, but it is {threads!r}.")
    return count


def _checked_precision(precision: object) -> str | None:
    if precision is None or (isinstance(precision, str) and precision in (*PRECISIONS, "int4")):
        return precision
    choices = ", ".join(map(repr, PRECISIONS))
    raise InputError(
        f"there is no precision {precision!r}. Give one of {choices}, or none to keep the model's types. "
        "A language model also takes 'int4'."
    )


def _checked_targets(target: object, device: str, is_tentative: bool) -> tuple[Target, ...]:
    if target is None:
        return (targets.host() if device == "cpu" else _gpu_target(device, device, is_tentative),)
    names = [target] if isinstance(target, str) else target
    if not isinstance(names, list | tuple | set) or not names or not all(isinstance(name, str) for name in names):
        raise InputError(f"target must be a name such as 'avx2', or a list of names, but it is {target!r}.")
    for_cpus = sorted({targets.named(name) for name in names if not gpus.is_opencl(name)}, key=targets.preference)
    gpu_names = sorted(set(filter(gpus.is_opencl, names))) or ([] if device == "cpu" else [device])
    for_gpus = {each.name: each for each in (_gpu_target(name, device, is_tentative) for name in gpu_names)}
    return (*for_cpus, *for_gpus.values())


def _gpu_target(name: str, device: str, is_tentative: bool) -> Target:
    """As a target, "opencl" is the model's device if that is one."""
    if name != gpus.PRESENT and name != device:
        return gpus.intel_target(name)
    from tensorkiln.api.devices import expected_target, target_of

    return (expected_target if is_tentative else target_of)(name if device == "cpu" else device)


def _checked_shapes(shapes: object) -> dict[str, int | Shape]:
    if shapes is None:
        return {}
    if not isinstance(shapes, Mapping) or not all(isinstance(name, str) for name in shapes):
        raise InputError(f"shapes must be a dict such as {{'x': (1, 3)}} or {{'batch': 1}}, but it is {shapes!r}.")
    return {name: _checked_sizes(name, sizes) for name, sizes in shapes.items()}


def _checked_sizes(name: str, given: Any) -> int | Shape:
    is_shape = isinstance(given, Sequence) or np.ndim(given) > 0
    sizes = []
    for element in given if is_shape else [given]:
        size = _whole_number(element)
        if size is None or not 0 <= size < 2**63:
            raise InputError(f"shapes gives {given!r} for '{name}', but each size must be a whole number, 0 or more.")
        sizes.append(size)
    return tuple(sizes) if is_shape else sizes[0]


def _example_shapes(examples: object) -> dict[str | int, Shape]:
    if examples is None:
        return {}
    if isinstance(examples, Mapping) and all(isinstance(name, str) for name in examples):
        return {name: _shape_of(name, value) for name, value in examples.items()}
    if isinstance(examples, tuple | list):
        return {position: _shape_of(position, value) for position, value in enumerate(examples)}
    raise InputError(
        f"example_inputs must be a tuple, or a dict by input name, but it is of type {type(examples).__name__}."
    )


def _shape_of(name: str | int, value: Any) -> Shape:
    try:
        return tuple(map(int, np.shape(value)))
    except (TypeError, ValueError) as error:
        raise InputError(f"example input {name!r} is not an array: {error}") from None


def _whole_number(value: Any) -> int | None:
    try:
        return None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        return None
