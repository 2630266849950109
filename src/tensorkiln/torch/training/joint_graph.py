"""The joint forward and backward graph of a step, as in AOTAutograd.

Dynamo's graph and its backward pass are traced into one functionalised graph that gives the loss, the gradients and the
buffers' new values. Python numbers that change between steps are computed on the host, and become its inputs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode, maybe_enable_thunkify
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, free_symbols
from torch.fx.node import map_aggregate

from tensorkiln.errors import Error, InputError
from tensorkiln.frontends.torch.fused_attention import fusing_attention_dropout
from tensorkiln.frontends.torch.symbols import SYMBOLIC, example_of, expression_of, is_fixed
from tensorkiln.frontends.torch.translation import is_size_arithmetic
from tensorkiln.torch.eager.memory import order_of
from tensorkiln.torch.tracing import NEEDS_VALUES, FakeTracer, inputs_and_outputs, prune_to
from tensorkiln.torch.training.capture import Capture, CaptureError, Failure, begin_loss, end_loss
from tensorkiln.torch.training.checkpoints import rematerialize
from tensorkiln.torch.training.labels import Labeller, frames_in, path_of, users_line
from tensorkiln.torch.training.state_tensors import LOSS, CapturedState
from tensorkiln.torch_internals.dynamo_patches import mark_checkpoint
from tensorkiln.torch_internals.tensors import storage_id
from tensorkiln.torch_internals.tracing import PythonPrinter, original_expression

#: Takes the values of a capture's inputs.
Evaluator = Callable[[Sequence[Any]], list[Any]]

_TRAINS_NOTHING = (
    "the loss depends on none of the optimiser's parameters. Check that the optimiser was made for this model, and "
    "that its parameters require gradients."
)


@dataclass
class JointGraph:
    """An index is that of an input of the capture."""

    module: GraphModule
    #: The placeholders, by index: of the state tensors that the graph needs, and of those that are fed at each step.
    state: dict[int, Node]
    fed: dict[int, Node]
    #: The placeholders of the floats and the integers that the host computes, and what computes them, in that order.
    floats: list[Node]
    integers: list[Node]
    numbers: Evaluator
    loss: Node
    #: By the index of a parameter that gets one, and of a tensor that the forward pass changes.
    gradients: dict[int, Node]
    changed: dict[int, Node]
    #: What the Python stores, by its position among the capture's outputs: from the program, and from the host.
    stored: dict[int, Node]
    stored_numbers: Evaluator
    #: For each output of the capture, the device of its tensor. A number has None.
    devices: list[str | None]
    #: Whether it serves these values of the inputs. The guards of the capture that it was traced from imply that.
    serves: Callable[[Sequence[Any]], bool]


def trace_joint(capture: Capture, captured: CapturedState, fed: Sequence[int], device: str) -> JointGraph:
    """It traces in Dynamo's shape environment, so what the backward pass asks about sizes joins the guards."""
    tracer = FakeTracer(capture.shape_env)
    seen = map(_example, inputs_and_outputs(capture.module.graph)[1])
    devices = [x.device.type if isinstance(x, torch.Tensor) else None for x in seen]
    numbers = _unwrap_numbers(capture)
    outputs = inputs_and_outputs(capture.module.graph)[1]
    on_host = {at: number for at, node in enumerate(outputs) if (number := _host_number(node, numbers)) is not None}
    positions = [at for at in range(len(outputs)) if at not in on_host]
    _refuse_aliases([outputs[at] for at in positions], [capture.inputs[index] for index in captured.tensors])
    _move_to_cpu(capture.module)

    examples = dict(numbers)
    for index, entry in captured.tensors.items():
        examples[index] = tracer.static_tensor(entry.tensor.shape, order_of(entry.tensor), entry.tensor.dtype)
    for index in fed:
        x = _example(capture.inputs[index])
        examples[index] = tracer.static_tensor(x.shape, range(x.dim()), x.dtype)
    step = _JointFunction(capture.module, captured, [*captured.tensors, *fed], positions)
    try:
        with torch.compiler.set_stance("force_eager"), fusing_attention_dropout(), _autocast_of(device):
            module = tracer.graph_of(step.run, [examples[index] for index in range(len(examples))])
    except (Error, CaptureError):
        raise
    except Exception as error:
        kind: Failure = "needs values" if isinstance(error, NEEDS_VALUES) else "unsupported"
        raise CaptureError(str(error).partition("\n")[0], line=step.line, modules=step.modules, kind=kind) from error

    graph = module.graph
    placeholders, (loss, *results) = inputs_and_outputs(graph)
    rest = iter(results)
    gradients, stored = dict(zip(step.trained, rest, strict=False)), dict(zip(positions, rest, strict=False))
    changed = {x: node for x, node in zip(step.tensors, rest, strict=True) if node is not placeholders[x]}
    prune_to(graph, [loss, *gradients.values(), *stored.values(), *changed.values()])
    floats = _lift_floats(graph, numbers)
    rematerialize(graph, [placeholders[x] for x in fed])
    integers = [placeholders[x] for x in numbers if x not in capture.floats and not is_fixed([numbers[x]])]
    integers = _not_among_sizes(integers, graph, [placeholders[x] for x in fed])
    return JointGraph(
        module,
        {x: placeholders[x] for x in captured.tensors if placeholders[x].users or x in gradients or x in changed},
        {x: placeholders[x] for x in fed},
        floats,
        integers,
        _evaluator([example_of(node) for node in (*floats, *integers)], numbers),
        loss,
        gradients,
        changed,
        stored,
        _evaluator(list(on_host.values()), numbers),
        devices,
        _size_guard(capture, numbers),
    )


