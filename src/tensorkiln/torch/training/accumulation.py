"""Gradient accumulation and clipping by the global norm (Pascanu et al., ICML 2013).

Neither lets a parameter be updated as soon as its gradient is made, so such a step is two programs. The first adds a
batch's gradients to their sums. The second, which no batch's shape concerns, clips their mean and runs the optimiser.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from operator import is_
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch

from tensorkiln import ops
from tensorkiln.api.model import Model
from tensorkiln.dtypes import FLOAT32, FLOAT64, Array
from tensorkiln.errors import InputError
from tensorkiln.frontends.torch.builder import UPDATED, NetworkBuilder
from tensorkiln.frontends.torch.strides import restored
from tensorkiln.graph import Network, Tensor, TensorType, building
from tensorkiln.ops.grad.barrier import barrier
from tensorkiln.runtime.addresses import aligned_empty
from tensorkiln.runtime.executable import opened_device
from tensorkiln.runtime.opencl import tensors
from tensorkiln.runtime.opencl.device import Device
from tensorkiln.runtime.torch_tensors import as_array, as_tensor
from tensorkiln.sizes import guess
from tensorkiln.torch.hooks import compiling
from tensorkiln.torch.options import BackendOptions
from tensorkiln.torch.training.optimizers import SETTINGS, Updater, element, parameters_of
from tensorkiln.torch.training.state import state_for
from tensorkiln.torch.training.state_tensors import CapturedState, StateTensor, refuse_shared_memory

#: What `torch.nn.utils.clip_grad_norm_` adds to the norm before it divides.
_NORM_EPSILON = 1e-6
_NORM = "gradient norm"
#: Gradients of up to so many elements, such as biases and adapters, share a reduction with so many others.
_MAX_JOINED_ELEMENTS, _JOINED = 1 << 15, 15


class GradientSum:
    """Of one parameter, with the axes in its order, in at least fp32. A program reads `value` and writes `spare`."""

    def __init__(self, parameter: StateTensor, device: Device | None, *, is_read: bool) -> None:
        self.parameter, self.type, self._device = parameter, sum_type(parameter), device
        self.value = self._empty()
        self.spare = self._empty() if is_read else self.value

    def read(self) -> Array:
        """On the host, with the parameter's own axes."""
        return np.asarray(self.value).transpose(np.argsort(self.parameter.order))

    def write(self, value: Array | float) -> None:
        whole = np.broadcast_to(value, self.parameter.tensor.shape).transpose(self.parameter.order)
        dense = np.array(whole, self.type.dtype.numpy, order="C")
        self.value = tensors.upload(self._device, dense) if self._device else dense

    def _empty(self) -> Any:
        shape: Any = self.type.shape
        dtype = self.type.dtype.numpy
        return tensors.empty(self._device, shape, dtype) if self._device else aligned_empty(shape, dtype)


def sum_type(parameter: StateTensor) -> TensorType:
    return TensorType(parameter.type.dtype.computed, parameter.type.shape)


