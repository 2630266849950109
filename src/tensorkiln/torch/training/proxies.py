"""Offloading: proxies for CPU tensors whose elements are on a device, so that no reader sees stale ones.

A tensor may become a proxy only if nothing else can reach its memory. The Python object then swaps its TensorImpl for
one with no storage, whose every use comes here, from Python or through the dispatcher. The first use that needs the
elements materialises the tensor: it downloads them, and swaps back.
"""

from __future__ import annotations

import copy
import sys
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol

import torch

from tensorkiln.torch_internals import tensors
from tensorkiln.torch_internals.dispatcher import call_composite, pytree
from tensorkiln.torch_internals.dynamo_patches import call_before_compiled_code

_OFFLOAD, _OWNER = "_tensorkiln_offload", "_tensorkiln_owner"
_PROPERTIES = "shape ndim dtype device layout requires_grad grad grad_fn is_leaf is_cpu is_cuda is_sparse is_meta"
_METHODS = "size dim numel stride element_size is_contiguous is_floating_point is_complex __len__"
#: What the original can answer without its elements.
_METADATA_QUERIES = {
    *(getattr(torch.Tensor, name).__get__ for name in (*_PROPERTIES.split(), *tensors.GRADIENT_HOOKS)),
    *(getattr(torch.Tensor, name) for name in _METHODS.split()),
    torch.Tensor.grad.__set__,  # type: ignore[union-attr]
}

lock = threading.RLock()
_proxies: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
#: Its `proxy_impl` keeps alive the TensorImpl that this thread's last `other.data = proxy` read from.
_assignment = threading.local()


class DeviceCopy(Protocol):
    def download(self) -> None:
        """Brings the tensor's own memory up to date. PyTorch may be tracing, so it must call no operator."""


@dataclass
class Offload:
    #: A second Python object, which has the tensor's own TensorImpl meanwhile.
    original: torch.Tensor
    device_copy: DeviceCopy


def offload_of(tensor: object) -> Offload | None:
    return vars(tensor).get(_OFFLOAD) if isinstance(tensor, _Proxy) else None


def is_proxy(tensor: object) -> bool:
    return offload_of(tensor) is not None


def original_of(tensor: Any) -> Any:
    """Its metadata is valid, but its elements may be stale."""
    return offload.original if (offload := offload_of(tensor)) else tensor


def is_unshared(tensor: torch.Tensor, copy_on_write: Sequence[range]) -> bool:
    """Whether this Python object is the only way to the tensor's memory.

    A private mapping of a file, which is where safetensors leaves a checkpoint's weights, counts as the tensor's own.
    """
    _assignment.proxy_impl = None  # That assignment is over, and this would count as an alias.
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_inference() or not tensor.is_leaf:
        return False
    if tensors.has_gradient_hooks(tensor):
        return False
    if _references(tensor) != _references(torch.empty(1, device="cpu", requires_grad=tensor.requires_grad)):
        return False
    try:
        if not any(tensor.data_ptr() in addresses for addresses in copy_on_write):
            # This refuses memory that is not from PyTorch's allocator: NumPy's, a file's, or another process's.
            tensors.lazy_clone(tensor.detach())
        # And this refuses a tensor to which C++ code has a weak reference, as autocast's cache does.
        tensors.swap_impls(tensor, tensor)
    except RuntimeError:
        return False
    tensor.data_ptr()  # Ends the copy-on-write state. The clone is gone, so nothing is copied.
    return True


def make_proxy(tensor: torch.Tensor, device_copy: DeviceCopy) -> None:
    """Makes a proxy of a tensor that `is_unshared`."""
    _intercept()
    with torch.inference_mode(False), torch.enable_grad():
        other = _Forwarding.apply(tensor)  # type: ignore[no-untyped-call]
    tensors.forbid_data_pointer(other)
    _swap_impls(tensor, other)
    vars(tensor)[_OFFLOAD], _proxies[id(tensor)] = Offload(other, device_copy), tensor


def materialize(tensor: Any) -> Any:
    """Returns the ordinary tensor that a proxy stands for, with its elements. Anything else comes back as it is."""
    if not isinstance(tensor, _Proxy):
        return tensor
    with lock:
        tensor = vars(tensor).get(_OWNER, tensor)
        if offload := offload_of(tensor):
            offload.device_copy.download()
            _swap_impls(tensor, offload.original)
            del vars(tensor)[_OFFLOAD], _proxies[id(tensor)]
            # C++ code may still hold the proxy's TensorImpl, as a TorchScript module does. It becomes an alias.
            vars(offload.original)[_OWNER] = tensor
            with tensors.without_subclass_overrides():
                offload.original.data = tensor
    return tensor


def materialize_all() -> None:
    if _proxies:
        for tensor in list(_proxies.values()):
            materialize(tensor)


@cache
def _intercept() -> torch.library.Library:
    """Two uses of a tensor bypass `__torch_function__`: the guards of `torch.compile`, and `other.data = tensor`."""

    def is_assignable(other: torch.Tensor, tensor: torch.Tensor) -> Any:
        if offload := offload_of(tensor):
            # `set_data` goes on to read the proxy's TensorImpl, through a pointer that does not own it.
            _assignment.proxy_impl = offload.original
        materialize(tensor)
        return call_composite(check, other, tensor)

    call_before_compiled_code(materialize_all)
    # The assignment calls this operator first. Only tensors with a `__torch_dispatch__` have this key.
    check, library = torch.ops.aten._has_compatible_shallow_copy_type.default, torch.library.Library("aten", "IMPL")
    library.impl(check, is_assignable, "PythonTLSSnapshot")
    return library


def _references(tensor: torch.Tensor) -> tuple[int, ...]:
    """To its TensorImpl, its storage and that storage's Python object. Autograd's accumulator is always counted."""
    _accumulator = tensor.requires_grad and torch.autograd.graph.get_gradient_edge(tensor)
    storage = tensor.untyped_storage()
    return tensors.impl_use_count(tensor), tensors.storage_use_count(storage), sys.getrefcount(storage)


def _swap_impls(first: torch.Tensor, second: torch.Tensor) -> None:
    tensors.swap_impls(first, second)
    first.__class__, second.__class__ = type(second), type(first)


class _Forwarding(torch.autograd.Function):
    """Makes the proxy. A gradient that C++ code sends to it goes on to the original."""

    @staticmethod
    def forward(_: Any, x: torch.Tensor) -> torch.Tensor:
        kind = _ParameterProxy if isinstance(x, torch.nn.Parameter) else _Proxy
        return tensors.wrapper_like(kind, x)

    @staticmethod
    def backward(_: Any, *gradients: torch.Tensor) -> torch.Tensor:
        return gradients[0]


class _Proxy(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _METADATA_QUERIES and (offload := offload_of(args[0])):
            return function(offload.original, *args[1:], **(kwargs or {}))
        return cls.__torch_dispatch__(function, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = pytree.tree_map(materialize, (args, kwargs or {}))
        return function(*args, **kwargs)

    # These would look at the class, or at the attributes, before they used the tensor.
    def __deepcopy__(self, memo: Any) -> Any:
        return copy.deepcopy(materialize(self), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return materialize(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(materialize(self))


class _ParameterProxy(_Proxy, torch.nn.Parameter):
    def detach(self) -> torch.Tensor:
        """`Parameter(proxy)` insists that this gives the type of its argument, which by then is `Parameter`."""
        is_wrapped = sys._getframe(1).f_code is torch.nn.Parameter.__new__.__code__
        detached: torch.Tensor = materialize(self).detach()
        return torch.nn.Parameter(detached, requires_grad=False) if is_wrapped else detached
