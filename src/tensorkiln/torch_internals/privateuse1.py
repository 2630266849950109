"""PrivateUse1: PyTorch's interface for a device backend written in Python.

A tensor on the device is a plain `torch.Tensor`. Its storage has an address that nothing reads, and carries the real
memory as an attribute. So PyTorch's own code makes views and keeps track of what aliases what.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch._ops import OpOverload
from torch.autograd import forward_ad
from torch.utils import backend_registration

from tensorkiln.errors import DeviceError, UnsupportedError
from tensorkiln.torch_internals.dispatcher import call_composite

Kernels = Mapping[OpOverload, Callable[..., Any]]
Storage = TypeVar("Storage", bound="OclStorage")

NAME = "ocl"
_UNNAMED, _KEY = "privateuseone", "PrivateUse1"
_ACCELERATOR_QUERIES = {"_accelerator_getAccelerator": None, "_get_accelerator": torch.device("cpu")}
_SERIALIZATION_PRIORITY = 5

_CPU = torch.DispatchKeySet(torch.DispatchKey.CPU)
_set_on_cpu = partial(torch.ops.aten.set_.source_Storage_storage_offset._handle.redispatch_boxed, _CPU)
_addresses = itertools.count(1 << 32, 1 << 8)
#: Kernels are unregistered when their library goes.
_libraries: list[torch.library.Library] = []


def owner() -> str | None:
    """The name of the process's one PrivateUse1 backend, if it has one yet."""
    name: str = torch._C._get_privateuse1_backend_name()
    return None if name == _UNNAMED else name


def check_interface() -> None:
    needed = ("PrivateUse1Hooks", "DeviceGuard", "create_empty_tensor", "register_python_privateuseone_device_guard")
    if not all(hasattr(getattr(torch._C, "_acc", None), name) for name in needed):
        raise DeviceError(
            f"the device '{NAME}' needs PyTorch's interface for devices written in Python, which PyTorch "
            f"{torch.__version__} lacks. Install PyTorch 2.11 or later, or use train_step(..., device='opencl')."
        )


def register_name(module: ModuleType, *, displaces: bool) -> None:
    """From now on PyTorch parses the name, and calls the module's `_lazy_init` before the device's first use.

    It would also report the device as its accelerator, and so affect scripts and data loaders that never asked for it.
    Python is told what it was told before, or that there is none if this device `displaces` one.
    """
    answers = {name: none if displaces else getattr(torch._C, name)() for name, none in _ACCELERATOR_QUERIES.items()}
    backend_registration.rename_privateuse1_backend(NAME)
    torch._register_device_module(NAME, module)
    backend_registration.generate_methods_for_privateuse1_backend()
    for name, answer in answers.items():
        setattr(torch._C, name, partial(_constant, answer))
    # By this name `nn.Transformer` would choose its fast path, whose nested tensors the device lacks. The ordinary path
    # reaches the same fused kernels.
    backend_registration._privateuse1_backend_name = _UNNAMED
    torch.Generator = Generator  # type: ignore[misc]


def answer_as_accelerator() -> None:
    for name in _ACCELERATOR_QUERIES:
        setattr(torch._C, name, partial(_constant, torch.device(NAME)))
    _pin_by_copying()


