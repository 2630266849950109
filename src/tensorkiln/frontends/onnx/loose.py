"""A model that is put together in memory. A protobuf message would need a copy of every weight, and this needs none."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from tensorkiln.dtypes import Array, DType
from tensorkiln.frontends.onnx.protos import ModelProto, TensorProto
from tensorkiln.frontends.onnx.tensors import Storage, element_type_of


@dataclass(frozen=True)
class LooseModel:
    #: The model without its initialisers.
    frame: ModelProto
    weights: Mapping[str, Array]

    def opened(self) -> tuple[ModelProto, Storage]:
        model = self._copy_of_frame()
        for name, array in self.weights.items():
            kind, place = element_type_of(DType.of(array.dtype)), TensorProto.EXTERNAL
            model.graph.initializer.add(name=name, dims=array.shape, data_type=kind, data_location=place)
        return model, Storage(loose=self.weights)

    def whole(self) -> ModelProto:
        from onnx import numpy_helper

        model = self._copy_of_frame()
        for name, array in self.weights.items():
            model.graph.initializer.append(numpy_helper.from_array(array, name))
        return model

    def _copy_of_frame(self) -> ModelProto:
        model = ModelProto()
        model.CopyFrom(self.frame)
        return model
