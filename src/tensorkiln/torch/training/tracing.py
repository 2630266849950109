"""From a captured forward pass to one pure graph that gives the loss, the gradients and the buffers' new values."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.fx.node import map_aggregate

from tensorkiln.errors import Error, InputError
from tensorkiln.frontends.torch.symbols import example_of, is_fixed
from tensorkiln.frontends.torch.translation import is_size_arithmetic
from tensorkiln.torch.eager.memory import order_of
from tensorkiln.torch.tracing import NEEDS_VALUES, Tracing, ends_of, keep_only
from tensorkiln.torch.training.capture import Capture, CaptureError, Failure, begin_loss, end_loss
from tensorkiln.torch.training.labelling import LOSS, Labeller, path_of
from tensorkiln.torch.training.numbers import Evaluator, evaluator, is_known_on_host
from tensorkiln.torch.training.survey import Survey


@dataclass
class Traced:
    """A place is that of an input of the capture."""

    module: GraphModule
    #: The placeholders, by place: of the kept tensors that the graph needs, and of those that are fed at each step.
    kept: dict[int, Node]
    fed: dict[int, Node]
    #: The placeholders of the floats and the integers that the host computes, and what computes them, in that order.
    floats: list[Node]
    integers: list[Node]
    numbers: Evaluator
    loss: Node
    #: By the place of a parameter that gets one, and of a tensor that the forward pass changes.
    gradients: dict[int, Node]
    changed: dict[int, Node]
    #: What the Python stores, by its position among the capture's outputs: from the program, and from the host.
    stored: dict[int, Node]
    stored_numbers: Evaluator
    #: For each output of the capture, the device of its tensor. A number has None.
    devices: list[str | None]


def trace(capture: Capture, survey: Survey, fed: Sequence[int]) -> Traced:
    """It traces in Dynamo's shape environment, so what the backward pass asks about sizes joins the guards."""
    tracing = Tracing(capture.shape_env)
    seen = map(_example, ends_of(capture.module.graph)[1])
    devices = [x.device.type if isinstance(x, torch.Tensor) else None for x in seen]
    numbers = _unwrap_numbers(capture)
    outputs = ends_of(capture.module.graph)[1]
    on_host = {at: number for at, node in enumerate(outputs) if (number := _host_number(node, numbers)) is not None}
    positions = [at for at in range(len(outputs)) if at not in on_host]
    _refuse_aliases([outputs[at] for at in positions], [capture.inputs[place] for place in survey.kept])
    _move_to_cpu(capture.module)

    examples = dict(numbers)
    for place, kept in survey.kept.items():
        examples[place] = tracing.fixed(kept.tensor.shape, order_of(kept.tensor), kept.tensor.dtype)
    for place in fed:
        x = _example(capture.inputs[place])
        examples[place] = tracing.fixed(x.shape, range(x.dim()), x.dtype)
    step = _Step(capture.module, survey, [*survey.kept, *fed], positions)
    try:
        with torch.compiler.set_stance("force_eager"):
            module = tracing.graph_of(step.run, [examples[place] for place in range(len(examples))])
    except (Error, CaptureError):
        raise
    except Exception as error:
        kind: Failure = "needs values" if isinstance(error, NEEDS_VALUES) else "unsupported"
        raise CaptureError(str(error).partition("\n")[0], modules=step.modules, kind=kind) from error

    graph = module.graph
    placeholders, (loss, *results) = ends_of(graph)
    rest = iter(results)
    gradients, stored = dict(zip(step.trained, rest, strict=False)), dict(zip(positions, rest, strict=False))
    changed = {x: node for x, node in zip(step.tensors, rest, strict=True) if node is not placeholders[x]}
    keep_only(graph, [loss, *gradients.values(), *stored.values(), *changed.values()])
    floats = _lift_floats(graph, numbers)
    integers = [placeholders[x] for x in numbers if x not in capture.floats and not is_fixed([numbers[x]])]
    integers = _not_among_sizes(integers, graph, [placeholders[x] for x in fed])
    return Traced(
        module,
        {x: placeholders[x] for x in survey.kept if placeholders[x].users or x in gradients or x in changed},
        {x: placeholders[x] for x in fed},
        floats,
        integers,
        evaluator([example_of(node) for node in (*floats, *integers)], numbers),
        loss,
        gradients,
        changed,
        stored,
        evaluator(list(on_host.values()), numbers),
        devices,
    )