class _GeneratorType(type(torch._C.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch._C.Generator)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return issubclass(subclass, torch._C.Generator)


class Generator(torch._C.Generator, metaclass=_GeneratorType):
    """Stands in for `torch.Generator`, which only C++ can extend. The device's is the CPU's, under another name."""

    def __new__(cls, device: Any = "cpu") -> Any:
        if not isinstance(device, int) and torch.device(device).type == NAME:
            return torch._C.Generator.__new__(_DeviceGenerator, "cpu")  # type: ignore[call-arg]
        return torch._C.Generator(device) if cls is Generator else super().__new__(cls, device)  # type: ignore[call-arg]


class _DeviceGenerator(torch._C.Generator):
    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return device()

    def clone_state(self) -> Any:
        return Generator(NAME).set_state(self.get_state())

    def __reduce__(self) -> Any:
        return Generator, (NAME,), *super().__reduce__()[2:]


@cache
def _pin_by_copying() -> None:
    """Python cannot give PyTorch an allocator of pinned memory, and transfers need none."""
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    library.impl("_pin_memory", lambda tensor, device=None: tensor.clone(), "CPU")


def start(kernels: Kernels, above_autograd: Kernels, fallback: Callable[..., Any]) -> None:
    torch._C._acc.register_python_privateuseone_hook(backend_registration._DummyPrivateUse1Hook())
    torch._C._acc.register_python_privateuseone_device_guard(backend_registration._DummyDeviceGuard())
    _libraries.extend([own := torch.library.Library("aten", "IMPL"), rest := torch.library.Library("_", "IMPL")])
    for overload, kernel in kernels.items():
        own.impl(overload, _hidden_from_dynamo(kernel), _KEY)
    for overload, kernel in above_autograd.items():
        own.impl(overload, _hidden_from_dynamo(kernel), f"Autograd{_KEY}")
    rest.fallback(_hidden_from_dynamo(fallback), _KEY)
    # PyTorch carries out a pending negation or conjugation by a copy, so a copy that waited for one would never end.
    for key in ("Negative", "Conjugate"):
        own.impl("_copy_from", torch.library.fallthrough_kernel, key)
    # `Module.to` then keeps each parameter's identity, as optimisers and tied weights need.
    own.impl("_has_compatible_shallow_copy_type", _are_dense, _KEY)
    _pin_by_copying()
    printing = sys.modules["torch._tensor_str"]
    printing._tensor_str = partial(_hidden_from_dynamo(_print_from_host), printing._tensor_str)  # type: ignore[attr-defined]


def register_composites(kernels: Kernels) -> None:
    """Kernels in place of PyTorch's composite ones, above autograd. Tracing and transforms still get the pieces."""
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    below_autograd = torch._C._dispatch_keyset_full_after(torch.DispatchKey.ADInplaceOrView)
    is_plain: dict[int, bool] = {}

    @_hidden_from_dynamo
    def choose(overload: OpOverload, kernel: Callable[..., Any], keys: Any, /, *positional: Any, **named: Any) -> Any:
        if (bits := keys.raw_repr()) not in is_plain:
            is_plain[bits] = (keys & below_autograd).highestPriorityTypeId() == torch.DispatchKey.PrivateUse1
        if is_plain[bits] and forward_ad._current_level < 0:
            return kernel(*positional, **named)
        return call_composite(overload, *positional, **named)

    for overload, kernel in kernels.items():
        for key in (f"Autograd{_KEY}", _KEY):
            library.impl(overload, partial(choose, overload, kernel), key, with_keyset=True)


def register_autocast(kernel_for: Callable[[OpOverload], Callable[..., Any]]) -> None:
    """For the operators that autocast covers on "xpu". Each kernel is called with autocast turned off."""
    key = f"Autocast{_KEY}"
    keys = torch.DispatchKeySet(getattr(torch.DispatchKey, key))

    @_hidden_from_dynamo
    def excluding(kernel: Callable[..., Any], /, *positional: Any, **named: Any) -> Any:
        with torch._C._ExcludeDispatchKeyGuard(keys):
            return kernel(*positional, **named)

    _libraries.extend([own := torch.library.Library("aten", "IMPL"), rest := torch.library.Library("_", "IMPL")])
    rest.fallback(torch.library.fallthrough_kernel, key)
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("AutocastXPU"):
        if name.startswith("aten::"):
            packet, _, overload_name = name.removeprefix("aten::").partition(".")
            overload = getattr(getattr(torch.ops.aten, packet), overload_name or "default")
            own.impl(overload, partial(excluding, kernel_for(overload)), key)


def register_serialization(restore: Callable[[torch.UntypedStorage], torch.UntypedStorage]) -> None:
    """Tensors are saved as the CPU's, so that a checkpoint opens in any process. `map_location` may name the device."""
    torch.serialization.register_package(
        _SERIALIZATION_PRIORITY,
        lambda storage: "cpu" if storage.device.type == NAME else None,
        lambda storage, location: restore(storage) if location.partition(":")[0] == NAME else None,  # type: ignore[arg-type]
    )


class OclStorage(torch.UntypedStorage):
    memory: Any

    def clone(self) -> OclStorage:
        """For `copy.deepcopy`, since PyTorch has no allocator for the device."""
        return storage_of(torch.empty(0, dtype=torch.uint8, device=device()).set_(self).clone())

    def _write_file(self, *arguments: Any) -> None:
        """For `pickle`, which would read from the address."""
        self.cpu()._write_file(*arguments)  # type: ignore[no-untyped-call]


def new_storage(kind: type[Storage], nbytes: int) -> Storage:
    storage: Any = torch._C._construct_storage_from_data_pointer(next(_addresses), device(), nbytes)
    storage.__class__ = kind
    return storage  # type: ignore[no-any-return]


def grown(storage: OclStorage, larger: OclStorage, tensor: torch.Tensor) -> OclStorage:
    """The storage with the other's memory and size, so that its aliases follow. It grows for the sake of `tensor`."""
    if not hasattr(storage, "_swap_data_ptr_"):
        # The storage's Python object counts as a use too.
        if torch._C._storage_Use_Count(storage._cdata) > 1 + (storage_of(tensor) is storage):
            raise UnsupportedError(
                f"PyTorch {torch.__version__} cannot grow a tensor on 'ocl' that shares its memory with another. "
                "Clone it first, or upgrade PyTorch."
            )
        return larger
    storage.memory = larger.memory
    # Of two storages that swap, one must be empty.
    storage._swap_data_ptr_(new_storage(OclStorage, 0))
    storage._swap_data_ptr_(larger)
    return storage


def storage_of(tensor: torch.Tensor) -> OclStorage:
    return tensor.untyped_storage()  # type: ignore[return-value]


def new_tensor(storage: OclStorage, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]) -> torch.Tensor:
    # Autograd counts the devices at its first backward pass, and has no thread for one that comes later. This setting
    # belongs to the calling thread, and the end of an `inference_mode` block puts the old one back.
    torch._C._set_multithreading_enabled(False)
    return _set_on_cpu(torch._C._acc.create_empty_tensor((0,), dtype), storage, 0, shape, strides)  # type: ignore[no-any-return]


