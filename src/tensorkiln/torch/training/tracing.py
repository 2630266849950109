"""From a model and its loss to one pure graph that gives the loss, the gradients and the buffers' new values."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from tensorkiln.errors import Error, InputError, ModelError, UnsupportedError
from tensorkiln.torch.eager.memory import order_of
from tensorkiln.torch.tracing import NEEDS_VALUES, Shapes, Tracing, ends_of, keep_only
from tensorkiln.torch.training.batches import Batch, call_with
from tensorkiln.torch.training.labelling import Labeller
from tensorkiln.torch.training.survey import LOSS, Survey, tensor_homes


@dataclass
class Traced:
    module: GraphModule
    #: The placeholders: of the survey's tensors that the graph needs, by their places, and of the batch's by name.
    kept: dict[int, Node]
    batch: dict[str, Node]
    loss: Node
    #: By the place of a parameter that gets one, and of a buffer that the forward pass changes.
    gradients: dict[int, Node]
    changed: dict[int, Node]
    #: The shapes that have been asked about, and what tells of others if some sizes are symbols.
    verdicts: dict[tuple[tuple[int, ...], ...], bool]
    guard: Callable[[Shapes], bool] | None

    def serves(self, batch: Batch) -> bool:
        if (verdict := self.verdicts.get(batch.shapes)) is None and self.guard:
            verdict = self.verdicts[batch.shapes] = bool(self.guard(batch.shapes))
        return bool(verdict)


def trace(survey: Survey, batch: Batch, varying: Collection[tuple[int, int]]) -> Traced:
    """`varying` has the sizes that are to be symbols, each as a tensor's place in the batch and an axis."""
    tracing, step = Tracing(), _Step(survey, batch)
    kept = [tracing.fixed(x.tensor.shape, order_of(x.tensor), x.tensor.dtype) for x in survey.kept]
    examples = [
        tracing.varying(shape, [axis for at, axis in varying if at == place], dtype)
        for place, (shape, dtype) in enumerate(zip(batch.shapes, batch.dtypes(), strict=True))
    ]
    try:
        with torch.compiler.set_stance("force_eager"):
            module = tracing.graph_of(step.run, [*kept, *examples])
    except Error:
        raise
    except NEEDS_VALUES as error:
        raise UnsupportedError(
            f"{step.whereabouts()} asks in Python for the values of a tensor, which train_step does not have while it "
            'traces. Say it with tensors, as by torch.where, or use torch.compile(model, backend="tensorkiln").'
        ) from error
    except Exception as error:
        shapes = ", ".join(f"{name} {tuple(shape)}" for name, shape in zip(batch.names(), batch.shapes, strict=True))
        raise ModelError(f"{step.whereabouts()} fails when it is traced on {shapes}: {error}") from error

    graph = module.graph
    placeholders, (loss, *results) = ends_of(graph)
    gradients = dict(zip(step.trained, results, strict=False))
    finals = enumerate(results[len(gradients) :])
    changed = {place: node for place, node in finals if node is not placeholders[place]}
    keep_only(graph, [loss, *gradients.values(), *changed.values()])
    needed = {
        x: node for x, node in enumerate(placeholders[: len(kept)]) if node.users or x in gradients or x in changed
    }
    return Traced(
        module,
        needed,
        dict(zip(batch.names(), placeholders[len(kept) :], strict=True)),
        loss,
        gradients,
        changed,
        {batch.shapes: True},
        tracing.guard(examples) if varying else None,
    )


class _Step:
    """The function that is traced."""

    def __init__(self, survey: Survey, batch: Batch) -> None:
        self._survey, self._batch = survey, batch
        #: The places of the parameters whose gradients follow the loss. The last values of all kept tensors follow.
        self.trained: list[int] = []
        self._labeller: Labeller | None = None

    def whereabouts(self) -> str:
        """Of the code that ran last."""
        return f"'{self._labeller.label}'" if self._labeller and self._labeller.label else "the model"

    def run(self, *given: torch.Tensor) -> list[torch.Tensor]:
        survey = self._survey
        self._labeller = labeller = Labeller(get_proxy_mode().tracer.graph)  # type: ignore[union-attr]
        kept, (inputs, targets) = list(given[: len(survey.kept)]), self._batch.rebuilt(list(given[len(survey.kept) :]))
        parameters = [kept[place].requires_grad_() for place in survey.groups]
        with torch.enable_grad(), _standing_in(survey, kept):
            with labeller.following(survey.modules), _StandIns(survey.places, kept):
                outputs = call_with(survey.model, inputs)
                labeller.switch(LOSS)
                loss = _checked_loss(survey.loss_fn(outputs, targets))
            finals = {place: home[key] for home, key, place in survey.homes if home.get(key) is not kept[place]}
            labeller.follow_backward(loss)
            with torch.autocast("cpu", enabled=False), torch.autograd.set_multithreading_enabled(False):
                gradients = torch.autograd.grad(loss, parameters, allow_unused=True)
        labeller.switch("")
        self.trained = [place for place, x in zip(survey.groups, gradients, strict=True) if x is not None]
        for place, final in finals.items():
            old = kept[place]
            if not isinstance(final, torch.Tensor) or (final.shape, final.dtype) != (old.shape, old.dtype):
                raise UnsupportedError(
                    f"the model replaces its '{survey.kept[place].name}' with something of another shape or type, "
                    'which train_step cannot keep. Use torch.compile(model, backend="tensorkiln").'
                )
        return [loss, *(x for x in gradients if x is not None), *(finals.get(*each) for each in enumerate(kept))]


def _checked_loss(loss: object) -> torch.Tensor:
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        came = (
            f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else f"a {type(loss).__name__}"
        )
        raise InputError(f"loss_fn must give a tensor of one element, but it gave {came}. Take its mean or its sum.")
    if not loss.requires_grad:
        raise InputError(
            "the loss depends on none of the optimiser's parameters. Check that the optimiser was made for this "
            "model, and that its parameters require gradients."
        )
    return loss


@contextmanager
def _standing_in(survey: Survey, stand_ins: Sequence[torch.Tensor]) -> Iterator[None]:
    """Whatever the modules set on themselves meanwhile is undone, since it would hold tensors without data."""
    before = [(home, dict(home.items())) for module in survey.modules for home in tensor_homes(module)]
    try:
        for home, key, place in survey.homes:
            home[key] = stand_ins[place]
        yield
    finally:
        for home, items in before:
            for key in home.keys() - items.keys():
                del home[key]
            for key, value in items.items():
                home[key] = value


class _StandIns(TorchFunctionMode):
    """For the tensors that code reaches by another way than through their modules, such as a list that it kept.

    It also keeps the trace on the CPU, when the code of a model on "ocl" names that device.
    """

    def __init__(self, places: Mapping[int, int], stand_ins: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self._by_id = {identity: stand_ins[place] for identity, place in places.items()}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(self._stand_in(leaf) is not leaf for leaf in pytree.arg_tree_leaves(*args, **(kwargs or {}))):
            args, kwargs = pytree.tree_map(self._stand_in, (args, kwargs))
        return function(*args, **(kwargs or {}))

    def _stand_in(self, leaf: Any) -> Any:
        if isinstance(leaf, str | torch.device) and str(leaf) in ("ocl", "ocl:0"):
            return "cpu"
        if isinstance(leaf, torch.Tensor) and id(leaf) not in self._by_id and leaf.device.type == "ocl":
            with _disable_current_modes():
                return leaf.detach().cpu()
        return self._by_id.get(id(leaf), leaf)
