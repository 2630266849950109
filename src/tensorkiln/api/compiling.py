"""The two ways to get a `Model`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorkiln.api.building import Progress, log_progress, model_for
from tensorkiln.api.model import Model
from tensorkiln.api.options import Request, check_device, checked_threads
from tensorkiln.api.provenance import Provenance
from tensorkiln.api.sources import Source, is_from_pytorch
from tensorkiln.errors import ArtifactError, InputError, NeedsValues
from tensorkiln.runtime.cache import artifacts
from tensorkiln.runtime.process.interrupts import interruptible
from tensorkiln.runtime.process.stacks import on_large_stack

if TYPE_CHECKING:
    import onnx
    import torch


def compile(
    model: str | os.PathLike[str] | bytes | onnx.ModelProto | torch.nn.Module | torch.export.ExportedProgram,
    *,
    device: str = "cpu",
    precision: str | None = None,
    threads: int | None = None,
    shapes: Mapping[str, int | Sequence[int]] | None = None,
    target: str | Sequence[str] | None = None,
    example_inputs: tuple[Any, ...] | Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    cache: bool = True,
) -> Model:
    """Compiles a model to native code, or finds it already compiled in the cache.

    Args:
        model: The path of an ONNX file, "hf:owner/repo/file.onnx", a file's bytes, or an `onnx.ModelProto`.
            Or a PyTorch module or `ExportedProgram`, whose weights are copied as they are now.
        device: "cpu"; "opencl", for the best OpenCL device; or "opencl:N", as `devices` numbers them.
        precision: None keeps the model's own types. "fp16" and "bf16" store weights and activations in 16 bits; a
            tensor that overflows fp16 is kept wide, with a warning. "int8" quantises the layers that gain by it.
        threads: How many threads a call may use. None uses the cores that the process may use.
        shapes: Fixes sizes, by input (`{"x": (1, 3, 224, 224)}`) or by dimension name (`{"batch": 1}`).
        target: What to compile for, such as "avx2", "aarch64-macos" or "opencl:dg2", or a list. None is the device.
            A model for another machine can be saved, but not run.
        example_inputs: Inputs of typical sizes, to tune for. Other sizes still run. A PyTorch module is traced
            on them, and only the sizes in `dynamic_shapes` may then differ. Under "fp16" the model is run on them
            once, to find the tensors that need more range.
        dynamic_shapes: For a PyTorch module, as in `torch.export`. An ONNX model declares its own dynamic sizes.
        cache: Whether to use the cache, which is in `TENSORKILN_CACHE_DIR` or else in the user's cache folder.
    """
    threads = checked_threads(threads)
    is_module = is_from_pytorch(model)
    examples = None if is_module else example_inputs
    checked = on_large_stack(Request.checked)  # It may open a driver.
    request = checked(device=device, target=target, shapes=shapes, example_inputs=examples, precision=precision)
    if not isinstance(cache, bool):
        raise InputError(f"cache must be True or False, but it is {cache!r}. TENSORKILN_CACHE_DIR chooses the folder.")
    if is_module:
        with interruptible():
            from tensorkiln.api.modules import compile_module

            return compile_module(model, request, example_inputs, dynamic_shapes, threads=threads, cache=cache)
    source = on_large_stack(Source.of)(model)
    if dynamic_shapes is not None:
        raise InputError("dynamic_shapes is for PyTorch modules. An ONNX model declares which of its sizes vary.")
    return compile_source(source, request, threads=threads, cache=cache, examples=examples)


@on_large_stack
@interruptible()
def compile_source(
    source: Source,
    request: Request,
    *,
    threads: int | None,
    cache: bool,
    progress: Progress = log_progress,
    examples: object = None,
) -> Model:
    """`compile`, once its keywords are checked."""
    try:
        return model_for(source, request, threads=threads, cache=cache, progress=progress, examples=examples)
    except NeedsValues as need:
        from tensorkiln.api.containers import ContainerModel
        from tensorkiln.api.specialising import SpecialisingModel

        kind = ContainerModel if need.has_containers else SpecialisingModel
        return kind(source, request, need, threads=threads, cache=cache)


def load(path: str | os.PathLike[str], *, device: str = "cpu", threads: int | None = None) -> Model:
    """Opens a `.kiln` file, and picks the fastest of its targets that the device can run.

    The file holds machine code: load only one that you would trust as a shared library.
    """
    return _load(path, device, threads)


@on_large_stack
@interruptible()
def _load(path: str | os.PathLike[str], device: str, threads: int | None) -> Model:
    device = check_device(device)
    threads = checked_threads(threads)
    if not isinstance(path, str | os.PathLike):
        raise ArtifactError(f"load takes the path of a .kiln file, but this is of type {type(path).__name__}.")
    provenance = Provenance(uses_cache=True)
    provenance.startup.begin("opening the artifact")
    artifact = artifacts.loaded(Path(path))
    provenance.startup.stop()
    model = Model(artifact, threads=threads, device=device, provenance=provenance)
    model._check_runnable()
    return model
