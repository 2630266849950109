"""Tensorkiln behind the standard `onnx.backend` interface: `prepare`, `run_model`, `run_node`, `supports_device`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from tensorkiln.api.compile import compile
from tensorkiln.api.model import Model
from tensorkiln.api.options import check_device
from tensorkiln.errors import DeviceError, InputError
from tensorkiln.targets.gpus import is_opencl

__all__ = ["Backend", "PreparedModel", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class PreparedModel(base.BackendRep):
    def __init__(self, model: Model) -> None:
        self.model = model

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes a dict, a list in the model's order, or one array. The outputs can be indexed by place or name."""
        if not isinstance(inputs, Mapping):
            values = inputs if isinstance(inputs, list | tuple) else [inputs]
            names = [declared.name for declared in self.model.inputs]
            if len(values) != len(names):
                raise InputError(f"the model takes {len(names)} inputs, {names}, but got {len(values)}.")
            inputs = dict(zip(names, values, strict=True))
        outputs, names = self.model.run(inputs), [declared.name for declared in self.model.outputs]
        return base.namedtupledict("Outputs", names)(*(outputs[name] for name in names))


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        """It is "CPU", or "OPENCL" and "OPENCL:N" where there is such a device."""
        try:
            check_device(_name(device))
        except DeviceError:
            return False
        return True

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        """The keywords are those of `tensorkiln.compile`."""
        # ONNX's test runner hands a case's tolerances to the backend as well.
        keywords = {key: kwargs[key] for key in kwargs.keys() - {"rtol", "atol"}}
        return PreparedModel(compile(model, device=_name(device), **keywords))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """`opset_version=` chooses the opset, which is otherwise the newest."""
        names = list(filter(None, node.input))
        if len(inputs) != len(names):
            raise InputError(f"the node takes {len(names)} inputs, {names}, but got {len(inputs)}.")
        feeds = {name: np.asarray(value) for name, value in zip(names, inputs, strict=True)}
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in feeds.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in filter(None, node.output)]
        opset = helper.make_opsetid(node.domain, kwargs.pop("opset_version", onnx.defs.onnx_opset_version()))
        model = helper.make_model(helper.make_graph([node], node.op_type, declared, outputs), opset_imports=[opset])
        return cls.prepare(model, device, **kwargs).run(feeds)


def _name(device: str) -> str:
    """A name that is none of ours stays as it was given, for the error to show."""
    return "cpu" if device.upper() in ("CPU", "CPU:0") else device.lower() if is_opencl(device.lower()) else device


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
