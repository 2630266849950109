"""Dynamo's configuration and guards for a step, with patches where it would differ from eager PyTorch."""

from __future__ import annotations

import collections
import math
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from operator import attrgetter, call
from types import CodeType, FunctionType
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch._dynamo import convert_frame, eval_frame, symbolic_convert
from torch._dynamo.guards import CheckFunctionManager
from torch._dynamo.source import AttrSource
from torch._dynamo.utils import dynamo_timed, get_metrics_context
from torch._dynamo.variables import (
    BuiltinVariable,
    ConstantVariable,
    ConstDictVariable,
    NumpyVariable,
    TorchInGraphFunctionVariable,
    builder,
)
from torch._dynamo.variables.higher_order_ops import CheckpointHigherOrderVariable
from torch._dynamo.variables.misc import DebuggingVariable, GetAttrVariable, LoggingLoggerVariable
from torch._dynamo.variables.tensor import SymNodeVariable, TensorVariable
from torch._higher_order_ops.wrap import TagActivationCheckpoint

from tensorkiln.torch_internals.tracing import quiet_fake_tensor_log

#: Its `check` says whether autocast, the default type and the like are as they were when it was made.
GlobalStateGuard: Any = torch._C._dynamo.guards.GlobalStateGuard

_CONFIG: dict[str, Any] = {
    # What Dynamo would otherwise leave unguarded, or draw from PyTorch's generator instead of NumPy's.
    "skip_nnmodule_hook_guards": False,
    "use_numpy_random_stream": True,
    # A number is a constant until it changes, and an input from then on.
    "specialize_float": False,
    "specialize_int": False,
    "automatic_dynamic_shapes": True,
    "assume_static_by_default": True,
    "allow_rnn": True,
    "trace_autograd_ops": True,
    "reorderable_logging_functions": {print, warnings.warn},
    "record_runtime_overhead": False,
    # This keeps the tracebacks of its errors, which tell the module that was running.
    "verbose": True,
}
_GLOBAL_HOOKS = [
    getattr(torch.nn.modules.module, f"_global_{kind}_hooks")
    for kind in ("forward_pre", "forward", "backward_pre", "backward")
]


class StepGuards(CheckFunctionManager):
    """Dynamo's guards, and two that it lacks: on the traced methods of classes, and on the hooks for all modules."""

    def __init__(self, code: CodeType, output_graph: Any, traced: Collection[CodeType]) -> None:
        self._pinned: dict[int, object] = {}
        super().__init__(code, output_graph)
        self._check = self.guard_manager.root.check
        methods = [
            # A class may override a base's method with a built-in, which has no code.
            (kind if isinstance(getattr(kind, name, None), FunctionType) else base, name)
            for kind in self._pinned.values()
            if isinstance(kind, type)
            for base in kind.__mro__
            if base is not torch.nn.Module
            for name, member in vars(base).items()
            if isinstance(member, FunctionType) and member.__code__ in traced
            # A method of C may come before it in the order of resolution.
            if hasattr(getattr(kind, name), "__code__")
        ]
        self._getters = [attrgetter(f"{name}.__code__") for _, name in methods]
        self._classes = [kind for kind, _ in methods]
        self._expected = self._observe()

    @property
    def reads_deque(self) -> bool:
        """Dynamo forgets the `maxlen` of one that it did not make."""
        return id(collections.deque) in self._pinned

    def hold(self, arguments: dict[str, Any]) -> bool:
        return self._check(arguments) and self._observe() == self._expected

    def id_ref(self, obj: object, obj_str: str) -> int:
        """Keeps alive what a guard knows by `id`. Dynamo would drop the cache entry instead, and there is none here."""
        self._pinned[id(obj)] = obj
        return id(obj)

    def _observe(self) -> list[object]:
        return [*map(call, self._getters, self._classes), *map(len, _GLOBAL_HOOKS)]


def call_before_compiled_code(function: Callable[[], None]) -> None:
    """From now on, whenever a function of `torch.compile` is entered, before its guards. Dynamo has no such hook."""
    original = eval_frame._callback_from_stance

    def entering(callback: Any) -> Any:
        if callback is not None:
            function()
        return original(callback)

    eval_frame._callback_from_stance = entering


