"""A step's program: its joint graph, its network with the update or the gradients' sums, and its binding to tensors."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import is_
from types import CodeType
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from tensorkiln import ops
from tensorkiln.api.model import Model
from tensorkiln.dtypes import FLOAT32, FLOAT64, INT64, DType
from tensorkiln.frontends.torch.builder import SEED, UPDATED, NetworkBuilder, new_seed
from tensorkiln.frontends.torch.strides import restored
from tensorkiln.frontends.torch.symbols import as_scalar, example_of, is_fixed
from tensorkiln.graph import Network, TensorType, building
from tensorkiln.runtime.opencl.device import Device
from tensorkiln.runtime.opencl.tensors import DeviceTensor
from tensorkiln.runtime.torch_tensors import as_tensor
from tensorkiln.torch.eager import memory
from tensorkiln.torch.options import BackendOptions
from tensorkiln.torch.training.accumulation import Summation
from tensorkiln.torch.training.batches import Batch
from tensorkiln.torch.training.capture import Arguments, Capture, CaptureError
from tensorkiln.torch.training.frozen import FrozenWeights
from tensorkiln.torch.training.joint_graph import JointGraph, trace_joint
from tensorkiln.torch.training.optimizers import SETTINGS, Updater, element
from tensorkiln.torch.training.state import state_for
from tensorkiln.torch.training.state_tensors import LOSS, CapturedState, StateTensor, metadata_of


@dataclass(eq=False)
class StepProgram:
    """One entry of a step's guard cache. An index is that of an input of the capture."""

    capture: Capture
    joint: JointGraph
    #: What it was traced for: the metadata of each state tensor, and the indices of those that are trained.
    metadata: dict[int, Hashable]
    trained: tuple[int, ...]
    #: For the index of each tensor of the batch, its index among the leaves. The names are of all fed tensors.
    leaves: dict[int, int]
    names: dict[int, str]
    frozen: FrozenWeights
    #: By the key of a `StepSpec`.
    models: dict[Hashable, Model] = field(default_factory=dict)
    #: The state tensors that are only read and have been replaced, as recurrent state is. Each step loads them anew.
    transient: set[int] = field(default_factory=set)
    runs: int = 0
    #: Whether its joint graph was traced from another capture, so that its own guards do not cover that.
    is_borrowed: bool = False

    def inputs_for(self, arguments: Arguments) -> Sequence[Any] | None:
        """The values of the capture's inputs, or None if a guard on anything but the state tensors fails."""
        given = self.capture.inputs_for(arguments)
        return None if given is not None and self.is_borrowed and not self.joint.serves(given) else given

    def state_guards_hold(self, given: Sequence[Any]) -> bool:
        are_distinct = len({id(given[index]) for index in self.metadata}) == len(self.metadata)
        return are_distinct and all(metadata_of(given[index]) == expected for index, expected in self.metadata.items())


def new_program(
    code: CodeType,
    batch: Batch,
    arguments: Arguments,
    captured_state_of: Callable[[dict[int, torch.Tensor]], CapturedState],
    earlier: Sequence[StepProgram],
    options: BackendOptions,
    *,
    traces_numpy: bool,
) -> tuple[StepProgram, Sequence[Any]]:
    """Returns it with the values of its inputs. All tensors are state, but for the batch's and dynamic ones."""
    capture = Capture(code, arguments, traces_numpy=traces_numpy)
    given, indices = capture.graph_inputs(arguments), {id(x): index for index, x in enumerate(arguments.leaves)}
    tensors = {index: x for index, x in enumerate(given) if torch.is_tensor(x) and index not in capture.floats}
    leaves, batch_names = {x: indices[id(tensors[x])] for x in tensors if id(tensors[x]) in indices}, batch.names()
    names = {index: batch_names[leaf] for index, leaf in leaves.items()}
    for index, tensor in tensors.items():
        is_resized = not is_fixed(capture.inputs[index].meta["example_value"].shape)
        if not tensor.is_leaf or (is_resized and tensor.requires_grad):
            raise CaptureError("it reads a tensor that was computed with gradients outside the step")
        if is_resized:
            names.setdefault(index, f"tensor {index}")
    captured = captured_state_of({index: x for index, x in tensors.items() if index not in names})
    metadata = {index: metadata_of(entry.tensor) for index, entry in captured.tensors.items()}
    traced_for = metadata, tuple(captured.groups), leaves, names
    alike = (x for x in earlier if (x.metadata, x.trained, x.leaves, x.names) == traced_for)
    if twin := next((x for x in alike if capture.repeats(x.capture) and x.joint.serves(given)), None):
        program = replace(twin, capture=capture, transient=set(), runs=0, is_borrowed=True)
    else:
        joint = trace_joint(capture, captured, list(names), arguments.device)
        candidates = [index for index in joint.state if index not in joint.changed]
        program = StepProgram(capture, joint, *traced_for, FrozenWeights(candidates, given, options))
    capture.build_guards(unguarded=captured.tensors)
    return program, given


