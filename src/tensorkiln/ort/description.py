"""What a session says about its model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tensorkiln.ort.values import tensor_type_name

if TYPE_CHECKING:
    from tensorkiln.api.feeds import Port
    from tensorkiln.ort.sources import ModelFile


@dataclass(frozen=True)
class NodeArg:
    name: str
    #: As in "tensor(float)" or "seq(tensor(int64))".
    type: str
    #: A size that varies is given by its name, or is None if it has none.
    shape: list[int | str | None]

    @staticmethod
    def of(port: Port) -> NodeArg:
        type = tensor_type_name(port.dtype)
        type = f"seq({type})" if port.is_sequence else type
        shape = [None if size == f"{port.name}[{axis}]" else size for axis, size in enumerate(port.shape)]
        return NodeArg(port.name, f"optional({type})" if port.is_optional else type, [] if port.is_sequence else shape)


class ModelMetadata:
    """Programs mostly want `custom_metadata_map`. Only the other fields need the model's file to be read."""

    def __init__(self, custom_metadata_map: dict[str, str], file: ModelFile) -> None:
        self.custom_metadata_map = custom_metadata_map
        self._file = file

    @property
    def producer_name(self) -> str:
        return str(self._file.outline.producer_name)

    @property
    def domain(self) -> str:
        return str(self._file.outline.domain)

    @property
    def description(self) -> str:
        return str(self._file.outline.doc_string)

    @property
    def graph_name(self) -> str:
        return str(self._file.outline.graph.name)

    @property
    def graph_description(self) -> str:
        return str(self._file.outline.graph.doc_string)

    @property
    def version(self) -> int:
        outline = self._file.outline
        return int(outline.model_version) if outline.HasField("model_version") else 2**63 - 1
