"""A traced step and an optimiser's update as one network."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tensorkiln import ops
from tensorkiln.dtypes import DType
from tensorkiln.frontends.torch.exported import UPDATED, input_type
from tensorkiln.frontends.torch.layouts import restored
from tensorkiln.graph import Network, Tensor, TensorType, building
from tensorkiln.torch.networks import Draft
from tensorkiln.torch.training.survey import LOSS, Kept, Survey
from tensorkiln.torch.training.tracing import Traced
from tensorkiln.torch.training.updating import Updater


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
        state = {each: Tensor(_stored_type(each), name=each.name) for each in (*self.written, *self.read)}
        vector = TensorType(DType.of(self.updater.dtype), (self.updater.cohorts[-1].span.stop,))
        coefficients = Tensor(vector, name="optimiser settings")
        draft, kept = Draft(self.traced.batch, [*state.values()], [coefficients]), self.survey.kept
        # What has no origin lends no name to the dispatches that share it.
        with building(draft.graph):
            seen = {node: restored(state[kept[x]], kept[x].order) for x, node in self.traced.kept.items()}
            draft.translate(self.traced.module.graph, seen)
            new = dict(self._new_values(draft, state, coefficients))
        return draft.network({x.name + UPDATED: new[x] for x in self.written} | {LOSS: draft.value(self.traced.loss)})

    def _changing(self) -> dict[int, None]:
        return dict.fromkeys([*self.traced.gradients, *self.traced.changed])

    def _new_values(
        self, draft: Draft, state: Mapping[Kept, Tensor], coefficients: Tensor
    ) -> Iterator[tuple[Kept, Tensor]]:
        kept = self.survey.kept
        changed = {
            kept[place]: ops.transpose(draft.value(node), kept[place].order)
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
                with building(draft.graph, (f"{parameter.name} (update)",)):
                    gradient = draft.value(self.traced.gradients[place])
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