@dataclass(frozen=True)
class StepSpec:
    """A joint graph and what is done with its gradients, as one network.

    The network takes `written`, `read`, the fed tensors, the integers, the floats, the sums of earlier gradients if it
    adds to them, and a seed if it needs one.

    The floats are one vector: the consumer's coefficients, and then those of the model and the loss. The outputs are
    the new values of `written`, of the sums and of mutated fed tensors, what the Python stores, and the loss. No input
    is mutated, so a step that fails changes nothing.
    """

    joint: JointGraph
    captured: CapturedState
    consumer: Updater | Summation
    #: Of the fed tensors, by index.
    names: Mapping[int, str]
    #: The indices of the state tensors that are constants.
    frozen: tuple[int, ...]

    @property
    def key(self) -> Hashable:
        """Specs of one joint graph that have the same key make the same network."""
        return self.consumer.key if isinstance(self.consumer, Updater) else None, self.frozen

    @property
    def float_type(self) -> DType:
        values = (example_of(node) for node in self.joint.module.graph.nodes)
        has_doubles = any(isinstance(x, torch.Tensor) and x.dtype is torch.float64 for x in values)
        return FLOAT64 if has_doubles else FLOAT32

    @property
    def changed(self) -> dict[StateTensor, Node]:
        """The state tensors that the forward pass writes to."""
        state_tensors = self.captured.tensors
        return {state_tensors[index]: node for index, node in self.joint.changed.items() if index in state_tensors}

    @property
    def written(self) -> list[StateTensor]:
        state_tensors, moments = self.captured.tensors, self._moments()
        return [each for index in self._changing() for each in (state_tensors[index], *moments.get(index, ()))]

    @property
    def read(self) -> dict[int, StateTensor]:
        others = {*self._changing(), *self.frozen}
        return {index: self.captured.tensors[index] for index in self.joint.state if index not in others}

    def network(self) -> Network:
        joint, state_tensors, start = self.joint, self.captured.tensors, len(self.consumer.coefficients())
        builder = NetworkBuilder(is_seeded=True)
        state = {x: builder.add_input(x.name, x.type) for x in (*self.written, *self.read.values())}
        builder.add_placeholders({self.names[index]: node for index, node in joint.fed.items()})
        for number, node in enumerate(joint.integers):
            builder.bind_integer(example_of(node), builder.add_input(f"integer {number}", TensorType(INT64, ())))
        floats = builder.add_input(SETTINGS, TensorType(self.float_type, (start + len(joint.floats),)))
        # What has no origin lends no name to the dispatches that share it.
        with building(builder.graph):
            for index, node in joint.state.items():
                if (entry := state_tensors[index]) in state:
                    builder.values[node] = restored(state[entry], entry.order)
                else:
                    builder.bind_constant(node, entry.tensor)
            builder.values |= {node: element(floats, at) for at, node in enumerate(joint.floats, start)}
            builder.run(joint.module.graph.nodes)
            state |= {each: ops.transpose(builder.value(node), each.order) for each, node in self.changed.items()}
            gradients = {index: builder.value(node) for index, node in joint.gradients.items()}
            for index, gradient in gradients.items():
                gradient.name = f"{state_tensors[index].name}.grad"
            if isinstance(self.consumer, Updater):
                state |= self.consumer.new_values(builder.graph, state, gradients.__getitem__, floats)
            outputs = {x.name + UPDATED: state[x] for x in self.written}
            if isinstance(self.consumer, Summation):
                outputs |= self.consumer.new_sums(builder, gradients.values(), floats)
            outputs |= {
                self.names[x] + UPDATED: builder.value(joint.changed[x]) for x in joint.changed if x in joint.fed
            }
            outputs |= {f"stored {at}": as_scalar(example_of(x), builder.value(x)) for at, x in joint.stored.items()}
            outputs[LOSS] = builder.value(joint.loss)
        return builder.finish(outputs)

    def _moments(self) -> Mapping[int, Sequence[StateTensor]]:
        """By the index of each parameter that the network updates."""
        return self.consumer.moments if isinstance(self.consumer, Updater) else {}

    def _changing(self) -> dict[int, None]:
        return dict.fromkeys(x for x in (*self._moments(), *self.joint.changed) if x in self.captured.tensors)


