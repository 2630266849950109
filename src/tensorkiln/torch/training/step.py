"""The function that `train_step` gives."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.nn import Module

from tensorkiln.api.model import Model
from tensorkiln.errors import DeviceError, InputError, UnsupportedError
from tensorkiln.torch.diagnosing.profiling import reworded
from tensorkiln.torch.eager.memory import is_on_device, the_device
from tensorkiln.torch.networks import SEED, new_seed
from tensorkiln.torch.observing import compiling
from tensorkiln.torch.options import Options
from tensorkiln.torch.training.batches import Batch
from tensorkiln.torch.training.device_state import DeviceState
from tensorkiln.torch.training.host_state import HostState
from tensorkiln.torch.training.network import Plan
from tensorkiln.torch.training.ocl_state import OclState
from tensorkiln.torch.training.rules import rule_for
from tensorkiln.torch.training.survey import Kept, Lookout, Survey, refuse_shared_memory
from tensorkiln.torch.training.tracing import Traced, trace
from tensorkiln.torch.training.updating import Updater

if TYPE_CHECKING:
    from tensorkiln.diagnostics.profiling.profile import Profile
    from tensorkiln.diagnostics.tracing.trace import Trace

#: A full batch and a shorter last one each get code for their very sizes. After that, sizes that vary are symbols.
_EXACT_SHAPES = 2
_MOST_TRACES = 16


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
    options = Options.checked({"device": device, "threads": threads, "cache": cache}, is_on_ocl=is_on_ocl)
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


@dataclass
class _Compiled:
    key: object
    traced: Traced
    #: One for each way in which the optimiser has had its parameters grouped.
    models: dict[Hashable, Model] = field(default_factory=dict)


class _Session:
    """A program that is bound to the caller's objects, for as long as those stay as they are."""

    def __init__(self, plan: Plan, model: Model, form: Hashable) -> None:
        self.model, self.updater = model, plan.updater
        self._traced, self._form = plan.traced, form
        self._is_random = model.inputs[-1].name == SEED
        self.state = _state_for(model, plan.written, plan.read)
        self._lookout = Lookout([*plan.survey.collections(), *plan.updater.collections()])

    def serves(self, batch: Batch, form: Hashable) -> bool:
        return (
            form == self._form
            and self._traced.serves(batch)
            and self._lookout.sees_no_change()
            and self.updater.is_current()
            and self.state.is_current()
        )

    def other_inputs(self, batch: Batch) -> list[Any]:
        seeds = [np.array(new_seed())] if self._is_random else []
        return [*batch.values(self.model._device), self.updater.coefficients(), *seeds]


def _state_for(model: Model, written: list[Kept], read: list[Kept]) -> HostState | DeviceState | OclState:
    if elsewhere := next((each for each in (*written, *read) if is_on_device(each.tensor)), None):
        if model._device is not the_device():
            raise DeviceError(f"'{elsewhere.name}' is on 'ocl', but this step is for another device. Make a new step.")
        return OclState(model, written, read)
    return DeviceState(model, model._device, written, read) if model._device else HostState(model, written, read)


class TrainStep:
    """Call it with a batch. It compiles at the first call, and again when the model is not as it was."""

    def __init__(
        self, model: Module, loss_fn: Callable[..., Any], optimizer: torch.optim.Optimizer, options: Options
    ) -> None:
        self._model, self._loss_fn, self._optimizer, self._options = model, loss_fn, optimizer, options
        self._compiled: list[_Compiled] = []
        self._session: _Session | None = None

    def __call__(self, inputs: Any, targets: Any = None) -> torch.Tensor:
        """Trains on one batch, and gives its loss as a tensor on the CPU. If it fails, nothing has changed."""
        batch = Batch.of(inputs, targets)
        session = self._session_for(batch)
        loss = session.state.advance(session.other_inputs(batch))
        session.updater.count_step()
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
        session = self._session_for(batch)
        with torch.random.fork_rng(devices=[], device_type="cpu"):
            values = session.state.inputs(session.other_inputs(batch))
        return session.model, {port.name: value for port, value in zip(session.model.inputs, values, strict=True)}

    def _session_for(self, batch: Batch) -> _Session:
        autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
        form = batch.form, autocast, torch.get_default_dtype()
        if self._session is None or not self._session.serves(batch, form):
            self._session = None
            # Describing tensors need not bring them back from the device.
            with torch._C.DisableTorchFunctionSubclass():
                plan, model = self._prepare(batch, form)
            self._session = _Session(plan, model, form)
        return self._session

    def _prepare(self, batch: Batch, form: Hashable) -> tuple[Plan, Model]:
        rule_for(self._optimizer)
        survey = Survey(self._model, self._loss_fn, self._optimizer, has_device=self._options.request.device != "cpu")
        compiled = self._find_or_trace(survey, batch, (survey.key(), form))
        plan = Plan(compiled.traced, survey, Updater(self._optimizer, survey, compiled.traced.gradients))
        refuse_shared_memory(plan.written, plan.read)
        if (cohorts := tuple(plan.updater.cohorts)) not in compiled.models:
            with compiling():
                compiled.models[cohorts] = self._options.compile(plan.network(), plan.network)
        return plan, compiled.models[cohorts]

    def _find_or_trace(self, survey: Survey, batch: Batch, key: object) -> _Compiled:
        alike = [each for each in self._compiled if each.key == key]
        if found := next((each for each in alike if each.traced.serves(batch)), None):
            return found
        earlier = [shapes for each in alike for shapes in each.traced.verdicts] if len(alike) >= _EXACT_SHAPES else []
        varying = {
            (place, axis)
            for place, shape in enumerate(batch.shapes)
            for axis, size in enumerate(shape)
            if any(shapes[place][axis] != size for shapes in earlier)
        }
        with compiling():
            self._compiled.append(_Compiled(key, trace(survey, batch, varying)))
        if len(self._compiled) > _MOST_TRACES:
            del self._compiled[0]
            warnings.warn(
                f"train_step has compiled this model more than {_MOST_TRACES} times. If a module has a number that "
                "keeps changing, hold it in a buffer or pass it in a tensor among the inputs.",
                stacklevel=5,
            )
        return self._compiled[-1]