class Accumulator:
    """The sums of a step's gradients since its last update. They outlive its programs, which may differ by batch."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        options: BackendOptions,
        state_of: Callable[[dict[int, torch.Tensor]], CapturedState],
        batches: int,
        max_norm: float | None,
    ) -> None:
        self.optimizer, self._options, self._state_of = optimizer, options, state_of
        self.batches, self._max_norm = batches, max_norm
        #: How many batches the sums hold.
        self.count = 0
        self._norm: Any = None
        #: By the `id` of the parameter. The second has those that one of those batches has given a gradient.
        self._sums: WeakValueDictionary[int, GradientSum] = WeakValueDictionary()
        self._pending: dict[int, GradientSum] = {}
        self._update: _Update | None = None
        self._models: dict[Hashable, Model] = {}

    @property
    def norm(self) -> torch.Tensor | None:
        return None if self._norm is None else as_tensor(np.asarray(self._norm))

    def sums_of(self, parameters: Iterable[StateTensor]) -> dict[int, GradientSum]:
        return {id(parameter.tensor): self._sum_of(parameter) for parameter in parameters}

    def prepare(self, sums: Mapping[int, GradientSum]) -> None:
        """Does all that may fail before a batch adds to these, so that a step which fails has changed nothing."""
        for key in sums.keys() - self._pending.keys() if self.count else ():
            sums[key].write(0)
        if self.count + 1 >= self.batches:
            self._bind_update(self._pending | dict(sums))

    def add(self, sums: Mapping[int, GradientSum]) -> None:
        """Counts a batch, once its gradients are in the sums that were prepared for it."""
        self._pending |= sums
        self.count += 1
        if self.count >= self.batches:
            self._run_update()

    def add_gradients(self, gradients: Mapping[torch.Tensor, torch.Tensor]) -> None:
        """Of a batch that ran in eager PyTorch, by parameter."""
        sums = self.sums_of(self._state_of(dict(enumerate(gradients))).tensors.values())
        self.prepare(sums)
        for each, gradient in zip(sums.values(), gradients.values(), strict=True):
            term = as_array(gradient.to_dense().cpu())
            each.write(each.read() + term if self.count else term)
        self.add(sums)

    def flush(self) -> None:
        if self.count:
            self._bind_update(self._pending)
            self._run_update()

    def _sum_of(self, parameter: StateTensor) -> GradientSum:
        old = self._sums.get(key := id(parameter.tensor))
        if old and (old.type, old.parameter.order) == (sum_type(parameter), parameter.order):
            return old
        new = GradientSum(parameter, opened_device(self._options.config.device), is_read=self.batches > 1)
        if old and key in self._pending:
            if (earlier := old.read()).shape != parameter.tensor.shape:
                raise InputError(
                    f"'{parameter.name}' has changed its shape while its gradients were being accumulated. Call the "
                    "step's `flush` before such a change."
                )
            new.write(earlier)
            self._pending[key] = new
        self._sums[key] = new
        return new

    def _bind_update(self, pending: Mapping[int, GradientSum]) -> None:
        if self._update and self._update.is_valid_for(pending):
            return
        self._update = None  # What it holds of the tensors would count as aliases.
        captured = self._state_of({key: each.parameter.tensor for key, each in pending.items()})
        sums = {key: self._sum_of(captured.tensors[key]) for key in captured.groups}
        spec = _UpdateSpec(Updater(self.optimizer, captured, sums), sums, clips=self._max_norm is not None)
        refuse_shared_memory(spec.written, (), ())
        if sums and spec.key not in self._models:
            with compiling():
                self._models[spec.key] = self._options.compile(spec.network(), spec.network)
        self._update = _Update(spec, self._models[spec.key]) if sums else None

    def _run_update(self) -> None:
        count, self._pending, self.count = self.count, {}, 0
        if self._update:
            self._norm = self._update.run(count, self._max_norm or 0)


class Summation:
    """What a step's program does with its gradients in place of an `Updater`'s update."""

    def __init__(self, accumulator: Accumulator, captured: CapturedState, trained: Iterable[int]) -> None:
        self._accumulator, self._parameters = accumulator, parameters_of(accumulator.optimizer)
        self._sums = accumulator.sums_of(captured.tensors[index] for index in trained)
        self._reads_sums = accumulator.batches > 1

    def new_sums(self, builder: NetworkBuilder, gradients: Iterable[Tensor], settings: Tensor) -> dict[str, Tensor]:
        """The network's outputs. The old sums become its inputs, and hold anything if no batch has been counted."""
        outputs, is_first = {}, ops.equal(element(settings, 0), 0)
        for each, gradient in zip(self._sums.values(), gradients, strict=True):
            name = f"{each.parameter.name}.grad sum"
            total = ops.cast(ops.transpose(gradient, each.parameter.order), each.type.dtype)
            if self._reads_sums:
                total = ops.select(is_first, total, ops.add(total, builder.add_input(name, each.type)))
            outputs[name + UPDATED] = total
        return outputs

    def coefficients(self) -> list[float]:
        return [self._accumulator.count]

    def is_current(self) -> bool:
        now = parameters_of(self._accumulator.optimizer)
        return len(now) == len(self._parameters) and all(map(is_, now, self._parameters))

    def inputs(self) -> list[Any]:
        return [each.value for each in self._sums.values()] if self._reads_sums else []

    def prepare(self) -> list[Any]:
        """Call it before `inputs`. It returns where the new sums go."""
        self._accumulator.prepare(self._sums)
        return [each.spare for each in self._sums.values()]

    def commit(self) -> None:
        for each in self._sums.values():
            each.value, each.spare = each.spare, each.value
        self._accumulator.add(self._sums)