class BoundProgram:
    """A program that is bound to the caller's tensors and optimiser, for as long as those are unchanged."""

    def __init__(self, program: StepProgram, spec: StepSpec, model: Model) -> None:
        self.program, self.model, self._consumer = program, model, spec.consumer
        self._summation = spec.consumer if isinstance(spec.consumer, Summation) else None
        self._is_random, self._float_type = model.inputs[-1].name == SEED, spec.float_type.numpy
        state_tensors, written, read = spec.captured.tensors, spec.written, spec.read
        self._read = {index: each for index, each in read.items() if index not in program.transient}
        #: Each with its position among the program's inputs.
        self._transient = [
            (at, index, read[index].order) for at, index in enumerate(read, len(written)) if index not in self._read
        ]
        self._indices = [index for index in state_tensors if index not in program.transient]
        self._tensors = [state_tensors[index].tensor for index in self._indices]
        #: Those that the state does not check: the transient and the frozen, and those whose metadata alone was read.
        unchecked = {*program.transient, *spec.frozen}
        self._unchecked = [index for index in state_tensors if index in unchecked or index not in spec.joint.state]
        self.writes_to_batch = not program.leaves.keys().isdisjoint(spec.joint.changed)
        self._state = state_for(model, written, list(self._read.values()))

    def is_valid_for(self, given: Sequence[Any]) -> bool:
        metadata = self.program.metadata
        return (
            all(map(is_, map(given.__getitem__, self._indices), self._tensors))
            and self._consumer.is_current()
            and self._state.is_current()
            and (not self._unchecked or all(metadata_of(given[index]) == metadata[index] for index in self._unchecked))
            and self.program.frozen.are_unchanged(given)
        )

    def replaced(self, given: Sequence[Any]) -> set[int]:
        """The indices of the tensors that it only reads, that are no parameters, and that have been replaced."""
        others = (index for index, entry in self._read.items() if given[index] is not entry.tensor)
        return {index for index in others if not isinstance(given[index], torch.nn.Parameter)}

    def inputs(self, given: Sequence[Any], batch: Batch) -> list[Any]:
        joint, leaves, device = self.program.joint, self.program.leaves, self.model.specializer.device
        values = self._state.values()
        for at, index, order in self._transient:
            values.insert(at, _as_input(given[index], device, order))
        for index in joint.fed:
            values.append(_as_input(batch.leaves[leaves[index]] if index in leaves else given[index], device))
        floats = self._consumer.coefficients()
        if numbers := joint.numbers(given):
            floats += numbers[: len(joint.floats)]
            values += (np.array(number, np.int64) for number in numbers[len(joint.floats) :])
        values.append(np.array(floats, self._float_type))
        if self._summation:
            values += self._summation.inputs()
        if self._is_random:
            values.append(np.array(new_seed()))
        return values

    def advance(self, given: Sequence[Any], batch: Batch) -> tuple[torch.Tensor, list[Any]]:
        """Trains, and gives the loss and the outputs of the capture."""
        joint, leaves = self.program.joint, self.program.leaves
        numbers = joint.stored_numbers(given)
        sums = self._summation.prepare() if self._summation else ()
        *results, loss = self._state.advance(self.inputs(given, batch), sums)
        self._consumer.commit()
        if not results and not numbers:
            return as_tensor(loss), []
        for index in joint.changed:
            if index in joint.fed:
                _write_back(batch.leaves[leaves[index]] if index in leaves else given[index], results.pop(0))
        return as_tensor(loss), _outputs(dict(zip(joint.stored, results, strict=True)), numbers, joint.devices)


def _as_input(x: Any, device: Device | None, order: tuple[int, ...] | None = None) -> Any:
    """As compiled code takes it: dense, and on the host unless it is on this device."""
    if type(x) is not DeviceTensor and isinstance(x, torch.Tensor):
        x = memory.load(x, order or tuple(range(x.dim())))
    return x if type(x) is DeviceTensor and x.device is device else np.asarray(x, order="C")


def _write_back(x: Any, value: Any) -> None:
    """What the model wrote to its batch shows in the caller's tensor or array, as in eager PyTorch."""
    if isinstance(x, torch.Tensor):
        x.detach().copy_(_to_tensor(value, x.device.type))
    elif isinstance(x, np.ndarray) and x.flags.writeable:
        x[...] = value


def _outputs(results: Mapping[int, Any], numbers: list[Any], devices: Sequence[str | None]) -> list[Any]:
    outputs, rest = list[Any](), iter(numbers)
    for at, device in enumerate(devices):
        if at in results:
            outputs.append(_to_tensor(results[at], device) if device else np.asarray(results[at]).item())
        else:
            outputs.append(torch.scalar_tensor(next(rest), dtype=torch.float64) if device else next(rest))
    return outputs


def _to_tensor(value: Any, device: str) -> torch.Tensor:
    if type(value) is DeviceTensor and device != "cpu":
        return memory.wrap(value, tuple(range(value.ndim)))
    return as_tensor(np.asarray(value)).to(device)
