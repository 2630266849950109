"""The Open Inference Protocol (KServe's V2) over HTTP, with Triton's binary tensor data extension."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from http import HTTPStatus
from typing import Annotated, Any

import numpy as np
import orjson
from msgspec import Meta, Struct, field
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tensorkiln import settings
from tensorkiln.api.model import Model
from tensorkiln.dtypes import MAX_AXES, Array
from tensorkiln.errors import InputError, SourceNeededError, UnsupportedError
from tensorkiln.runtime.artifact.program import ANY_RANK
from tensorkiln.runtime.cache.folder import CacheFolder
from tensorkiln.runtime.hooks import Instruments
from tensorkiln.runtime.io import Port, arrays_by_name, checked_outputs, unknown_name
from tensorkiln.serve import tensors
from tensorkiln.serve.batcher import Batcher, Shapes, Tensors
from tensorkiln.serve.limits import Limits, RefusalError, bad_request
from tensorkiln.serve.metrics import Metrics
from tensorkiln.serve.service import body_of, json_response, parsed, while_connected
from tensorkiln.version import __version__

HEADER_LENGTH = "Inference-Header-Content-Length"
#: A server holds one version of one model.
VERSION = "1"
#: For the sizes that vary, in the call that warms a model up. The first axis has 1.
_WARM_UP_SIZES = 16, 64

Count = Annotated[int, Meta(ge=0, lt=1 << 31)]


class InputParameters(Struct, forbid_unknown_fields=True):
    binary_data_size: Count | None = None


class OutputParameters(Struct, forbid_unknown_fields=True):
    binary_data: bool | None = None


class RequestParameters(Struct, forbid_unknown_fields=True):
    binary_data_output: bool = False


class RequestInput(Struct, forbid_unknown_fields=True):
    name: str
    shape: Annotated[list[Count], Meta(max_length=MAX_AXES)]
    datatype: str
    parameters: InputParameters = field(default_factory=InputParameters)
    data: list[Any] | None = None


class RequestOutput(Struct, forbid_unknown_fields=True):
    name: str
    parameters: OutputParameters = field(default_factory=OutputParameters)


class InferenceRequest(Struct, forbid_unknown_fields=True):
    inputs: list[RequestInput]
    outputs: list[RequestOutput] = []
    id: str | None = None
    parameters: RequestParameters = field(default_factory=RequestParameters)
    #: The extension's own example has this.
    model_name: str | None = None


class Codec:
    """From a request's body to a model's inputs, and from its outputs to the response."""

    def __init__(self, name: str, inputs: Sequence[Port], outputs: Sequence[Port]) -> None:
        self.name, self.inputs, self.outputs = name, inputs, outputs
        self._inputs = {port.name: (port, tensors.datatype_of(port)) for port in inputs}
        self._output_types = {port.name: tensors.datatype_of(port) for port in outputs}

    def decode(self, body: bytes, header_length: str | None) -> tuple[InferenceRequest, Tensors]:
        length = len(body) if header_length is None else _header_length(header_length, len(body))
        asked, rest = parsed(memoryview(body)[:length], InferenceRequest), memoryview(body)[length:]
        if asked.model_name not in (None, self.name):
            raise bad_request(f"the request names the model {asked.model_name!r}, but its URL names '{self.name}'.")
        feeds: dict[str, Array] = {}
        try:
            for given in asked.inputs:
                if given.name in feeds:
                    raise InputError(f"input '{given.name}' is given twice.")
                size = given.parameters.binary_data_size
                feeds[given.name], rest = self._array(given, None if size is None else rest[:size]), rest[size or 0 :]
            if len(rest):
                raise InputError(f"the body has {len(rest):,} bytes that belong to no input.")
            if len(dict(checked_outputs(self.outputs, [each.name for each in asked.outputs]))) < len(asked.outputs):
                raise InputError("an output is asked for twice.")
            asked.inputs = []
            return asked, arrays_by_name(self.inputs, feeds)
        except (InputError, ValueError) as error:  # NumPy refuses some shapes even if they hold nothing.
            raise bad_request(str(error)) from None

    def _array(self, given: RequestInput, binary: memoryview | None) -> Array:
        if given.name not in self._inputs:
            raise InputError(unknown_name(given.name[:200], "input", self.inputs))
        port, datatype = self._inputs[given.name]
        if given.datatype != datatype:
            raise InputError(f"input '{port.name}' has the datatype {given.datatype!r}, but must have '{datatype}'.")
        if given.data is not None and binary is None:
            return tensors.from_json(port, given.shape, given.data)
        if given.data is not None or binary is None:
            raise InputError(f"input '{port.name}' needs either 'data' or the parameter 'binary_data_size'.")
        if len(binary) != given.parameters.binary_data_size:
            raise InputError(f"the body ends within input '{port.name}'. Is the header {HEADER_LENGTH} right?")
        return tensors.from_bytes(port, given.shape, binary)

    def encode(self, asked: InferenceRequest, results: Tensors) -> Response:
        described: list[dict[str, object]] = []
        binaries = []
        for output in asked.outputs or map(RequestOutput, self._output_types):
            array, is_binary = results[output.name], output.parameters.binary_data
            described.append({"name": output.name, "datatype": self._output_types[output.name], "shape": array.shape})
            if asked.parameters.binary_data_output if is_binary is None else is_binary:
                binaries.append(tensors.to_bytes(array))
                described[-1]["parameters"] = {"binary_data_size": len(binaries[-1])}
            else:
                described[-1]["data"] = tensors.to_json(array)
        document = {"model_name": self.name, "model_version": VERSION, "outputs": described}
        head = orjson.dumps(document | ({} if asked.id is None else {"id": asked.id}), None, orjson.OPT_SERIALIZE_NUMPY)
        if not binaries:
            return Response(head, media_type="application/json")
        headers = {HEADER_LENGTH: str(len(head))}
        return Response(b"".join([head, *binaries]), headers=headers, media_type="application/octet-stream")

    def metadata(self) -> dict[str, object]:
        def describe(port: Port) -> dict[str, object]:
            shape = [size if isinstance(size, int) else -1 for size in port.shape]
            return {"name": port.name, "datatype": tensors.datatype_of(port), "shape": shape}

        ports = {"inputs": list(map(describe, self.inputs)), "outputs": list(map(describe, self.outputs))}
        return {"name": self.name, "versions": [VERSION], "platform": "tensorkiln", **ports}


class OpenInference:
    def __init__(self, codec: Codec, batcher: Batcher, summary: str = "") -> None:
        self._codec, self._batcher, self.summary = codec, batcher, summary

    @staticmethod
    def of(model: Model, name: str, limits: Limits, metrics: Metrics) -> OpenInference:
        specializer = model.specializer
        # Each new request could then cost a compile.
        if specializer.dependence:
            raise UnsupportedError(f"the model cannot be served: {specializer.dependence.explain()}")
        codec, obstacle = Codec(name, model.inputs, model.outputs), _obstacle_to_batching(model)
        _warm_up(model)

        def run(feeds: Tensors, check: Callable[[], None]) -> Tensors:
            return specializer.run(feeds, instruments=Instruments(cancel=check))

        def may_join(shapes: Shapes) -> bool:
            return not obstacle and shapes[0][0] > 0 and _sizes_agree(model.inputs, shapes)

        batching = f"are not batched, since {obstacle}" if obstacle else "that wait are batched"
        summary = f"POST /v2/models/{name}/infer. Requests {batching}."
        return OpenInference(codec, Batcher(run, limits, metrics, may_join), summary)

    def routes(self) -> list[Route]:
        prefixes = "/v2/models/{name}", "/v2/models/{name}/versions/{version}"
        return [
            *(Route(f"{prefix}/infer", self._infer, methods=["POST"]) for prefix in prefixes),
            *(Route(f"{prefix}/ready", self._model_ready) for prefix in prefixes),
            *(Route(prefix, self._model_metadata) for prefix in prefixes),
            Route("/v2", self._server_metadata),
        ]

    def describe(self, refusal: RefusalError) -> object:
        return {"error": refusal.message}

    def close(self) -> None:
        self._batcher.close()

    async def _infer(self, request: Request) -> Response:
        self._check_model(request.path_params)
        asked, feeds = self._codec.decode(body_of(request), request.headers.get(HEADER_LENGTH))
        return self._codec.encode(asked, await while_connected(request, self._batcher.submit(feeds)))

    async def _model_ready(self, request: Request) -> Response:
        self._check_model(request.path_params)
        return json_response({"name": self._codec.name, "ready": True})

    async def _model_metadata(self, request: Request) -> Response:
        self._check_model(request.path_params)
        return json_response(self._codec.metadata())

    async def _server_metadata(self, request: Request) -> Response:
        return json_response({"name": "tensorkiln", "version": __version__, "extensions": ["binary_tensor_data"]})

    def _check_model(self, path: Mapping[str, str]) -> None:
        if (path["name"], path.get("version", VERSION)) != (self._codec.name, VERSION):
            raise RefusalError(HTTPStatus.NOT_FOUND, f"the only model here is '{self._codec.name}', version {VERSION}.")


def _header_length(text: str, most: int) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 20 and int(text) <= most):
        raise bad_request(f"the header {HEADER_LENGTH} must be a count of at most the body's {most:,} bytes.")
    return int(text)


def _sizes_agree(ports: Sequence[Port], shapes: Shapes) -> bool:
    """The proof takes the first axes to be equal, and any others that have one name."""
    named: dict[int | str | None, int] = {}
    pairs = (x for port, shape in zip(ports, shapes, strict=True) for x in zip((None, *port.shape[1:]), shape))  # noqa: B905
    return all(named.setdefault(name, size) == size for name, size in pairs)


def _obstacle_to_batching(model: Model) -> str | None:
    """The proof needs the compiler and the graph, so its outcome is kept in the cache beside the artifact."""
    specializer = model.specializer
    if specializer.edges:
        return "the model has strings"
    try:
        source = specializer.source()
    except SourceNeededError:
        return "the proof that rows are independent needs the model's source"
    notes, artifact = CacheFolder(settings.cache_folder()).notes, specializer.executable.artifact.path
    subject = f"the dependence between rows in {artifact}"
    if (outcome := notes.recall(subject)) is None:
        from tensorkiln.pipeline import row_dependence

        outcome = [row_dependence(source, specializer.options)]
        if artifact:
            notes.remember(subject, outcome)
    obstacle: str | None = outcome[0]
    return obstacle


def _warm_up(model: Model) -> None:
    """Links the code, starts the threads and pages the weights in. The model may well refuse made-up inputs."""
    model.specializer.executable.runner  # noqa: B018
    for guess in _WARM_UP_SIZES:
        feeds = {}
        for port in model.inputs:
            sizes = () if port.shape == ANY_RANK else port.shape
            shape = [size if isinstance(size, int) else guess if axis else 1 for axis, size in enumerate(sizes)]
            feeds[port.name] = np.full(shape, "" if port.dtype.hasobject else 1, port.dtype)
        with suppress(InputError, MemoryError):
            model.specializer.executable.run(feeds)
            return
