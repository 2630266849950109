"""The `options` of `torch.compile`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from tensorkiln.api.feeds import listed
from tensorkiln.api.options import Request, check_device, checked_threads
from tensorkiln.errors import InputError

_DEFAULTS = {"device": "cpu", "precision": None, "threads": None, "target": None, "cache": True, "freeze": False}
_ABOUT_SIZES = ("shapes", "example_inputs", "dynamic_shapes")


@dataclass(frozen=True)
class Options:
    request: Request
    threads: int
    cache: bool
    freeze: bool

    @staticmethod
    def checked(given: Mapping[str, Any]) -> Options:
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
        check_device(chosen["device"])
        request = Request.checked(target=chosen["target"], precision=chosen["precision"])
        threads = checked_threads(chosen["threads"]) or torch.get_num_threads()
        return Options(request, threads, chosen["cache"], chosen["freeze"])
