"""A step in eager PyTorch, for Python that is not one graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module

from tensorkiln.torch.training.accumulation import Accumulator
from tensorkiln.torch.training.batches import Batch, call_with
from tensorkiln.torch.training.joint_graph import checked_loss
from tensorkiln.torch.training.optimizers import parameters_of
from tensorkiln.torch.training.state_tensors import named_tensors, refuse_hooks


def eager_step(
    model: Module,
    loss_fn: Callable[..., Any],
    optimizer: torch.optim.Optimizer,
    accumulator: Accumulator | None,
    batch: Batch,
    device: str,
) -> torch.Tensor:
    """`.grad` is preserved, and so are the buffers if the step fails."""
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
        with torch.autocast(device, enabled=False):
            loss.backward()
    except BaseException:
        for x, old in buffers:
            if x.shape == old.shape and not torch.equal(x, old):
                x.copy_(old)
        raise
    else:
        if accumulator:
            accumulator.add_gradients({x: x.grad for x in parameters if x.grad is not None})
        else:
            optimizer.step()
    finally:
        for x, gradient in earlier:
            x.grad = gradient
    return loss.detach().cpu()