class _JointFunction(Interpreter):
    """The function that is traced: Dynamo's graph, and then its backward pass."""

    def __init__(
        self, module: GraphModule, captured: CapturedState, tensors: Sequence[int], stored: Sequence[int]
    ) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._captured_state, self.tensors, self._stored = captured, tensors, stored
        #: The indices of the parameters that get gradients, and the modules' keys and the line that ran last.
        self.trained: list[int] = []
        self.modules: list[str] = []
        self.line = self._outermost = ""

    def run(self, *given: Any) -> list[Any]:  # type: ignore[override]
        """Returns the loss, the gradients, what the Python stores, and the last values of all `tensors`."""
        groups = self._captured_state.groups
        self._labeller = labeller = Labeller(get_proxy_mode().tracer.graph)  # type: ignore[union-attr]
        parameters = [given[index].requires_grad_() for index in groups]
        # Most arithmetic on sizes is for strides, and is then never recorded.
        with torch.enable_grad(), maybe_enable_thunkify():
            outputs = super().run(*given)
        labeller.follow_backward(self._loss)
        with (
            torch.autocast("cpu", enabled=False),
            torch.autograd.set_multithreading_enabled(False),
            maybe_enable_thunkify(),
        ):
            gradients = torch.autograd.grad(self._loss, parameters, allow_unused=True) if parameters else ()
        labeller.switch("")
        self.trained = [index for index, x in zip(groups, gradients, strict=True) if x is not None]
        if not self.trained:
            raise InputError(_TRAINS_NOTHING)
        stored = [outputs[position] for position in self._stored]
        return [self._loss, *(x for x in gradients if x is not None), *stored, *(given[x] for x in self.tensors)]

    def run_node(self, n: Node) -> Any:
        if n.target is begin_loss:
            self._outermost = LOSS
        self.modules = list(n.meta.get("nn_module_stack", ()))
        self.line = users_line(frames_in(n.stack_trace or ""))
        self._labeller.switch(path_of(self.modules, self._captured_state.paths) or self._outermost, self.line)
        return super().run_node(n)

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if target is end_loss:
            self._loss = checked_loss(args[0])
        if target is mark_checkpoint:
            self._labeller.mark_checkpoint(args[0])
        return super().call_function(target, args, kwargs)


def checked_loss(loss: torch.Tensor | str) -> torch.Tensor:
    """What is no tensor comes as the name of its type."""
    if isinstance(loss, str) or loss.numel() != 1:
        came = f"a {loss}" if isinstance(loss, str) else f"a tensor of shape {tuple(loss.shape)}"
        raise InputError(f"loss_fn must give a tensor of one element, but it gave {came}. Take its mean or its sum.")
    if not loss.requires_grad:
        raise InputError(_TRAINS_NOTHING)
    return loss


def _size_guard(capture: Capture, numbers: Mapping[int, Any]) -> Callable[[Sequence[Any]], bool]:
    """Each dynamic size is among a capture's inputs as a number."""
    if capture.floats:
        return lambda _: False
    environment: Any = capture.shape_env
    code = cache(lambda: environment.produce_guards_expression(list(numbers.values())) or "True")
    return lambda given: environment.evaluate_guards_expression(code(), [given[index] for index in numbers])


def _autocast_of(device: str) -> torch.autocast:
    """The trace is on the CPU, whose autocast then stands for that of the model's device."""
    is_enabled = torch.is_autocast_enabled(device)
    return torch.autocast("cpu", torch.get_autocast_dtype(device) if is_enabled else None, is_enabled)


def _example(node: Node) -> Any:
    """Dynamo's example value."""
    return node.meta.get("example_value")


