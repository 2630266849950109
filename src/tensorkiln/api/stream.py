"""Stateful inference: a model whose state, such as a KV cache, stays with it from call to call."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tensorkiln.api.specialize import Specializer
from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError
from tensorkiln.runtime.failures import format_shape
from tensorkiln.runtime.io import Port, arrays_for, as_input, checked_outputs, unknown_name
from tensorkiln.runtime.opencl.tensors import upload
from tensorkiln.runtime.state_buffers import StateBuffer


class Stream:
    """What `Model.stream` gives. A model may have many streams, and each is for one thread at a time.

    Attributes:
        inputs: What `run` takes, which is the model's inputs without the state.
        outputs: What `run` gives, which is the model's outputs without the state.
    """

    def __init__(self, specializer: Specializer, state: Mapping[str, str], initial: Mapping[str, Any]) -> None:
        program, inputs, outputs = specializer.executable.runner.program, specializer.inputs, specializer.outputs
        self._device = specializer.device
        self._specializer, self._all_inputs, self._all_outputs = specializer, inputs, outputs
        #: From the number of each state input to that of its output.
        self._feedback = _feedback(inputs, outputs, state)
        self._feedback_names = list(state.items())
        self._fed = [number for number in range(len(inputs)) if number not in self._feedback]
        self._returned = [(port.name, number) for number, port in enumerate(outputs) if port.name not in state.values()]
        self.inputs = tuple(inputs[number] for number in self._fed)
        self.outputs = tuple(outputs[number] for _, number in self._returned)
        #: For the state inputs that are updated in place. An output that feeds several inputs is not, since the others
        #: would read it without its spare capacity.
        self._aliases = {
            source: alias
            for source, result in self._feedback.items()
            if (alias := program["inputs"][source].get("room"))
            and alias["output"] == result
            and list(self._feedback.values()).count(result) == 1
        }
        self._initial = self._checked_initial(initial)
        self._state: dict[str, Any] | None = None
        self._state_buffers: dict[int, Any] = {}

    def __getstate__(self) -> object:
        raise TypeError("a stream cannot be pickled or copied. Its model can, and `initial=` starts one from a state.")

    def run(self, feeds: Mapping[str, Any], outputs: Sequence[str] | None = None) -> dict[str, Array]:
        """Runs the model on these inputs and the state. A call that fails can be made again.

        It leaves the state as it was, except that elements which it was to replace in place may have their new values.

        Args:
            feeds: The inputs that are not state, as for `Model.run`.
            outputs: The outputs to give. None gives all but the state. Naming a state output gives a copy of it.
        """
        wanted = None if outputs is None else checked_outputs(self._all_outputs, outputs)
        results = None
        # With the right number of feeds, one that names state leaves an input missing, and the call is declined.
        if self._state is not None and type(feeds) is dict and len(feeds) == len(self.inputs):
            results = self._specializer.try_execute(feeds | self._state, self._state_buffers)
        if results is None:
            results = self._convert_and_run(feeds)

        state, state_buffers = {source: results[result] for source, result in self._feedback_names}, self._state_buffers
        for number, state_buffer in self._state_buffers.items():
            name = self._all_inputs[number].name
            if (holder := state_buffer.holding(state[name])) is not state_buffer:
                state[name] = holder.first(state[name].shape[holder.axis])
                state_buffers = state_buffers | {number: holder}
        self._state, self._state_buffers = state, state_buffers

        if wanted is None and not self._device:
            return {name: results[name] for name, _ in self._returned}
        chosen = self._returned if wanted is None else wanted
        return {name: self._copy_out(results[name], number) for name, number in chosen}

    def reset(self) -> None:
        """Returns to the initial state."""
        self._state, self._state_buffers = None, {}

    def _convert_and_run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        try:
            fed = arrays_for(self.inputs, feeds, self._device)
        except InputError:
            self._refuse_state_among(feeds)
            raise
        state = self._state
        arrays = self._initial_state(fed) if state is None else [state.get(port.name) for port in self._all_inputs]
        for number, array in zip(self._fed, fed, strict=True):
            arrays[number] = array
        results = self._specializer.execute(arrays, None, self._state_buffers, True)
        return {port.name: result for port, result in zip(self._all_outputs, results, strict=True)}

    def _copy_out(self, result: Any, number: int) -> Any:
        """An output as an array of the caller's own."""
        for source, state_buffer in self._state_buffers.items():
            if self._feedback[source] == number:
                return state_buffer.copy(result.shape[state_buffer.axis])
        if self._device:
            return result.numpy()
        return result.copy() if number in self._feedback.values() else result

    def _initial_state(self, fed: Sequence[Array]) -> list[Any]:
        shapes = [(port.shape, array.shape) for port, array in zip(self.inputs, fed, strict=True)]
        shapes += [(self._all_inputs[source].shape, array.shape) for source, array in self._initial.items()]
        named = {label: size for labels, shape in shapes for label, size in zip(labels, shape, strict=False)}
        arrays: list[Any] = [None] * len(self._all_inputs)
        for source in self._feedback:
            arrays[source] = self._initial[source] if source in self._initial else self._zeros(source, named)
        new_buffer: Callable[[Any, int, bool], Any] = StateBuffer.of
        if self._device:
            from tensorkiln.runtime.opencl.tensors import DeviceStateBuffer

            new_buffer = DeviceStateBuffer.of
            arrays = [None if array is None else upload(self._device, array) for array in arrays]
        self._state_buffers = {
            source: new_buffer(arrays[source], alias["axis"], alias["grows"]) for source, alias in self._aliases.items()
        }
        for source, state_buffer in self._state_buffers.items():
            arrays[source] = state_buffer.first(arrays[source].shape[state_buffer.axis])
        return arrays

    def _zeros(self, source: int, named: Mapping[int | str, int]) -> Array:
        port, alias, shape = self._all_inputs[source], self._aliases.get(source), []
        growing = alias["axis"] if alias and alias["grows"] else None
        for axis, label in enumerate(port.shape):
            size = label if isinstance(label, int) else 0 if axis == growing else named.get(label)
            if size is None:
                raise InputError(
                    f"the state '{port.name}' has shape {format_shape(port.shape)}, and no input tells the size "
                    f"'{label}'.\nGive its first value, as in `initial={{'{port.name}': ...}}`."
                )
            shape.append(size)
        return np.zeros(shape, port.dtype)

    def _checked_initial(self, initial: Mapping[str, Any]) -> dict[int, Array]:
        if not isinstance(initial, Mapping):
            raise InputError(f"initial must be a dict by input name, but it is of type {type(initial).__name__}.")
        sources = {self._all_inputs[source].name: source for source in self._feedback}
        arrays = {}
        for name, value in initial.items():
            if name not in sources:
                raise InputError(f"initial gives a value for {name!r}, which is not among the inputs that state names.")
            port = self._all_inputs[sources[name]]
            arrays[sources[name]] = array = as_input(port, value).copy()
            if not _can_match(array.shape, port.shape):
                takes = format_shape(port.shape)
                raise InputError(f"initial gives '{name}' the shape {array.shape}, but the model takes {takes}.")
        return arrays

    def _refuse_state_among(self, feeds: object) -> None:
        for source in self._feedback:
            if isinstance(feeds, Mapping) and (name := self._all_inputs[source].name) in feeds:
                raise InputError(
                    f"input '{name}' is state, which the stream keeps. Leave it out, or give it to `initial`."
                ) from None


def _feedback(inputs: Sequence[Port], outputs: Sequence[Port], state: Mapping[str, str]) -> dict[int, int]:
    if not isinstance(state, Mapping):
        raise InputError(f"state must be a dict from input names to output names, but it is {state!r}.")
    input_names, output_names = ([port.name for port in ports] for ports in (inputs, outputs))
    feedback = {}
    for source_name, result_name in state.items():
        if source_name not in input_names:
            raise InputError(unknown_name(source_name, "input", inputs))
        if result_name not in output_names:
            raise InputError(unknown_name(result_name, "output", outputs))
        source, result = input_names.index(source_name), output_names.index(result_name)
        if inputs[source].dtype != outputs[result].dtype or not _can_match(inputs[source].shape, outputs[result].shape):
            raise InputError(f"output {outputs[result]} cannot be the next value of input {inputs[source]}.")
        feedback[source] = result
    return feedback


def _can_match(first: Sequence[int | str], second: Sequence[int | str]) -> bool:
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(a == b or isinstance(a, str) or isinstance(b, str) for a, b in pairs)
