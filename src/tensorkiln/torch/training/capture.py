"""Dynamo's capture of the forward pass and the loss: one graph, its guards, and bytecode that replays side effects.

This is Dynamo's private interface. `torch.compile` itself would not do: it costs tens of microseconds a call, and
builds its guards before the backward pass has been traced.
"""

from __future__ import annotations

import itertools
import random
import re
import traceback
import types
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch.fx import GraphModule, Node, map_arg
from torch.nn import Module

from tensorkiln.torch.training.batches import call_with, unflattened
from tensorkiln.torch.training.labels import users_line
from tensorkiln.torch_internals.dynamo import convert_frame, exc, source_of
from tensorkiln.torch_internals.dynamo_patches import GlobalStateGuard, StepGuards, configured

#: The Python cannot be traced, asks for the values of a tensor, or would raise in eager PyTorch too.
Failure = Literal["unsupported", "needs values", "fails"]

_serial_numbers = itertools.count()


class Arguments(NamedTuple):
    """Of `_forward`, by the names under which the guards look for them."""

    model: Module
    loss_fn: Callable[..., Any]
    device: str
    structure: Any
    leaves: list[Any]


class CaptureError(Exception):
    """The step's Python is not one graph. The message says why."""

    def __init__(
        self, reason: str, *, line: str = "", modules: Sequence[str] = (), kind: Failure = "unsupported"
    ) -> None:
        super().__init__(reason)
        #: The user's file and line, and the keys of the modules that were running, as in `nn_module_stack`.
        self.line, self.modules = line, modules
        self.kind = kind


def begin_loss() -> None:
    """Marks the place in the graph where the model has returned."""


def end_loss(loss: torch.Tensor | str) -> None:
    """Marks the loss in the graph. What is no tensor comes as the name of its type."""


torch.compiler.allow_in_graph([begin_loss, end_loss])


def _forward(model: Module, loss_fn: Callable[..., Any], device: str, structure: Any, leaves: list[Any]) -> None:
    # The batch's tensors are placeholders. If the model stores one, this view makes it an output of the graph.
    leaves = [x.view_as(x).to(device) if isinstance(x, torch.Tensor) else x for x in leaves]
    inputs, targets = unflattened(structure, leaves)
    with torch.enable_grad():
        outputs = call_with(model, inputs)
        begin_loss()
        loss = loss_fn(outputs, targets)
        end_loss(loss if isinstance(loss, torch.Tensor) else type(loss).__name__)


def new_code() -> types.CodeType:
    """Dynamo remembers which numbers have changed by the name of the code, so each step has its own."""
    return _forward.__code__.replace(co_name=f"train_step_{next(_serial_numbers)}")


class _GraphReached(Exception):  # noqa: N818
    """Stops the bytecode where it calls the graph, and carries the graph's inputs."""


def _stop(*inputs: Any) -> None:
    raise _GraphReached(*inputs)


