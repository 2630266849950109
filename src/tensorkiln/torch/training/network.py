"""A traced step and an optimiser's update as one network."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch.fx import Node

from tensorkiln import ops
from tensorkiln.dtypes import FLOAT32, FLOAT64, INT64, DType
from tensorkiln.frontends.torch.builder import UPDATED, NetworkBuilder, input_type
from tensorkiln.frontends.torch.strides import restored
from tensorkiln.frontends.torch.symbols import as_scalar, example_of
from tensorkiln.graph import Network, Tensor, TensorType, building
from tensorkiln.torch.training.labelling import LOSS
from tensorkiln.torch.training.optimizers import Updater
from tensorkiln.torch.training.survey import Kept, Survey
from tensorkiln.torch.training.tracing import Traced


@dataclass(frozen=True)
class Plan:
    """The network takes `written`, `read`, the fed tensors, the integers, the floats, and a seed if it needs one.

    The floats are one vector: the optimiser's coefficients, and then those of the model and the loss. It gives the new
    values of `written`, those of the fed tensors that change, what the Python stores, and the loss. No input is
    changed, so a step that fails changes nothing.
    """

    traced: Traced
    survey: Survey
    updater: Updater
    #: Of the fed tensors, by place.
    names: Mapping[int, str]

    @property
    def float_type(self) -> DType:
        values = (example_of(node) for node in self.traced.module.graph.nodes)
        has_doubles = any(isinstance(x, torch.Tensor) and x.dtype is torch.float64 for x in values)
        return FLOAT64 if has_doubles else FLOAT32

    @property
    def changed(self) -> dict[Kept, Node]:
        """The kept tensors that the forward pass writes to."""
        kept = self.survey.kept
        return {kept[place]: node for place, node in self.traced.changed.items() if place in kept}

    @property
    def written(self) -> list[Kept]:
        kept, moments = self.survey.kept, self.updater.moments
        return [each for place in self._changing() for each in (kept[place], *moments.get(place, ()))]

    @property
    def read(self) -> dict[int, Kept]:
        changing = self._changing()
        return {place: self.survey.kept[place] for place in self.traced.kept if place not in changing}

    def network(self) -> Network:
        traced, kept, start = self.traced, self.survey.kept, self.updater.cohorts[-1].span.stop
        builder = NetworkBuilder(is_seeded=True)
        state = {x: builder.add_input(x.name, _stored_type(x)) for x in (*self.written, *self.read.values())}
        builder.add_placeholders({self.names[place]: node for place, node in traced.fed.items()})
        for number, node in enumerate(traced.integers):
            builder.bind_integer(example_of(node), builder.add_input(f"integer {number}", TensorType(INT64, ())))
        floats = builder.add_input("optimiser settings", TensorType(self.float_type, (start + len(traced.floats),)))
        # What has no origin lends no name to the dispatches that share it.
        with building(builder.graph):
            builder.values |= {node: restored(state[kept[x]], kept[x].order) for x, node in traced.kept.items()}
            builder.values |= {node: _element(floats, at) for at, node in enumerate(traced.floats, start)}
            builder.run(traced.module.graph.nodes)
            new = dict(self._new_values(builder, state, floats))
            outputs = {x.name + UPDATED: new[x] for x in self.written}
            outputs |= {
                self.names[x] + UPDATED: builder.value(traced.changed[x]) for x in traced.changed if x in traced.fed
            }
            outputs |= {f"stored {at}": as_scalar(example_of(x), builder.value(x)) for at, x in traced.stored.items()}
            outputs[LOSS] = builder.value(traced.loss)
        return builder.finish(outputs)

    def _changing(self) -> dict[int, None]:
        return dict.fromkeys(x for x in (*self.traced.gradients, *self.traced.changed) if x in self.survey.kept)

    def _new_values(
        self, builder: NetworkBuilder, state: Mapping[Kept, Tensor], coefficients: Tensor
    ) -> Iterator[tuple[Kept, Tensor]]:
        kept = self.survey.kept
        changed = {each: ops.transpose(builder.value(node), each.order) for each, node in self.changed.items()}
        yield from changed.items()
        for cohort in self.updater.cohorts:
            for place in cohort.places:
                parameter, moments = kept[place], self.updater.moments[place]
                dtype = state[parameter].dtype
                shape = state[parameter].shape
                numbers = [_element(coefficients, at) for at in cohort.span]
                numbers = [ops.broadcast_to(number, shape) for number in _widened(numbers, dtype)]
                with building(builder.graph, (f"{parameter.name} (update)",)):
                    gradient = builder.value(self.traced.gradients[place])
                    gradient.name = f"{parameter.name}.grad"
                    operands = [changed.get(parameter, state[parameter]), ops.transpose(gradient, parameter.order)]
                    x, gradient = _widened(operands, dtype)
                    old = _widened([state[each] for each in moments], dtype)
                    results = [ops.cast(y, dtype) for y in cohort.rule.update(x, gradient, old, numbers)]
                for each, result in zip((parameter, *moments), results, strict=True):
                    result.name = each.name + UPDATED
                    yield each, result


def _stored_type(kept: Kept) -> TensorType:
    return input_type(kept.name, kept.tensor.dtype, [kept.tensor.shape[axis] for axis in kept.order])


def _element(vector: Tensor, at: int) -> Tensor:
    return ops.reshape(ops.narrow(vector, 0, at, 1), ())


def _widened(tensors: Sequence[Tensor], dtype: DType) -> list[Tensor]:
    return [ops.cast(x, dtype.computed) for x in tensors]
