"""The `options` of `torch.compile`, which also say how steps and eager operators are compiled."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from tensorkiln.api.feeds import listed
from tensorkiln.api.model import Model
from tensorkiln.api.modules import compile_network
from tensorkiln.api.options import Request, check_device, checked_threads
from tensorkiln.api.provenance import Provenance
from tensorkiln.errors import DeviceError, InputError
from tensorkiln.graph import Network

_DEFAULTS = {"device": None, "precision": None, "threads": None, "target": None, "cache": True, "freeze": False}
_ABOUT_SIZES = ("shapes", "example_inputs", "dynamic_shapes")


@dataclass(frozen=True)
class Options:
    request: Request
    threads: int
    cache: bool
    freeze: bool

    @staticmethod
    def checked(given: Mapping[str, Any], *, is_on_ocl: bool = False) -> Options:
        for name, value in given.items():
            if name in _ABOUT_SIZES and value is not None:
                raise InputError(
                    f"the option {name!r} is for `kiln.compile`. Under torch.compile the calls give the sizes, and "
                    "`dynamic=True` or `torch._dynamo.mark_dynamic` lets them vary."
                )
            if name not in (*_DEFAULTS, *_ABOUT_SIZES):
                raise InputError(f"there is no option {name!r}. The options are {listed(_DEFAULTS)}.")
            if isinstance(_DEFAULTS.get(name), bool) and not isinstance(value, bool):
                raise InputError(f"the option {name!r} must be True or False, but it is {value!r}.")
        chosen: dict[str, Any] = {**_DEFAULTS, **given}
        device = _device_named(chosen["device"], is_on_ocl)
        request = Request.checked(device=device, target=chosen["target"], precision=chosen["precision"])
        if is_on_ocl and request.device != (own := check_device("opencl")):
            raise DeviceError(
                f"the tensors are on 'ocl', which is {own}, but the device is {device!r}. Leave the device out, or "
                "move the tensors to the CPU."
            )
        threads = checked_threads(chosen["threads"]) or torch.get_num_threads()
        return Options(request, threads, chosen["cache"], chosen["freeze"])

    def compile(self, network: Network, remake: Callable[[], Network]) -> Model:
        """The network is used up, so the tracer needs a way to another."""
        provenance, new_model = Provenance(request=self.request), partial(Model, threads=self.threads)
        return compile_network(network, remake, provenance, new_model, cache=self.cache)


def _device_named(given: object, is_on_ocl: bool) -> object:
    name = str(given) if isinstance(given, torch.device) else given
    if name is None:
        return "opencl" if is_on_ocl else "cpu"
    return "opencl" if name in ("ocl", "ocl:0") else name
