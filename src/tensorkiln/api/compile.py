"""`kiln.compile` and `kiln.load`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorkiln.api.build import Progress, build_runnable, log_progress
from tensorkiln.api.fp16_fallback import OverflowRecord, warn_of_fallback
from tensorkiln.api.model import Model
from tensorkiln.api.options import checked_config, checked_options
from tensorkiln.api.provenance import Provenance
from tensorkiln.api.specialize import InputDependence, Specializer
from tensorkiln.dtypes import Array
from tensorkiln.errors import ArtifactError, InputError, NeedsValues
from tensorkiln.frontends.source import CallingConvention, Frontend, Source, needs_tracing
from tensorkiln.options import CompileOptions, RuntimeConfig
from tensorkiln.runtime.artifact.mapped import MappedArtifact
from tensorkiln.runtime.cache import artifacts
from tensorkiln.runtime.executable import Stopwatch, edges_of, variant_for
from tensorkiln.runtime.io import Port, arrays_for, bind_arguments
from tensorkiln.runtime.process.threads import interruptible, on_large_stack

if TYPE_CHECKING:
    from collections.abc import Callable

    import onnx
    import torch

    #: The models of Keras, TensorFlow and JAX are all callable.
    ModelLike = str | os.PathLike[str] | bytes | onnx.ModelProto | torch.export.ExportedProgram | Callable[..., Any]


def compile(
    model: ModelLike,
    *,
    device: str = "cpu",
    precision: str | None = None,
    threads: int | None = None,
    shapes: Mapping[str, int | Sequence[int]] | None = None,
    target: str | Sequence[str] | None = None,
    example_inputs: tuple[Any, ...] | Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    signature: str | None = None,
    cache: bool = True,
) -> Model:
    """Compiles a model to native code, or finds it already compiled in the cache.

    Args:
        model: The path of an ONNX, Keras, TFLite or StableHLO file, or of a SavedModel's or a Paddle model's folder;
            "hf:owner/repo/file.onnx"; a file's bytes; or an `onnx.ModelProto`. Or a PyTorch module or
            `ExportedProgram`, a Keras model, a `tf.function` or a jitted JAX function, whose weights are copied as
            they are now.
        device: "cpu"; "opencl", for the best OpenCL device; or "opencl:N", as `devices` numbers them.
        precision: None keeps the model's own types. "fp16" and "bf16" store weights and activations in 16 bits; a
            tensor that overflows fp16 is kept in fp32, with a warning. "bf16" also multiplies so where a CPU can.
            "int16" multiplies the layers that gain in 16-bit integers, about as accurately as fp16. "int8" quantises
            those that gain by it.
        threads: How many threads a call may use. None uses the cores that the process may use.
        shapes: Fixes sizes, by input (`{"x": (1, 3, 224, 224)}`) or by dimension name (`{"batch": 1}`).
        target: What to compile for, such as "avx2", "aarch64-macos" or "opencl:dg2", or a list. None is the device.
            A model for another machine can be saved, but not run.
        example_inputs: Inputs of typical sizes, to tune for. Other sizes still run. A module or a function is
            traced on them, and only the sizes in `dynamic_shapes` may then differ. Under "fp16" the model is run on
            them once, to find the tensors that need more range.
        dynamic_shapes: For a model that is traced, as in `torch.export`. A file declares its own dynamic sizes.
        signature: Which function to compile, of a file that holds several, as a SavedModel may. None is its default.
        cache: Whether to use the cache, which is in `TENSORKILN_CACHE_DIR` or else in the user's cache folder.
    """
    is_traced, startup = needs_tracing(model), Stopwatch()
    # Checking may open a driver.
    config = on_large_stack(checked_config)(device, threads, cache)
    options = on_large_stack(checked_options)(
        config,
        target=target,
        precision=precision,
        shapes=shapes,
        example_inputs=None if is_traced else example_inputs,
        signature=signature,
        is_tentative=True,
    )
    if is_traced:
        # On the caller's thread, whose modes the framework heeds.
        with interruptible():
            startup.following(log_progress)("tracing the model")
            source = Source.traced(model, options, example_inputs, dynamic_shapes)
    else:
        source = on_large_stack(Source.of)(model)
        if dynamic_shapes is not None:
            raise InputError(
                "dynamic_shapes is for PyTorch modules and other code that is traced. This model declares which of "
                "its sizes vary."
            )
    return compile_source(source, options, config, examples=example_inputs, startup=startup)


@on_large_stack
@interruptible()
def compile_source(
    source: Source,
    options: CompileOptions,
    config: RuntimeConfig,
    *,
    progress: Progress = log_progress,
    examples: Any = None,
    startup: Stopwatch | None = None,
) -> Model:
    """`compile`, once its keywords are checked."""
    provenance, startup = Provenance(source), startup or Stopwatch()
    convention = source.content.convention if isinstance(source.content, Frontend) else None
    overflows = OverflowRecord(source, config) if options.precision == "fp16" else None
    options = overflows.applied_to(options) if overflows else options
    startup.begin("looking in the cache")
    try:
        artifact, options = build_runnable(source, options, config, startup.following(progress))
    except NeedsValues as need:
        provenance.pin(source)
        return Model(Specializer(InputDependence.of(need), config, options, provenance, overflows), convention)
    if overflows and (arrays := _example_arrays(examples, artifact, convention)):
        startup.begin("checking the range of fp16")
        if overflows.add_from_examples(source, options, artifact, arrays):
            options = overflows.applied_to(options)
            artifact, options = build_runnable(source, options, config)
    startup.stop()
    warn_of_fallback(artifact)
    return Model(Specializer(artifact, config, options, provenance, overflows, startup), convention)


def _example_arrays(examples: Any, artifact: MappedArtifact, convention: CallingConvention | None) -> list[Array]:
    """Nothing, unless `example_inputs` has them all."""
    if examples is None:
        return []
    ports, edges = list(map(Port.of, artifact.manifest["inputs"])), edges_of(artifact)
    taken = edges.inputs if edges else ports
    positional, named = ((), dict(examples)) if isinstance(examples, Mapping) else (tuple(examples), {})
    feeds = convention.feeds(positional, named) if convention else bind_arguments(taken, positional, named)
    return arrays_for(ports, edges.encode(feeds, None)[0] if edges else feeds) if len(feeds) == len(taken) else []


def load(path: str | os.PathLike[str], *, device: str = "cpu", threads: int | None = None) -> Model:
    """Opens a `.kiln` file, and picks the fastest of its targets that the device can run.

    The file holds machine code: load only one that you would trust as a shared library.
    """
    return _load(path, device, threads)


@on_large_stack
@interruptible()
def _load(path: str | os.PathLike[str], device: str, threads: int | None) -> Model:
    config, startup = checked_config(device, threads), Stopwatch()
    if not isinstance(path, str | os.PathLike):
        raise ArtifactError(f"load takes the path of a .kiln file, but this is of type {type(path).__name__}.")
    startup.begin("opening the artifact")
    artifact = artifacts.loaded(Path(path))
    startup.stop()
    specializer = Specializer(artifact, config, startup=startup)
    variant_for(artifact, specializer.device)  # It raises if none can run here.
    return Model(specializer)