class _UpdateSpec:
    """The update as a network, from `written`, the sums and the settings to their new values and the gradients' norm.

    The settings are the optimiser's coefficients, the number of batches, and the largest norm.
    """

    def __init__(self, updater: Updater, sums: dict[int, GradientSum], *, clips: bool) -> None:
        self.updater, self.sums, self.clips = updater, sums, clips
        self.written = [each for index in sums for each in (updater.parameters[index], *updater.moments[index])]
        self.float_type = FLOAT64 if any(each.type.dtype is FLOAT64 for each in sums.values()) else FLOAT32
        self.key = updater.key, *((each.name, each.type, each.order) for each in self.written)

    def network(self) -> Network:
        builder, updater, start = NetworkBuilder(), self.updater, len(self.updater.coefficients())
        state = {each: builder.add_input(each.name, each.type) for each in self.written}
        sums = {x: builder.add_input(f"{each.parameter.name}.grad", each.type) for x, each in self.sums.items()}
        settings = builder.add_input(SETTINGS, TensorType(self.float_type, (start + 2,)))
        with building(builder.graph, (_NORM,)):
            scale, others = ops.divide(1, element(settings, start)), {}
            if self.clips:
                others[_NORM] = norm = ops.multiply(self._norm(list(sums.values())), scale)
                share = ops.divide(element(settings, start + 1), ops.add(norm, _NORM_EPSILON))
                scale = ops.multiply(scale, ops.minimum(share, 1))

        def gradient_of(index: int) -> Tensor:
            # Behind a barrier, a parameter and its moments are made by one dispatch, which reads each element before
            # it writes any. That lets the update run in place.
            total = barrier(sums[index], scale)
            return restored(ops.multiply(total, ops.cast(scale, total.dtype)), updater.parameters[index].order)

        new = updater.new_values(builder.graph, state, gradient_of, settings)
        return builder.finish({each.name + UPDATED: new[each] for each in self.written} | others)

    def _norm(self, gradients: Sequence[Tensor]) -> Tensor:
        vectors = [ops.reshape(x, [x.count]) for x in gradients]
        small = [ops.cast(x, self.float_type) for x in vectors if guess(x.count) <= _MAX_JOINED_ELEMENTS]
        vectors = [x for x in vectors if guess(x.count) > _MAX_JOINED_ELEMENTS]
        vectors += (ops.concat(small[start : start + _JOINED], 0) for start in range(0, len(small), _JOINED))
        squares = [ops.cast(ops.reduce("add", ops.multiply(x, x), [0]), self.float_type) for x in vectors]
        return ops.sqrt(ops.reshape(ops.reduce("add", ops.concat(squares, 0), [0]), ()))


class _Update:
    """The update's program, bound to the caller's tensors and optimiser."""

    def __init__(self, spec: _UpdateSpec, model: Model) -> None:
        self._spec, self._state = spec, state_for(model, spec.written, (), is_in_place=True)

    def is_valid_for(self, pending: Mapping[int, GradientSum]) -> bool:
        return pending == self._spec.sums and self._spec.updater.is_current() and self._state.is_current()

    def run(self, count: int, max_norm: float) -> Any:
        """Returns the norm if it clips. On a device, nothing waits for that."""
        spec = self._spec
        settings = np.array([*spec.updater.coefficients(), count, max_norm], spec.float_type.numpy)
        results = self._state.advance([*self._state.values(), *(each.value for each in spec.sums.values()), settings])
        spec.updater.commit()
        return results[0] if spec.clips else None