def alias_of(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory and strides, with no history, and no negation or conjugation pending."""
    alias = torch._C._acc.create_empty_tensor((0,), tensor.dtype)
    return set_storage(alias, tensor.untyped_storage(), int(tensor.storage_offset()), tensor.shape, tensor.stride())


def set_storage(
    tensor: torch.Tensor, storage: torch.UntypedStorage, offset: int, shape: Sequence[int], strides: Sequence[int]
) -> torch.Tensor:
    """The storage must be large enough."""
    return _set_on_cpu(tensor, storage, offset, shape, strides)  # type: ignore[no-any-return]


def as_on_cpu(overload: OpOverload) -> Callable[..., Any]:
    """The CPU's kernel, for an operator that touches no data."""
    return partial(overload._handle.redispatch_boxed, _CPU)


@cache
def device() -> torch.device:
    return torch.device(NAME, 0)


def _hidden_from_dynamo(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """After a graph break, Dynamo would compile the frames of a kernel and of all that it calls."""
    frames = torch._C._dynamo.eval_frame
    if code := getattr(getattr(kernel, "func", kernel), "__code__", None):
        frames.set_code_exec_strategy(code, frames._FrameExecStrategy(*[frames._FrameAction.SKIP] * 2))
    return kernel


def _constant(answer: Any, *_: Any) -> Any:
    return answer


def _are_dense(*tensors: torch.Tensor) -> bool:
    return all(x.layout is torch.strided and x.device.type in ("cpu", "cuda", NAME) for x in tensors)


def _print_from_host(original: Callable[..., str], tensor: torch.Tensor, *rest: Any) -> str:
    return original(tensor.cpu() if tensor.device.type == NAME else tensor, *rest)
