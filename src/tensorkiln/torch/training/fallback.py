"""A step in eager PyTorch, for Python that is not one graph. It keeps the promises of a compiled step."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.nn import Module

from tensorkiln.torch.training.batches import Batch, call_with
from tensorkiln.torch.training.survey import named_tensors, refuse_hooks
from tensorkiln.torch.training.tracing import checked_loss


def eager_step(
    model: Module, loss_fn: Callable[..., Any], optimizer: torch.optim.Optimizer, batch: Batch, device: str
) -> torch.Tensor:
    """`.grad` is left as it was, and so are the modules' buffers if the step fails."""
    parameters = parameters_of(optimizer)
    named = named_tensors(model, loss_fn)
    for name, tensor in named:
        refuse_hooks(name, tensor)
    buffers = [(x, x.clone()) for _, x in named if not isinstance(x, torch.nn.Parameter) and not x.requires_grad]
    earlier = [(x, x.grad) for x in {*parameters, *(x for _, x in named if x.requires_grad and x.is_leaf)}]
    try:
        for x, _ in earlier:
            x.grad = None
        with torch.enable_grad():
            inputs, targets = batch.on(device)
            loss = loss_fn(call_with(model, inputs), targets)
            loss = checked_loss(loss if isinstance(loss, torch.Tensor) else type(loss).__name__)
        with torch.autocast("cpu", enabled=False):
            loss.backward()
    except BaseException:
        for x, old in buffers:
            if x.shape == old.shape and not torch.equal(x, old):
                x.copy_(old)
        raise
    else:
        optimizer.step()
    finally:
        for x, gradient in earlier:
            x.grad = gradient
    return loss.detach().cpu()


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [x for group in optimizer.param_groups for x in group["params"]]


def depends_on(tensors: Iterable[torch.Tensor], optimizer: torch.optim.Optimizer) -> bool:
    """Whether a gradient for these would go on to one of the optimiser's parameters."""
    trained, seen = set(map(id, parameters_of(optimizer))), set()
    pending: list[Any] = [torch.autograd.graph.get_gradient_edge(x).node for x in tensors]
    while pending:
        if (function := pending.pop()) is not None and function not in seen:
            if id(getattr(function, "variable", None)) in trained:
                return True
            seen.add(function)
            pending += (earlier for earlier, _ in function.next_functions)
    return False
