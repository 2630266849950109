"""The function that `train_step` gives."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.nn import Module

from tensorkiln.api.model import Model
from tensorkiln.errors import Error, InputError, ModelError, UnsupportedError
from tensorkiln.torch.compiler import FallbackWarning
from tensorkiln.torch.diagnosing.profiling import reworded
from tensorkiln.torch.eager.memory import is_on_device
from tensorkiln.torch.observing import compiling
from tensorkiln.torch.options import BackendOptions
from tensorkiln.torch.training import proxies
from tensorkiln.torch.training.batches import Batch, Shapes
from tensorkiln.torch.training.capture import Arguments, CaptureError, new_code
from tensorkiln.torch.training.fallback import depends_on, eager_step
from tensorkiln.torch.training.labelling import path_of
from tensorkiln.torch.training.network import Plan
from tensorkiln.torch.training.optimizers import Updater, rule_for
from tensorkiln.torch.training.program import Program, new_program
from tensorkiln.torch.training.session import Session
from tensorkiln.torch.training.survey import Survey, check_kind, named_tensors, paths_of, refuse_shared_memory

if TYPE_CHECKING:
    from tensorkiln.diagnostics.profiling.profile import Profile
    from tensorkiln.diagnostics.tracing.trace import Trace

#: A full batch and a shorter last one each get code for their very sizes. After that, sizes that vary are symbols.
_EXACT_SHAPES = 2
_MOST_PROGRAMS = 16
#: After so many programs of which none ran twice, steps run eagerly, and compiling is tried at doubling intervals.
_PATIENCE = 8

#: A session that serves a call, the call's arguments, and the values of the capture's inputs.
_Found = tuple[Session, Arguments, Sequence[Any]]


def train_step(
    model: Module,
    loss_fn: Callable[[Any, Any], torch.Tensor],
    optimizer: torch.optim.Optimizer,
    device: str | torch.device | None = None,
    *,
    threads: int | None = None,
    cache: bool = True,
) -> TrainStep:
    """Gives `step(inputs, targets) -> loss`: the forward pass, the backward pass and the update as one program.

    Args:
        model: Called as `model(inputs)`; with a tuple or a list as `model(*inputs)`; with a dict as `model(**inputs)`.
        loss_fn: Called as `loss_fn(outputs, targets)`, and gives a tensor of one element.
        optimizer: SGD, Adam or AdamW from `torch.optim`. Its settings are read at each step.
        device: "cpu", "opencl" or "opencl:N". None is "opencl" for a model on "ocl", and otherwise "cpu".
        threads: None takes `torch.get_num_threads()`.
        cache: As for `kiln.compile`.
    """
    model = getattr(model, "_orig_mod", model)
    _check_arguments(model, loss_fn, optimizer)
    rule_for(optimizer)
    is_on_ocl = any(map(is_on_device, model.parameters()))
    options = BackendOptions.checked({"device": device, "threads": threads, "cache": cache}, is_on_ocl=is_on_ocl)
    return TrainStep(model, loss_fn, optimizer, options)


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


class TrainStep:
    """Call it with a batch. It compiles at the first call, and again when its Python would do something else."""

    def __init__(
        self, model: Module, loss_fn: Callable[..., Any], optimizer: torch.optim.Optimizer, options: BackendOptions
    ) -> None:
        self._model, self._loss_fn, self._optimizer, self._options = model, loss_fn, optimizer, options
        self._code, self._home = new_code(), "cpu"
        #: The one that ran last comes first.
        self._programs: list[Program] = []
        self._session: Session | None = None
        #: The shapes of the batches that were captured, for each kind of batch.
        self._shapes: dict[Hashable, list[Shapes]] = {}
        #: The calls that no program has served since one first ran again, and why the last of them ran eagerly.
        self._misses, self._obstacle = 0, ""
        self._warned_of: set[str] = set()

    def __call__(self, inputs: Any, targets: Any = None) -> torch.Tensor:
        """Trains on one batch, and gives its loss as a tensor on the CPU. If it fails, nothing has changed."""
        batch = Batch.of(inputs, targets)
        if (found := self._find(batch) or self._compile(batch)) is None:
            return self._step_eagerly(batch)
        session, arguments, given = found
        if session.writes_to_batch and batch.has_aliases():
            self._obstacle = "the model writes to a tensor of the batch that shares its memory with another"
            return self._step_eagerly(batch)
        loss, outputs = session.advance(given, batch)
        program = session.program
        program.capture.replay(arguments, outputs)
        program.runs += 1
        if program.runs == 2:
            self._misses, self._obstacle = 0, ""
        return loss

    def profile(self, inputs: Any, targets: Any = None, *, seconds: float = 1.0) -> Profile:
        """Says where the time of a step goes, as `Model.profile` does. It trains nothing."""
        model, feeds = self._rehearsal(inputs, targets)
        return reworded(model.profile(feeds, seconds=seconds), is_one_call=True)

    def trace(self, inputs: Any, targets: Any = None, keep: Sequence[str] = (), *, every_node: bool = False) -> Trace:
        """Says where the next step would first go bad, as `Model.trace` does. It trains nothing.

        `keep` may name gradients, as in "fc.weight.grad".
        """
        model, feeds = self._rehearsal(inputs, targets)
        return model.trace(feeds, keep, every_node=every_node)

    def _rehearsal(self, inputs: Any, targets: Any) -> tuple[Model, dict[str, Any]]:
        """The next step's program and inputs, its random numbers included."""
        batch = Batch.of(inputs, targets)
        if (found := self._find(batch) or self._compile(batch)) is None:
            raise UnsupportedError(
                f"this step runs in eager PyTorch, so there is no program to watch: {self._obstacle}."
            )
        session, _, given = found
        with torch.random.fork_rng(devices=[], device_type="cpu"):
            values = session.inputs(given, batch)
        return session.model, {port.name: value for port, value in zip(session.model.inputs, values, strict=True)}

    def _arguments(self, batch: Batch, leaves: list[Any]) -> Arguments:
        return Arguments(self._model, self._loss_fn, self._home, batch.structure, leaves)

    def _find(self, batch: Batch) -> _Found | None:
        """A program whose guards hold, bound to the caller's tensors."""
        if self._is_differentiable(batch):
            return None
        arguments = self._arguments(batch, batch.stand_ins())
        for program in self._programs:
            if (given := program.capture.inputs_for(arguments)) is None:
                continue
            session = self._session
            if session and session.program is program:
                if session.serves(given):
                    return session, arguments, given
                program.transient |= session.replaced(given)
            del session  # What it holds of the tensors would count as aliases.
            if program.fits(given) and (bound := self._bind(program, given)):
                return bound, arguments, given
        return None

    def _is_differentiable(self, batch: Batch) -> bool:
        """Whether the batch was itself computed from parameters that are trained."""
        tracked = [x for x in batch.tensors if getattr(x, "requires_grad", False)]
        return bool(tracked) and depends_on(tracked, self._optimizer)

    def _bind(self, program: Program, given: Sequence[Any]) -> Session | None:
        rule_for(self._optimizer)
        survey = self._survey({place: given[place] for place in program.forms})
        if tuple(survey.groups) != program.trained:
            return None
        self._session = None
        updater = Updater(self._optimizer, survey, program.traced.gradients)
        plan = Plan(program.traced, survey, updater, program.names)
        refuse_shared_memory(plan.written, plan.changed, list(plan.read.values()))
        if (cohorts := tuple(updater.cohorts)) not in program.models:
            with compiling():
                program.models[cohorts] = self._options.compile(plan.network(), plan.network)
        self._programs = [program, *(each for each in self._programs if each is not program)][:_MOST_PROGRAMS]
        self._session = Session(program, plan, program.models[cohorts])
        return self._session

    def _survey(self, tensors: dict[int, torch.Tensor]) -> Survey:
        is_moved = self._options.config.device != "cpu" and self._home == "cpu"
        return Survey(self._model, self._loss_fn, self._optimizer, tensors, is_moved=is_moved)

    def _compile(self, batch: Batch) -> _Found | None:
        """None if this step is to run eagerly, for the reason in `_obstacle`."""
        rule_for(self._optimizer)
        for name, tensor in named_tensors(self._model, self._loss_fn):
            check_kind(name, tensor)
        self._home = "ocl" if any(map(is_on_device, self._model.parameters())) else "cpu"
        if self._is_differentiable(batch):
            self._obstacle = "the batch was computed from the optimiser's parameters. Compute it in the model"
            return None
        # Dynamo must see ordinary tensors, and a proxy that another step made may be all that failed a guard.
        proxies.recall_all()
        if found := self._find(batch):
            return found
        misses = self._misses + 1
        if misses > _PATIENCE and misses.bit_count() > 1:
            self._obstacle = self._obstacle or self._why_guards_fail(batch)
            self._misses = misses
            return None
        try:
            with compiling():
                found = self._capture(batch)
        except CaptureError as error:
            self._obstacle, misses = self._explain(error, batch), max(misses, _PATIENCE)
        self._misses = misses
        return found

    def _capture(self, batch: Batch) -> _Found:
        seen = self._shapes.setdefault((repr(batch.structure), batch.dtypes, *map(len, batch.shapes)), [])
        earlier = seen if len(seen) >= _EXACT_SHAPES and batch.shapes not in seen[:_EXACT_SHAPES] else []
        varying = {
            (number, axis)
            for number, shape in enumerate(batch.shapes)
            for axis, size in enumerate(shape)
            if any(shapes[number][axis] != size for shapes in earlier)
        }
        arguments = self._arguments(batch, batch.examples(varying))

        def attempt(*, traces_numpy: bool) -> tuple[Session | None, Sequence[Any]]:
            program, given = new_program(self._code, batch, arguments, self._survey, traces_numpy=traces_numpy)
            return self._bind(program, given), given

        try:
            session, given = attempt(traces_numpy=True)
        except (Error, CaptureError) as error:
            if isinstance(error, CaptureError) and error.kind == "unsupported":
                raise
            # Dynamo makes tensors of NumPy's values. If that is what failed, this attempt blames NumPy instead.
            session, given = attempt(traces_numpy=False)
        assert session
        if batch.shapes not in seen:
            seen.append(batch.shapes)
        return session, arguments, given

    def _explain(self, error: CaptureError, batch: Batch) -> str:
        """Why the step runs eagerly. It raises instead if the fault is the model's."""
        path = path_of(error.modules, paths_of(self._model, self._loss_fn))
        place, line = f"'{path}'" if path else "the model or the loss", f" (at {error.line})" if error.line else ""
        if error.kind == "needs values":
            raise UnsupportedError(
                f"{place} asks in Python for the values of a tensor{line}, which train_step does not have while it "
                'traces. Say it with tensors, as by torch.where, or use torch.compile(model, backend="tensorkiln").'
            ) from error.__cause__
        if error.kind == "fails":
            shapes = ", ".join(f"{x} {tuple(batch.leaves[leaf].shape)}" for leaf, x in batch.names().items())
            raise ModelError(f"{place} fails when it is traced on {shapes}{line}: {error}") from error.__cause__
        return f"{place} cannot be captured as one graph{line}: {error}"

    def _why_guards_fail(self, batch: Batch) -> str:
        arguments = self._arguments(batch, batch.stand_ins())
        guard = self._programs[0].capture.failing_guard(arguments) if self._programs else None
        return f"each call needs another program, since {guard or 'the form of a tensor'} keeps changing"

    def _step_eagerly(self, batch: Batch) -> torch.Tensor:
        if self._obstacle not in self._warned_of:
            warnings.warn(f"train_step runs in eager PyTorch: {self._obstacle}.", FallbackWarning, stacklevel=3)
            self._warned_of.add(self._obstacle)
        self._session = None
        return eager_step(self._model, self._loss_fn, self._optimizer, batch, self._home)