class Capture:
    """Every tensor that the Python reads is an input of `module`, and so is every number that has changed before."""

    def __init__(self, code: types.CodeType, arguments: Arguments, *, traces_numpy: bool) -> None:
        """It runs none of the caller's Python, and changes none of its objects."""
        self._code, self._globals = code, dict(globals())
        with configured(traces_numpy=traces_numpy):
            state = random.getstate()
            try:
                output = convert_frame.fullgraph_capture(types.FunctionType(code, self._globals), arguments)
            except Exception as error:
                raise _failure(error, has_drawn=random.getstate() != state) from error
            finally:
                has_drawn = random.getstate() != state
                random.setstate(state)
        captured = output.graph_capture_output
        if has_drawn or any(x == "setstate" or x.startswith("__gen_rand_values") for x in captured.bytecode.co_names):
            # Dynamo would draw before a step that may fail, and would give a `Random` the same state each time.
            raise CaptureError("it draws from Python's `random`")
        assert output.backend_input
        self.module: GraphModule = output.backend_input.graph_module
        self.shape_env = output.backend_input.fake_mode.shape_env
        self._output_graph, self._graph_name = captured.output_graph, output.backend_input.backend_id
        self._traced = set(captured.traced_code)
        self._bytecode = types.FunctionType(captured.bytecode, self._globals)
        self.inputs: list[Node] = list(self.module.graph.find_nodes(op="placeholder"))
        tracked: Any = self.shape_env and self.shape_env.tracked_fakes
        floats = {x.source.name: x.fake for x in tracked if isinstance(x.fake, torch.SymFloat)}
        #: The symbols of the inputs that are Python floats, by index. They come wrapped in tensors.
        self.floats = {at: floats[source_of(x)] for at, x in enumerate(self.inputs) if source_of(x) in floats}
        self._outline, self._global_state = _outline(self.module), GlobalStateGuard()

    def repeats(self, earlier: Capture) -> bool:
        """Whether its graph is the earlier one's, as when the Python differs only by setting a default."""
        return self._outline == earlier._outline and earlier._global_state.check()

    def build_guards(self, unguarded: Collection[int]) -> None:
        """Call it after the last tracing in `shape_env`. The caller checks the tensors at these indices of `inputs`."""
        sources, guards = {source_of(self.inputs[index]) for index in unguarded}, self._output_graph.guards
        for guard in list(guards):
            if guard.name in sources and guard.create_fn_name() in ("TENSOR_MATCH", "TYPE_MATCH"):
                guards.inner.discard(guard)
        with configured():
            self._guards = StepGuards(self._code, self._output_graph, self._traced)
        if self._guards.reads_deque:
            raise CaptureError("it uses a deque")
        del self._output_graph

    def inputs_for(self, arguments: Arguments) -> tuple[Any, ...] | None:
        """The values of `inputs` now, or None if the Python would no longer do what was captured."""
        try:
            return self.graph_inputs(arguments) if self._guards.hold(arguments._asdict()) else None
        except (AttributeError, LookupError, TypeError):
            return None  # An unguarded tensor is gone.

    def graph_inputs(self, arguments: Arguments) -> tuple[Any, ...]:
        """The values of `inputs`, with no guard checked."""
        self._globals[self._graph_name] = _stop
        try:
            self._bytecode(*arguments)
        except _GraphReached as reached:
            return reached.args
        raise AssertionError("the bytecode did not call its graph")

    def failing_guard(self, arguments: Arguments) -> str | None:
        parts = self._guards.guard_manager.check_verbose(arguments._asdict()).verbose_code_parts
        return f"what `{parts[0].partition('#')[0].strip()}` tests" if parts else None

    def replay(self, arguments: Arguments, outputs: Sequence[Any]) -> None:
        """Does to Python's objects what the model and the loss would have done, given the graph's outputs."""
        self._globals[self._graph_name] = lambda *_: outputs
        self._bytecode(*arguments)


def _outline(module: GraphModule) -> list[Any]:
    """All that the graph does, and to what types. An attribute that it reads makes it equal to no other."""
    numbers = {node: (Node, number) for number, node in enumerate(module.graph.nodes)}

    def of(node: Node) -> object:
        if node.op == "placeholder":
            x = node.meta.get("example_value")
            return repr((x.shape, x.dtype, x.device) if isinstance(x, torch.Tensor) else x)
        arguments = repr(map_arg((node.args, node.kwargs), numbers.__getitem__))
        return object() if node.op == "get_attr" else (node.op, node.target, arguments)

    return list(map(of, numbers))


def _failure(error: Exception, *, has_drawn: bool) -> CaptureError:
    modules: list[str] = []
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if "symbolic_convert" in frame.f_code.co_filename:
            modules = list(getattr(frame.f_locals.get("self"), "nn_module_stack", modules))
    line = users_line((each.filename, each.lineno) for each in getattr(error, "real_stack", None) or ())
    text = str(error).split("\nfrom user code")[0].strip()
    kind: Failure = "unsupported"
    title = text.partition("\n")[0].rstrip(".")
    if isinstance(error, exc.TorchRuntimeError) or title == "Observed exception" or "assertion failed" in title:
        raised = re.search(r"(?:\): got|raised exception) (.*)", text)
        kind, title = "fails", raised[1] if raised else "an assertion does not hold"
    # PyTorch 2.11 undoes its draws, and shows them only by their class.
    elif "data-dependent" in title.lower() and not has_drawn and "UnspecializedPythonVariable" not in text:
        kind = "needs values"
    elif "numpy" in title.lower():
        title = "Dynamo does not trace this use of NumPy"
    elif skipped := re.search(r"qualname: ([^,]*)", text):
        title = f"Dynamo does not trace `{skipped[1]}`"
    return CaptureError(title, line=line, modules=modules, kind=kind)