class _Step(Interpreter):
    """The function that is traced: Dynamo's graph, and then its backward pass."""

    def __init__(self, module: GraphModule, survey: Survey, tensors: Sequence[int], stored: Sequence[int]) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._survey, self.tensors, self._stored = survey, tensors, stored
        #: The places of the parameters that get gradients, and the keys of the modules that ran last.
        self.trained: list[int] = []
        self.modules: list[str] = []
        self._outermost = ""

    def run(self, *given: Any) -> list[Any]:  # type: ignore[override]
        """Gives the loss, the gradients, what the Python stores, and the last values of all `tensors`."""
        groups = self._survey.groups
        self._labeller = labeller = Labeller(get_proxy_mode().tracer.graph)  # type: ignore[union-attr]
        parameters = [given[place].requires_grad_() for place in groups]
        with torch.enable_grad():
            outputs = super().run(*given)
        labeller.follow_backward(self._loss)
        with torch.autocast("cpu", enabled=False), torch.autograd.set_multithreading_enabled(False):
            gradients = torch.autograd.grad(self._loss, parameters, allow_unused=True)
        labeller.switch("")
        self.trained = [place for place, x in zip(groups, gradients, strict=True) if x is not None]
        stored = [outputs[position] for position in self._stored]
        return [self._loss, *(x for x in gradients if x is not None), *stored, *(given[x] for x in self.tensors)]

    def run_node(self, n: Node) -> Any:
        if n.target is begin_loss:
            self._outermost = LOSS
        self.modules = list(n.meta.get("nn_module_stack", ()))
        self._labeller.switch(path_of(self.modules, self._survey.paths) or self._outermost)
        return super().run_node(n)

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if target is end_loss:
            self._loss = checked_loss(args[0])
        if target is torch.ops.higher_order.tag_activation_checkpoint:
            # The program's own memory plan decides what is kept.
            return args[0](*args[1:])
        return super().call_function(target, args, kwargs)


def checked_loss(loss: torch.Tensor | str) -> torch.Tensor:
    """What is no tensor comes as the name of its type."""
    if isinstance(loss, str) or loss.numel() != 1:
        came = f"a {loss}" if isinstance(loss, str) else f"a tensor of shape {tuple(loss.shape)}"
        raise InputError(f"loss_fn must give a tensor of one element, but it gave {came}. Take its mean or its sum.")
    if not loss.requires_grad:
        raise InputError(
            "the loss depends on none of the optimiser's parameters. Check that the optimiser was made for this "
            "model, and that its parameters require gradients."
        )
    return loss


def _example(node: Node) -> Any:
    """What Dynamo saw there."""
    return node.meta.get("example_value")


def _unwrap_numbers(capture: Capture) -> dict[int, Any]:
    """Gives the symbols among the inputs, by place. The graph then takes each float itself, and not in a tensor."""
    symbols = {number.node._expr for number in capture.floats.values()}
    for graph in _graphs_of(capture.module):
        for item in graph.find_nodes(op="call_method", target="item"):
            if isinstance(number := _example(item), torch.SymFloat) and number.node._expr in symbols:
                item.replace_all_uses_with(item.args[0])
                graph.erase_node(item)
    for place, number in capture.floats.items():
        capture.inputs[place].meta["example_value"] = number
    return {place: x for place, node in enumerate(capture.inputs) if not isinstance(x := _example(node), torch.Tensor)}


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
    return value if is_known_on_host(value, numbers) else None


def _refuse_aliases(stored: Sequence[Node], kept: Sequence[Node]) -> None:
    """The program gives copies, which would not follow later writes."""

    def storages(nodes: Sequence[Node]) -> set[int]:
        return {x.untyped_storage()._cdata for node in nodes if isinstance(x := _example(node), torch.Tensor)}

    if storages(stored) & storages(kept):
        raise CaptureError("it stores a view of a parameter or a buffer")


def _move_to_cpu(module: GraphModule) -> None:
    """The trace is on the CPU, also where the code of a model on "ocl" names that device."""

    def moved(argument: Any) -> Any:
        return "cpu" if isinstance(argument, str | torch.device) and str(argument) in ("ocl", "ocl:0") else argument

    for graph in _graphs_of(module):
        for node in graph.nodes:
            node.args, node.kwargs = map_aggregate((node.args, node.kwargs), moved)


def _lift_floats(graph: torch.fx.Graph, numbers: Mapping[int, Any]) -> list[Node]:
    """Gives a placeholder to each float that varies, that an operator takes and that the host can compute."""
    lifted: list[Node] = []
    for node in list(graph.nodes):
        value = example_of(node)
        is_operand = any(not is_size_arithmetic(user) for user in node.users)
        if isinstance(value, torch.SymFloat) and is_operand and is_known_on_host(value, numbers):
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
