"""One capture of a step's Python, with its backward pass, and what it was made for."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch

from tensorkiln.api.model import Model
from tensorkiln.frontends.torch.symbols import is_fixed
from tensorkiln.torch.training.batches import Batch
from tensorkiln.torch.training.capture import Arguments, Capture, CaptureError
from tensorkiln.torch.training.survey import Survey, form_of
from tensorkiln.torch.training.tracing import Traced, trace


@dataclass(eq=False)
class Program:
    """A place is that of an input of the capture."""

    capture: Capture
    traced: Traced
    #: What it was traced for: the form of each kept tensor, and the places of those that are trained.
    forms: dict[int, Hashable]
    trained: tuple[int, ...]
    #: For the place of each tensor of the batch, its place among the leaves. The names are of all fed tensors.
    leaves: dict[int, int]
    names: dict[int, str]
    #: One for each way in which the optimiser has had its parameters grouped.
    models: dict[Hashable, Model] = field(default_factory=dict)
    #: The kept tensors that are only read and have been replaced, as recurrent state is. Each step loads them anew.
    transient: set[int] = field(default_factory=set)
    runs: int = 0

    def fits(self, given: Sequence[Any]) -> bool:
        are_distinct = len({id(given[place]) for place in self.forms}) == len(self.forms)
        return are_distinct and all(form_of(given[place]) == form for place, form in self.forms.items())


def new_program(
    code: CodeType,
    batch: Batch,
    arguments: Arguments,
    survey_of: Callable[[dict[int, torch.Tensor]], Survey],
    *,
    traces_numpy: bool,
) -> tuple[Program, Sequence[Any]]:
    """It comes with the values of its inputs. Tensors are kept, but for the batch's and those whose sizes vary."""
    capture = Capture(code, arguments, traces_numpy=traces_numpy)
    given, places = capture.graph_inputs(arguments), {id(x): place for place, x in enumerate(arguments.leaves)}
    tensors = {place: x for place, x in enumerate(given) if torch.is_tensor(x) and place not in capture.floats}
    leaves, batch_names = {x: places[id(tensors[x])] for x in tensors if id(tensors[x]) in places}, batch.names()
    names = {place: batch_names[leaf] for place, leaf in leaves.items()}
    for place, tensor in tensors.items():
        is_resized = not is_fixed(capture.inputs[place].meta["example_value"].shape)
        if not tensor.is_leaf or (is_resized and tensor.requires_grad):
            raise CaptureError("it reads a tensor that was computed with gradients outside the step")
        if is_resized:
            names.setdefault(place, f"tensor {place}")
    survey = survey_of({place: x for place, x in tensors.items() if place not in names})
    traced = trace(capture, survey, list(names))
    capture.build_guards(unguarded=survey.kept)
    forms = {place: form_of(kept.tensor) for place, kept in survey.kept.items()}
    return Program(capture, traced, forms, tuple(survey.groups), leaves, names), given