@contextmanager
def configured(*, traces_numpy: bool = True) -> Iterator[None]:
    with (
        convert_frame.compile_lock,
        get_metrics_context(),
        dynamo_timed("train_step"),
        torch._dynamo.config.patch(**_CONFIG, trace_numpy=traces_numpy),
        torch._functorch.config.patch(fake_tensor_prefer_device_type="ocl"),
        # No setting lets a global integer vary, and that is how a script counts its steps.
        mock.patch.object(builder, "is_int_specialization_case", return_value=False),
        mock.patch.object(NumpyVariable, "call_function", _call_numpy),
        mock.patch.object(ConstDictVariable, "getitem_const_raise_exception_if_absent", _look_up),
        mock.patch.object(TorchInGraphFunctionVariable, "call_function", _call_math),
        mock.patch.object(GetAttrVariable, "call_method", _call_on_module_name),
        mock.patch.object(LoggingLoggerVariable, "call_method", _call_logger),
        mock.patch.object(DebuggingVariable, "call_function", _defer),
        mock.patch.object(TensorVariable, "method_requires_grad_", _require_gradient),
        mock.patch.object(CheckpointHigherOrderVariable, "call_function", _inline_checkpoint),
        mock.patch.dict(symbolic_convert.compare_op_handlers, {"<": _compare_less}),
        quiet_fake_tensor_log(),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", module=r"torch\._dynamo")
        yield


def _call_numpy(self: Any, tx: Any, args: Any, kwargs: Any, traced: Any = NumpyVariable.call_function) -> Any:
    """Folds `np.sqrt(width)` and `np.prod(shape)`, which Dynamo would make tensors of."""
    is_pure = isinstance(self.value, np.ufunc) or self.value in (np.prod, np.sum)
    if is_pure and not kwargs and all(each.is_python_constant() for each in args):
        value = self.value(*(each.as_python_constant() for each in args))
        if isinstance(value, np.generic):
            return ConstantVariable.create(value.item())
    return traced(self, tx, args, kwargs)


def _call_math(
    self: Any, tx: Any, args: Any, kwargs: Any, usual: Any = TorchInGraphFunctionVariable.call_function
) -> Any:
    """`math.exp` would fix a number that varies, and schedules are full of it. A power does not."""
    if self.value is math.exp and len(args) == 1 and isinstance(args[0].realize(), SymNodeVariable):
        return BuiltinVariable(pow).call_function(tx, [ConstantVariable.create(math.e), *args], {})
    return usual(self, tx, args, kwargs)


def _call_on_module_name(
    self: Any, tx: Any, name: str, args: Any, kwargs: Any, usual: Any = GetAttrVariable.call_method
) -> Any:
    """peft tells quantised weights by `type(weight).__module__.startswith`."""
    if self.name == "__module__" and self.obj.is_python_constant():
        return ConstantVariable.create(self.obj.as_python_constant().__module__).call_method(tx, name, args, kwargs)
    return usual(self, tx, name, args, kwargs)


def mark_checkpoint(is_entered: bool) -> None:
    """Marks the places in the graph where an activation checkpoint begins and ends."""


def _inline_checkpoint(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """In a subgraph, Dynamo would refuse side effects, and results that are not tensors."""
    tx.output.create_node("call_function", mark_checkpoint, (True,), {})
    try:
        return args[0].call_function(tx, list(args[1:]), TagActivationCheckpoint.divide_kwargs(kwargs)[1])
    finally:
        tx.output.create_node("call_function", mark_checkpoint, (False,), {})


def _require_gradient(
    self: Any, tx: Any, requires_grad: Any = True, usual: Any = TensorVariable.method_requires_grad_
) -> Any:
    """transformers calls it on a frozen embedding's result, and PyTorch 2.11 does not trace that."""
    if self.source or not (requires_grad is True or requires_grad.as_python_constant()):
        return usual(self, tx, requires_grad)
    tx.output.create_proxy("call_method", "requires_grad_", (self.as_proxy(),), {})
    self.as_proxy().node.meta["example_value"].requires_grad_()
    self.requires_grad = True
    return self


def _compare_less(tx: Any, args: Any, kwargs: Any, usual: Any = symbolic_convert.compare_op_handlers["<"]) -> Any:
    """LayerDrop is spelled `if torch.rand([]) < rate`, and at a rate of zero that needs no values."""
    draw, rate = args[0].realize(), args[1]
    node = draw.as_proxy().node if isinstance(draw, TensorVariable) else None
    is_draw = node and node.target is torch.rand and not node.users and draw.ndim == 0
    if is_draw and rate.realize().is_python_constant() and rate.as_python_constant() <= 0:
        return ConstantVariable.create(False)
    return usual(tx, args, kwargs)


def _call_logger(
    self: Any, tx: Any, name: str, args: Any, kwargs: Any, usual: Any = LoggingLoggerVariable.call_method
) -> Any:
    """Treats a logger's message as `print` is treated."""
    if name.startswith(("debug", "info", "warning", "error")) and self.source:
        method = DebuggingVariable(getattr(self.value, name), source=AttrSource(self.source, name))
        return method.call_function(tx, args, kwargs)
    return usual(self, tx, name, args, kwargs)


def _defer(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """A message for when the graph has run. Dynamo would lose those of inlined functions, and keywords like `file`."""
    fixed = [each.realize() for each in args if not isinstance(each.realize(), SymNodeVariable)]
    # A parameter would show its updated values.
    has_input = any(isinstance(each, TensorVariable) and each.source for each in fixed)
    if kwargs.keys() - {"flush", "stacklevel"} or has_input or not self.can_reorder_logs(self.value, fixed, {}):
        raise NotImplementedError("this message cannot wait for the end of the step")
    tx.output.root_tx.debug_locals.append((self, list(args)))
    return ConstantVariable.create(None)


def _look_up(
    self: Any, tx: Any, key: Any, usual: Any = ConstDictVariable.getitem_const_raise_exception_if_absent
) -> Any:
    """Guards that a key is still missing, for code that catches the KeyError, as `Mapping.get` does."""
    if key not in self:
        self.install_dict_contains_guard(tx, [key])
    return usual(self, tx, key)
