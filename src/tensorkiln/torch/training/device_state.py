"""A step's state on a device, while the model's own tensors are on the CPU.

Such a tensor is *away*: its class is swapped for a subclass that sees every use of it. The first use that needs its
elements brings them back, and restores the class. The next step then sends it to the device again, with any changes.
So a step does nothing for a tensor that nobody has touched.
"""

from __future__ import annotations

import copy
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from tensorkiln.api.model import Model
from tensorkiln.dtypes import Array
from tensorkiln.frontends.torch.tensors import as_array, as_tensor
from tensorkiln.runtime.opencl import tensors
from tensorkiln.runtime.opencl.device import Device
from tensorkiln.runtime.opencl.tensors import DeviceTensor
from tensorkiln.torch.observing import execute
from tensorkiln.torch.training.survey import Kept

_WHEREABOUTS = "_tensorkiln_whereabouts"
_UNDER_DYNAMO = "train_step has these weights on its device. Calling `model.state_dict()` first brings them back."
_PROPERTIES = "shape ndim dtype device layout requires_grad grad grad_fn is_leaf is_cpu is_cuda is_sparse is_meta"
_METHODS = "size dim numel stride element_size is_contiguous is_floating_point is_complex __len__ __hash__"
#: What can be answered without the elements.
_HARMLESS = {
    *(getattr(torch.Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(torch.Tensor, name) for name in _METHODS.split()),
    torch.Tensor.grad.__set__,  # type: ignore[union-attr]
}

_moving = threading.RLock()


class _Bank:
    """The tensors on the device. It refers to none of PyTorch's, and lasts while any of those is away."""

    def __init__(self) -> None:
        self.values: list[DeviceTensor] = []
        #: Whether all of its tensors are still away, and its own.
        self.is_whole = True


class _Whereabouts:
    def __init__(self, bank: _Bank, place: int, home: Array, order: tuple[int, ...], is_ahead: bool) -> None:
        self.bank, self.place, self.order = bank, place, order
        #: The tensor's own memory, with its axes in that order, and whether the device may have newer elements.
        self.home, self.is_ahead = home, is_ahead


class DeviceState:
    """The program writes a second set of tensors, and the two sets change places once it has succeeded."""

    def __init__(self, model: Model, device: Device, written: Sequence[Kept], read: Sequence[Kept]) -> None:
        self._model, self._bank = model, _Bank()
        with _moving:
            for place, kept in enumerate((*written, *read)):
                _send(kept, device, self._bank, is_written=place < len(written))
        self._spares: list[Any] = [tensors.empty(device, x.shape, x.dtype) for x in self._bank.values[: len(written)]]
        self._spares.append(None)

    def is_current(self) -> bool:
        return self._bank.is_whole

    def inputs(self, rest: Sequence[Any]) -> list[Any]:
        return [*self._bank.values, *rest]

    def advance(self, rest: Sequence[Any]) -> torch.Tensor:
        values, spares = self._bank.values, self._spares
        *results, loss = execute(self._model, self.inputs(rest), lambda number, _: spares[number])
        count = len(results)
        spares[:count], values[:count] = values[:count], results
        return as_tensor(loss)


def _send(kept: Kept, device: Device, bank: _Bank, *, is_written: bool) -> None:
    tensor, place = kept.tensor, len(bank.values)
    earlier: _Whereabouts | None = vars(tensor).get(_WHEREABOUTS)
    if earlier and earlier.order == kept.order and (value := earlier.bank.values[earlier.place])._device is device:
        earlier.bank.is_whole = False
        whereabouts = _Whereabouts(bank, place, earlier.home, kept.order, earlier.is_ahead or is_written)
    else:
        recall(tensor)
        whereabouts = _Whereabouts(bank, place, as_array(tensor).transpose(kept.order), kept.order, is_written)
        value = tensors.upload(device, np.asarray(whereabouts.home, order="C"))
        tensor.__class__ = _away(type(tensor))
    bank.values.append(value)
    vars(tensor)[_WHEREABOUTS] = whereabouts


def recall(tensor: object) -> None:
    """Brings a tensor back if it is away. It calls nothing of PyTorch's, since it may run while that is tracing."""
    with _moving:
        if isinstance(tensor, torch.Tensor) and (whereabouts := vars(tensor).get(_WHEREABOUTS)):
            if whereabouts.is_ahead:
                whereabouts.home[...] = whereabouts.bank.values[whereabouts.place].numpy()
            whereabouts.bank.is_whole = False
            del vars(tensor)[_WHEREABOUTS]
            tensor.__class__ = type(tensor).__mro__[1]


@cache
def _away(usual: type[torch.Tensor]) -> type[torch.Tensor]:
    def used(_: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _HARMLESS:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **(kwargs or {}))
        for leaf in pytree.arg_tree_leaves(*args, **(kwargs or {})):
            recall(leaf)
        return function(*args, **(kwargs or {}))

    # These two would look at the class, or at the attributes, before they used the tensor.
    def copied(self: torch.Tensor, memo: Any) -> Any:
        recall(self)
        return copy.deepcopy(self, memo)

    def pickled(self: torch.Tensor, protocol: int) -> Any:
        recall(self)
        return self.__reduce_ex__(protocol)

    members = {
        "__torch_function__": classmethod(torch.compiler.disable(used, reason=_UNDER_DYNAMO)),
        "__deepcopy__": copied,
        "__reduce_ex__": pickled,
    }
    return type(usual.__name__, (usual,), members)