def _unwrap_numbers(capture: Capture) -> dict[int, Any]:
    """Returns the symbols among the inputs, by index. The graph then takes each float itself, and not in a tensor."""
    symbols = {original_expression(number) for number in capture.floats.values()}
    for graph in _graphs_of(capture.module):
        for item in graph.find_nodes(op="call_method", target="item"):
            if isinstance(number := _example(item), torch.SymFloat) and original_expression(number) in symbols:
                item.replace_all_uses_with(item.args[0])
                graph.erase_node(item)
    for index, number in capture.floats.items():
        capture.inputs[index].meta["example_value"] = number
    return {index: x for index, node in enumerate(capture.inputs) if not isinstance(x := _example(node), torch.Tensor)}


def _graphs_of(module: GraphModule) -> Iterator[torch.fx.Graph]:
    """Its own and those of its branches and custom functions, to be edited."""
    for each in module.modules():
        if isinstance(each, GraphModule):
            yield each.graph
            each.recompile()


def _host_number(output: Node, numbers: Mapping[int, Any]) -> Any:
    """The number that an output is, or wraps in a tensor, if the host can compute it."""
    is_wrapper = output.target is torch.scalar_tensor and output.kwargs == {"dtype": torch.float64}
    inner = output.args[0] if is_wrapper else output
    value = _example(inner) if isinstance(inner, Node) else inner
    return value if _is_known_on_host(value, numbers) else None


def _refuse_aliases(stored: Sequence[Node], state: Sequence[Node]) -> None:
    """The program gives copies, which would not follow later writes."""

    def storages(nodes: Sequence[Node]) -> set[int]:
        return {storage_id(x.untyped_storage()) for node in nodes if isinstance(x := _example(node), torch.Tensor)}

    if storages(stored) & storages(state):
        raise CaptureError("it stores a view of a parameter or a buffer")


def _move_to_cpu(module: GraphModule) -> None:
    """The trace is on the CPU, also where the code of a model on "ocl" names that device."""

    def moved(argument: Any) -> Any:
        return "cpu" if isinstance(argument, str | torch.device) and str(argument) in ("ocl", "ocl:0") else argument

    for graph in _graphs_of(module):
        for node in graph.nodes:
            node.args, node.kwargs = map_aggregate((node.args, node.kwargs), moved)


def _lift_floats(graph: torch.fx.Graph, numbers: Mapping[int, Any]) -> list[Node]:
    """Returns a placeholder to each float that varies, that an operator takes and that the host can compute."""
    lifted: list[Node] = []
    for node in list(graph.nodes):
        value = example_of(node)
        is_operand = any(not is_size_arithmetic(user) for user in node.users)
        if isinstance(value, torch.SymFloat) and is_operand and _is_known_on_host(value, numbers):
            with graph.inserting_before():
                lifted.append(graph.placeholder(f"number_{len(lifted)}"))
            lifted[-1].meta["val"] = value
            node.replace_all_uses_with(lifted[-1], lambda user: not is_size_arithmetic(user))
    graph.eliminate_dead_code()
    return lifted


def _not_among_sizes(integers: Sequence[Node], graph: torch.fx.Graph, fed: Sequence[Node]) -> list[Node]:
    """Those that the graph needs, and that the shapes of the fed tensors do not give."""
    given = free_symbols([example_of(node) for node in fed])
    needed = free_symbols([example_of(node) for node in graph.nodes if node.op == "call_function"])
    return [
        node for node in integers if (own := free_symbols(example_of(node))) - given and (node.users or own & needed)
    ]


def _is_known_on_host(value: object, inputs: Mapping[int, Any]) -> bool:
    """Whether it is a number that follows from those among a capture's inputs, and from no tensor's elements."""
    known = {original_expression(number) for number in inputs.values()}
    return isinstance(value, (*SYMBOLIC, bool, int, float)) and expression_of(value).free_symbols <= known


def _evaluator(numbers: Sequence[Any], inputs: Mapping[int, Any]) -> Evaluator:
    """Computes these symbolic numbers from those among a capture's inputs, which are given by their indices."""
    printer = _Printer(
        {
            original_expression(number): f"inputs[{index}]{'.item()' if isinstance(number, torch.SymFloat) else ''}"
            for index, number in inputs.items()
        }
    )
    terms = (
        f"{each.node.pytype.__name__}({printer.doprint(expression_of(each))})"
        if isinstance(each, SYMBOLIC)
        else repr(each)
        for each in numbers
    )
    evaluate: Evaluator = eval(f"lambda inputs: [{', '.join(terms)}]", dict(SYMPY_INTERP))
    return evaluate


class _Printer(PythonPrinter):
    def __init__(self, spellings: Mapping[Any, str]) -> None:
        super().__init__()
        self._spellings = spellings

    def _print_Symbol(self, expr: Any) -> str:  # noqa: N802
        return self._spellings[expr]

    def _print_Float(self, expr: Any) -> str:  # noqa: N802
        """SymPy would round it to 15 digits."""
        return repr(float(expr))
