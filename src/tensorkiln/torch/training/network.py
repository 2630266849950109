"""A traced step and an optimiser's update as one network."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tensorkiln import ops
from tensorkiln.dtypes import INT64, DType
from tensorkiln.frontends.torch.exported import UPDATED, input_type, relate, signature_of
from tensorkiln.frontends.torch.layouts import restored
from tensorkiln.frontends.torch.tensors import example_of
from tensorkiln.frontends.torch.translation import Translation
from tensorkiln.graph import Graph, Network, Tensor, TensorType, building
from tensorkiln.torch.training.survey import LOSS, Kept, Survey
from tensorkiln.torch.training.tracing import Traced
from tensorkiln.torch.training.updating import Updater

SEED = "random seed"


@dataclass(frozen=True)
class Plan:
    """The network takes `written`, `read`, the batch, the coefficients, and a seed if it draws random numbers.

    It gives the new values of `written`, and then the loss. No input is changed, so a step that fails changes nothing.
    """

    traced: Traced
    survey: Survey
    updater: Updater

    @property
    def written(self) -> list[Kept]:
        kept, moments = self.survey.kept, self.updater.moments
        return [each for place in self._changing() for each in (kept[place], *moments.get(place, ()))]

    @property
    def read(self) -> list[Kept]:
        changing = self._changing()
        return [self.survey.kept[place] for place in self.traced.kept if place not in changing]

    def network(self) -> Network:
        traced, translation = self.traced, Translation()
        state = {each: Tensor(_stored_type(each), name=each.name) for each in (*self.written, *self.read)}
        batch = {
            node: Tensor(input_type(name, example_of(node).dtype, example_of(node).shape), name=name)
            for name, node in traced.batch.items()
        }
        vector = TensorType(DType.of(self.updater.dtype), (self.updater.cohorts[-1].span.stop,))
        coefficients = Tensor(vector, name="optimiser settings")
        graph = Graph([*state.values(), *batch.values(), coefficients])
        translation.seed = seed = Tensor(TensorType(INT64, ()), name=SEED)
        # What has no origin lends no name to the dispatches that share it.
        with building(graph):
            translation.values.update(relate(batch, translation.symbols))
            for place, node in traced.kept.items():
                kept = self.survey.kept[place]
                translation.values[node] = restored(state[kept], kept.order)
            translation.run(traced.module.graph.nodes)
            new = dict(self._new_values(graph, translation, state, coefficients))
            outputs = {each.name + UPDATED: new[each] for each in self.written} | {LOSS: translation.value(traced.loss)}
        graph.outputs = list(outputs.values())
        graph.tidy()
        graph.inputs += [seed] if seed.uses else []
        inputs = [signature_of(tensor.name, tensor.type) for tensor in graph.inputs]
        return Network(graph, inputs, [signature_of(name, tensor.type) for name, tensor in outputs.items()])

    def _changing(self) -> dict[int, None]:
        return dict.fromkeys([*self.traced.gradients, *self.traced.changed])

    def _new_values(
        self, graph: Graph, translation: Translation, state: Mapping[Kept, Tensor], coefficients: Tensor
    ) -> Iterator[tuple[Kept, Tensor]]:
        kept = self.survey.kept
        changed = {
            kept[place]: ops.transpose(translation.value(node), kept[place].order)
            for place, node in self.traced.changed.items()
        }
        yield from changed.items()
        for cohort in self.updater.cohorts:
            for place in cohort.places:
                parameter, moments = kept[place], self.updater.moments[place]
                dtype = state[parameter].dtype
                shape = state[parameter].shape
                numbers = [ops.reshape(ops.narrow(coefficients, 0, at, 1), ()) for at in cohort.span]
                numbers = [ops.broadcast_to(number, shape) for number in _widened(numbers, dtype)]
                with building(graph, (f"{parameter.name} (update)",)):
                    gradient = translation.value(self.traced.gradients[place])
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


def _widened(tensors: Sequence[Tensor], dtype: DType) -> list[Tensor]:
    return [ops.cast(x, dtype.computed) for x in tensors]
