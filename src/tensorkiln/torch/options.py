"""The `options` of `torch.compile`, which also say how steps and eager operators are compiled."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from tensorkiln.api.compile import compile_source
from tensorkiln.api.model import Model
from tensorkiln.api.options import check_device, checked_config, checked_options
from tensorkiln.errors import DeviceError, InputError
from tensorkiln.frontends.source import Source
from tensorkiln.frontends.torch.frontend import TracedNetwork
from tensorkiln.graph import Network
from tensorkiln.options import CompileOptions, RuntimeConfig
from tensorkiln.runtime.io import listed

_DEFAULTS = {"device": None, "precision": None, "threads": None, "target": None, "cache": True, "freeze": False}
_SHAPE_OPTIONS = ("shapes", "example_inputs", "dynamic_shapes")


@dataclass(frozen=True)
class BackendOptions:
    compile_options: CompileOptions
    config: RuntimeConfig
    freeze: bool

    @staticmethod
    def checked(given: Mapping[str, Any], *, is_on_ocl: bool = False) -> BackendOptions:
        for name, value in given.items():
            if name in _SHAPE_OPTIONS and value is not None:
                raise InputError(
                    f"the option {name!r} is for `kiln.compile`. Under torch.compile the calls give the sizes, and "
                    "`dynamic=True` or `torch._dynamo.mark_dynamic` lets them vary."
                )
            if name not in (*_DEFAULTS, *_SHAPE_OPTIONS):
                raise InputError(f"there is no option {name!r}. The options are {listed(_DEFAULTS)}.")
            if isinstance(_DEFAULTS.get(name), bool) and not isinstance(value, bool):
                raise InputError(f"the option {name!r} must be True or False, but it is {value!r}.")
        chosen: dict[str, Any] = {**_DEFAULTS, **given}
        device = _device_named(chosen["device"], is_on_ocl)
        threads = torch.get_num_threads() if chosen["threads"] is None else chosen["threads"]
        config = checked_config(device, threads, chosen["cache"])
        options = checked_options(config, target=chosen["target"], precision=chosen["precision"])
        if is_on_ocl and config.device != (own := check_device("opencl")):
            raise DeviceError(
                f"the tensors are on 'ocl', which is {own}, but the device is {device!r}. Leave the device out, or "
                "move the tensors to the CPU."
            )
        return BackendOptions(options, config, chosen["freeze"])

    def compile(self, network: Network, retrace: Callable[[], Network]) -> Model:
        """The compiler consumes the network, so `trace` and the fp16 fallback need a way to trace it again."""
        return compile_source(Source(TracedNetwork(network, retrace)), self.compile_options, self.config)


def _device_named(given: object, is_on_ocl: bool) -> object:
    name = str(given) if isinstance(given, torch.device) else given
    if name is None:
        return "opencl" if is_on_ocl else "cpu"
    return "opencl" if name in ("ocl", "ocl:0") else name
