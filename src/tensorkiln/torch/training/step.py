"""`train_step`: its cache of guarded programs, its recompilation policy, and its fallback to eager PyTorch."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

import torch
from torch.nn import Module

from tensorkiln.api.model import Model
from tensorkiln.errors import Error, InputError, ModelError, UnsupportedError
from tensorkiln.runtime.process.garbage import collector_paused
from tensorkiln.torch.compiler import FallbackWarning
from tensorkiln.torch.diagnostics import with_torch_remedies
from tensorkiln.torch.eager.memory import is_on_device
from tensorkiln.torch.hooks import compiling
from tensorkiln.torch.options import BackendOptions
from tensorkiln.torch.training import proxies
from tensorkiln.torch.training.accumulation import Accumulator, Summation
from tensorkiln.torch.training.batches import Batch, Shapes
from tensorkiln.torch.training.capture import Arguments, CaptureError, new_code
from tensorkiln.torch.training.eager_step import eager_step
from tensorkiln.torch.training.labels import path_of
from tensorkiln.torch.training.optimizers import Updater, parameters_of, rule_for
from tensorkiln.torch.training.program import BoundProgram, StepProgram, StepSpec, new_program
from tensorkiln.torch.training.state_tensors import (
    CapturedState,
    check_supported,
    named_tensors,
    paths_of,
    refuse_shared_memory,
)
from tensorkiln.torch_internals.modules import uncompiled

if TYPE_CHECKING:
    from tensorkiln.diagnostics.profiling.profile import Profile
    from tensorkiln.diagnostics.tracing.trace import Trace

#: A full batch and a shorter last one are each specialised. After that, or for tokens, sizes are dynamic.
_MAX_STATIC_SHAPES = 2
_MAX_PROGRAMS = 16
#: After so many programs of which none ran twice, steps run eagerly, and compiling is tried at doubling intervals.
_MAX_MISSES = 8

#: A bound program whose guards hold, the call's arguments, and the values of the capture's inputs.
_CacheHit = tuple[BoundProgram, Arguments, Sequence[Any]]


def train_step(
    model: Module,
    loss_fn: Callable[[Any, Any], torch.Tensor],
    optimizer: torch.optim.Optimizer,
    device: str | torch.device | None = None,
    *,
    max_grad_norm: float | None = None,
    accumulate: int = 1,
    freeze: bool = True,
    threads: int | None = None,
    cache: bool = True,
) -> TrainStep:
    """Returns `step(inputs, targets) -> loss`: the forward pass, the backward pass and the update, compiled.

    Args:
        model: Called as `model(inputs)`; with a tuple or a list as `model(*inputs)`; with a dict as `model(**inputs)`.
        loss_fn: Called as `loss_fn(outputs, targets)`, and gives a tensor of one element.
        optimizer: SGD, Adam or AdamW from `torch.optim`. Its settings are read at each step.
        device: "cpu", "opencl" or "opencl:N". None is "opencl" for a model on "ocl", and otherwise "cpu".
        max_grad_norm: Clips the gradients before each update, as `torch.nn.utils.clip_grad_norm_` does.
        accumulate: Every n-th call updates, with the mean of the last n gradients. Each call gives its batch's loss.
        freeze: On a CPU, whether large parameters that need no gradient are packed once, at the cost of two copies.
        threads: None takes `torch.get_num_threads()`.
        cache: As for `kiln.compile`.
    """
    model = uncompiled(model)
    _check_arguments(model, loss_fn, optimizer)
    _check_accumulation(max_grad_norm, accumulate)
    rule_for(optimizer)
    is_on_ocl = any(map(is_on_device, model.parameters()))
    given = {"device": device, "threads": threads, "cache": cache, "freeze": freeze}
    options = BackendOptions.checked(given, is_on_ocl=is_on_ocl)
    return TrainStep(model, loss_fn, optimizer, options, accumulate, max_grad_norm)


def _check_arguments(model: object, loss_fn: object, optimizer: object) -> None:
    for name, value, is_right, expected in (
        ("model", model, isinstance(model, Module), "a torch.nn.Module"),
        ("loss_fn", loss_fn, callable(loss_fn), "a function of the outputs and the targets"),
        ("optimizer", optimizer, isinstance(optimizer, torch.optim.Optimizer), "a torch.optim.Optimizer"),
    ):
        if not is_right:
            raise InputError(f"{name} must be {expected}, but it is of type {type(value).__name__}.")
    assert isinstance(model, Module)
    if any(isinstance(each, torch.nn.parallel.DistributedDataParallel) for each in model.modules()):
        raise UnsupportedError(
            "train_step cannot run DistributedDataParallel, which exchanges gradients between the backward pass and "
            'the update. Use torch.compile(model, backend="tensorkiln") and call the optimiser as usual.'
        )


def _check_accumulation(max_grad_norm: Any, accumulate: Any) -> None:
    if isinstance(accumulate, bool) or not isinstance(accumulate, Integral) or accumulate < 1:
        raise InputError(f"accumulate must be a whole number of batches, at least 1, but it is {accumulate!r}.")
    is_number = isinstance(max_grad_norm, Real) and not isinstance(max_grad_norm, bool)
    if max_grad_norm is not None and not (is_number and max_grad_norm > 0):
        raise InputError(f"max_grad_norm must be a positive number, or None not to clip, but it is {max_grad_norm!r}.")


class TrainStep:
    """Call it with a batch. It compiles at the first call, and again when its Python would do something else."""

    def __init__(
        self,
        model: Module,
        loss_fn: Callable[..., Any],
        optimizer: torch.optim.Optimizer,
        options: BackendOptions,
        accumulate: int,
        max_grad_norm: float | None,
    ) -> None:
        self._model, self._loss_fn, self._optimizer, self._options = model, loss_fn, optimizer, options
        self._code, self._model_device = new_code(), "cpu"
        #: The one that ran last comes first.
        self._programs: list[StepProgram] = []
        self._bound: BoundProgram | None = None
        #: The shapes of the batches that were captured, for each kind of batch.
        self._shapes: dict[Hashable, list[Shapes]] = {}
        #: The calls that no program has served since one first ran again, and why the last of them ran eagerly.
        self._misses, self._fallback_reason = 0, ""
        self._warned_of: set[str] = set()
        self._captured_state = partial(_captured_state, model, loss_fn, optimizer, options)
        self._accumulator: Accumulator | None = None
        if accumulate > 1 or max_grad_norm is not None:
            self._accumulator = Accumulator(optimizer, options, self._captured_state, accumulate, max_grad_norm)

    @property
    def accumulated(self) -> int:
        """How many batches wait for the next update. It is 0 after a call that has updated."""
        return self._accumulator.count if self._accumulator else 0

    @property
    def grad_norm(self) -> torch.Tensor | None:
        """With `max_grad_norm`, the norm that the last update's gradients had before they were clipped."""
        return self._accumulator.norm if self._accumulator else None

    def flush(self) -> None:
        """Updates now with the mean of the gradients that are `accumulated`, if any, as at the end of an epoch."""
        if self._accumulator:
            self._accumulator.flush()

    def __call__(self, inputs: Any, targets: Any = None) -> torch.Tensor:
        """Trains on one batch, and gives its loss as a tensor on the CPU. If it fails, nothing has changed."""
        batch = Batch.of(inputs, targets)
        if (found := self._look_up(batch) or self._compile(batch)) is None:
            return self._step_eagerly(batch)
        bound, arguments, given = found
        if bound.writes_to_batch and batch.has_aliases():
            self._fallback_reason = "the model writes to a tensor of the batch that shares its memory with another"
            return self._step_eagerly(batch)
        loss, outputs = bound.advance(given, batch)
        program = bound.program
        program.capture.replay(arguments, outputs)
        program.runs += 1
        if program.runs == 2:
            self._misses, self._fallback_reason = 0, ""
        return loss

    def profile(self, inputs: Any, targets: Any = None, *, seconds: float = 1.0) -> Profile:
        """Says where the time of a step goes, as `Model.profile` does. It trains nothing."""
        model, feeds = self._dry_run(inputs, targets)
        return with_torch_remedies(model.profile(feeds, seconds=seconds), is_one_call=True)

    def trace(self, inputs: Any, targets: Any = None, keep: Sequence[str] = (), *, every_node: bool = False) -> Trace:
        """Says where the next step would first go bad, as `Model.trace` does. It trains nothing.

        `keep` may name gradients, as in "fc.weight.grad".
        """
        model, feeds = self._dry_run(inputs, targets)
        return model.trace(feeds, keep, every_node=every_node)

    def _dry_run(self, inputs: Any, targets: Any) -> tuple[Model, dict[str, Any]]:
        """The next step's program and inputs, its random numbers included."""
        batch = Batch.of(inputs, targets)
        if (found := self._look_up(batch) or self._compile(batch)) is None:
            raise UnsupportedError(
                f"this step runs in eager PyTorch, so there is no program to inspect: {self._fallback_reason}."
            )
        bound, _, given = found
        with torch.random.fork_rng(devices=[], device_type="cpu"):
            values = bound.inputs(given, batch)
        return bound.model, {port.name: value for port, value in zip(bound.model.inputs, values, strict=True)}

    def _arguments(self, batch: Batch, leaves: list[Any]) -> Arguments:
        return Arguments(self._model, self._loss_fn, self._model_device, batch.structure, leaves)

    def _look_up(self, batch: Batch) -> _CacheHit | None:
        """A program whose guards hold, bound to the caller's tensors."""
        if self._is_differentiable(batch):
            return None
        arguments = self._arguments(batch, batch.guard_inputs())
        for program in self._programs:
            if (given := program.inputs_for(arguments)) is None:
                continue
            bound = self._bound
            if bound and bound.program is program:
                if bound.is_valid_for(given):
                    return bound, arguments, given
                program.transient |= bound.replaced(given)
            del bound  # What it holds of the tensors would count as aliases.
            if program.state_guards_hold(given) and (rebound := self._bind(program, given)):
                return rebound, arguments, given
        return None

    def _is_differentiable(self, batch: Batch) -> bool:
        """Whether the batch was itself computed from parameters that are trained."""
        tracked = [x for x in batch.tensors if getattr(x, "requires_grad", False)]
        return bool(tracked) and _depends_on(tracked, self._optimizer)

    def _bind(self, program: StepProgram, given: Sequence[Any]) -> BoundProgram | None:
        rule_for(self._optimizer)
        captured = self._captured_state({index: given[index] for index in program.metadata})
        if tuple(captured.groups) != program.trained:
            return None
        self._bound = None
        program.frozen.drop_changed(given)
        trained, accumulator = program.joint.gradients, self._accumulator
        consumer = (
            Summation(accumulator, captured, trained) if accumulator else Updater(self._optimizer, captured, trained)
        )
        spec = StepSpec(program.joint, captured, consumer, program.names, program.frozen.indices)
        read = [*spec.read.values(), *(captured.tensors[index] for index in spec.frozen)]
        refuse_shared_memory(spec.written, spec.changed, read)
        if spec.key not in program.models:
            with compiling():
                program.models[spec.key] = self._options.compile(spec.network(), spec.network)
        self._programs = [program, *(each for each in self._programs if each is not program)][:_MAX_PROGRAMS]
        self._bound = BoundProgram(program, spec, program.models[spec.key])
        return self._bound

    def _compile(self, batch: Batch) -> _CacheHit | None:
        """None if this step is to run eagerly, for the reason in `_fallback_reason`."""
        rule_for(self._optimizer)
        for name, tensor in named_tensors(self._model, self._loss_fn):
            check_supported(name, tensor)
        self._model_device = "ocl" if any(map(is_on_device, self._model.parameters())) else "cpu"
        if self._is_differentiable(batch):
            self._fallback_reason = "the batch was computed from the optimiser's parameters. Compute it in the model"
            return None
        # Dynamo must see ordinary tensors, and a proxy that another step made may be all that failed a guard.
        proxies.materialize_all()
        if found := self._look_up(batch):
            return found
        misses = self._misses + 1
        if misses > _MAX_MISSES and misses.bit_count() > 1:
            self._fallback_reason = self._fallback_reason or self._why_guards_fail(batch)
            self._misses = misses
            return None
        try:
            with compiling(), collector_paused():
                found = self._capture(batch)
        except CaptureError as error:
            self._fallback_reason, misses = self._explain(error, batch), max(misses, _MAX_MISSES)
        self._misses = misses
        return found

    def _capture(self, batch: Batch) -> _CacheHit:
        seen = self._shapes.setdefault((repr(batch.structure), batch.dtypes, *map(len, batch.shapes)), [])
        earlier = seen if len(seen) >= _MAX_STATIC_SHAPES and batch.shapes not in seen[:_MAX_STATIC_SHAPES] else []
        varying = {
            (number, axis)
            for number, shape in enumerate(batch.shapes)
            for axis, size in enumerate(shape)
            if any(shapes[number][axis] != size for shapes in earlier)
        }
        found = None
        if not (padded := batch.padded_axes()) <= varying:
            # A guess must not refuse a model that fixed sizes would serve.
            with suppress(UnsupportedError, CaptureError):
                found = self._attempt(batch, varying | padded, traces_numpy=True)
        try:
            found = found or self._attempt(batch, varying, traces_numpy=True)
        except (Error, CaptureError) as error:
            if isinstance(error, CaptureError) and error.kind == "unsupported":
                raise
            # Dynamo makes tensors of NumPy's values. If that is what failed, this attempt blames NumPy instead.
            found = self._attempt(batch, varying, traces_numpy=False)
        if batch.shapes not in seen:
            seen.append(batch.shapes)
        return found

    def _attempt(self, batch: Batch, varying: set[tuple[int, int]], *, traces_numpy: bool) -> _CacheHit:
        arguments = self._arguments(batch, batch.examples(varying))
        program, given = new_program(
            self._code, batch, arguments, self._captured_state, self._programs, self._options, traces_numpy=traces_numpy
        )
        bound = self._bind(program, given)
        assert bound
        return bound, arguments, given

    def _explain(self, error: CaptureError, batch: Batch) -> str:
        """Why the step runs eagerly. It raises instead if the fault is the model's."""
        path = path_of(error.modules, paths_of(self._model, self._loss_fn))
        subject, line = f"'{path}'" if path else "the model or the loss", f" (at {error.line})" if error.line else ""
        if error.kind == "needs values":
            raise UnsupportedError(
                f"{subject} asks in Python for the values of a tensor{line}, which train_step does not have while it "
                'traces. Say it with tensors, as by torch.where, or use torch.compile(model, backend="tensorkiln").'
            ) from error.__cause__
        if error.kind == "fails":
            shapes = ", ".join(f"{x} {tuple(batch.leaves[leaf].shape)}" for leaf, x in batch.names().items())
            raise ModelError(f"{subject} fails when it is traced on {shapes}{line}: {error}") from error.__cause__
        return f"{subject} cannot be captured as one graph{line}: {error}"

    def _why_guards_fail(self, batch: Batch) -> str:
        arguments = self._arguments(batch, batch.guard_inputs())
        guard = self._programs[0].capture.failing_guard(arguments) if self._programs else None
        return f"each call needs another program, since {guard or 'the metadata of a tensor'} keeps changing"

    def _step_eagerly(self, batch: Batch) -> torch.Tensor:
        if self._fallback_reason not in self._warned_of:
            warnings.warn(f"train_step runs in eager PyTorch: {self._fallback_reason}.", FallbackWarning, stacklevel=3)
            self._warned_of.add(self._fallback_reason)
        self._bound = None
        return eager_step(self._model, self._loss_fn, self._optimizer, self._accumulator, batch, self._model_device)


def _captured_state(
    model: Module,
    loss_fn: Callable[..., Any],
    optimizer: torch.optim.Optimizer,
    options: BackendOptions,
    tensors: dict[int, torch.Tensor],
) -> CapturedState:
    is_offloaded = options.config.device != "cpu" and not any(map(is_on_device, model.parameters()))
    return CapturedState(model, loss_fn, optimizer, tensors, is_offloaded=is_offloaded)


def _depends_on(tensors: Iterable[torch.Tensor], optimizer: torch.optim.Optimizer) -> bool:
    """Whether a gradient for these would go on to one of the optimiser's parameters."""
    trained, seen = set(map(id, parameters_of(optimizer))), set()
    pending: list[Any] = [torch.autograd.graph.get_gradient_edge(x).node for x in tensors]
    while pending:
        if (function := pending.pop()) is not None and function not in seen:
            if id(getattr(function, "variable", None)) in trained:
                return True
            seen.add(function)
            pending += (earlier for earlier, _ in function.next_functions)
    return False
