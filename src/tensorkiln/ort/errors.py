"""ONNX Runtime's exceptions. Each is also a `tensorkiln.Error`."""

# ruff: noqa: N818

from __future__ import annotations

from typing import ClassVar

from tensorkiln.errors import DeviceError, Error, InputError, ModelError, UnsupportedError


class StatusError(Error):
    """Programs look for the status in the text, so that begins as ONNX Runtime's does."""

    status: ClassVar[str]

    def __str__(self) -> str:
        return f"[ONNXRuntimeError] : {self.status} : {super().__str__()}"


class Fail(StatusError):
    status = "1 : FAIL"


class InvalidArgument(StatusError, InputError):
    status = "2 : INVALID_ARGUMENT"


class NoSuchFile(StatusError, ModelError):
    status = "3 : NO_SUCHFILE"


class NoModel(StatusError):
    status = "4 : NO_MODEL"


class EngineError(StatusError):
    status = "5 : ENGINE_ERROR"


class RuntimeException(StatusError):
    status = "6 : RUNTIME_EXCEPTION"


class InvalidProtobuf(StatusError, ModelError):
    status = "7 : INVALID_PROTOBUF"


class ModelLoaded(StatusError):
    status = "8 : MODEL_LOADED"


class NotImplemented(StatusError, UnsupportedError):
    status = "9 : NOT_IMPLEMENTED"


class InvalidGraph(StatusError, ModelError):
    status = "10 : INVALID_GRAPH"


class EPFail(StatusError, DeviceError):
    status = "11 : EP_FAIL"


class NotFound(StatusError):
    status = "14 : NOT_FOUND"


_COUNTERPARTS: dict[type[Error], type[StatusError]] = {
    InputError: InvalidArgument,
    UnsupportedError: NotImplemented,
    ModelError: InvalidGraph,
    DeviceError: EPFail,
}


def translated(error: Error) -> StatusError:
    """What ONNX Runtime raises where Tensorkiln raised this."""
    if isinstance(error, StatusError):
        return error
    return next((theirs for ours, theirs in _COUNTERPARTS.items() if isinstance(error, ours)), Fail)(str(error))
