"""TFLite behind the front-end protocol: from one of a file's signatures to a network."""

from __future__ import annotations

from tensorkiln.errors import InputError, ModelError, UnsupportedError
from tensorkiln.frontends.operands import NODE_PREFIX
from tensorkiln.frontends.ports import DeclaredInput, input_signatures, output_signature, own_label
from tensorkiln.frontends.source import Frontend, Imported
from tensorkiln.frontends.tflite.file import DamagedFileError, Declaration, EntryPoint, ModelFile
from tensorkiln.frontends.tflite.scopes import ImportState, Scope, check_supported
from tensorkiln.frontends.tflite.tensors import is_quantized, to_codes, to_real
from tensorkiln.graph import Graph, Network, Tensor, building
from tensorkiln.options import CompileOptions
from tensorkiln.runtime.files.sources import SourceFiles

_DEFAULT_SIGNATURE = "serving_default"


class TfliteFrontend(Frontend):
    has_signatures = True

    def __init__(self, model: SourceFiles | bytes) -> None:
        self.model = model

    def read(self, options: CompileOptions) -> Imported:
        file = self._open()
        try:
            return _translate(file, file.entry_point(_chosen(options.signature, file)), options)
        except (ModelError, UnsupportedError) as error:
            if isinstance(error, DamagedFileError) or str(error).startswith((NODE_PREFIX, "input '")):
                raise
            raise type(error)(f"{file.what} {str(error).rstrip('.')}.") from None

    def _open(self) -> ModelFile:
        if isinstance(files := self.model, bytes):
            return ModelFile(files, "the model given as bytes")
        try:
            return ModelFile(files.read(files.path), f"'{files.path}'")
        except OSError as error:
            raise ModelError(f"cannot read '{files.path}': {error.strerror}.") from None


def _chosen(signature: str | None, file: ModelFile) -> str | None:
    """By default the serving one, or else the first. Old files have none."""
    if signature is None:
        return _DEFAULT_SIGNATURE if _DEFAULT_SIGNATURE in file.signatures else next(iter(file.signatures), None)
    if signature not in file.signatures:
        listed = ", ".join(map(repr, file.signatures)) or "none"
        raise InputError(f"signature is {signature!r}, but those of {file.what} are {listed}.")
    return signature


def _translate(file: ModelFile, entry: EntryPoint, options: CompileOptions) -> Imported:
    """Quantised inputs and outputs are codes, as the interpreter has them."""
    subgraph = entry.subgraph
    check_supported(subgraph)
    inputs = input_signatures([_declared(*port) for port in entry.inputs], options)
    graph = Graph(Tensor(signature.type, name=signature.name) for signature in inputs)
    state = ImportState(file, graph)
    values = []
    for x, declared in zip(graph.inputs, subgraph.inputs, strict=True):
        with building(graph, (declared.name,)):
            values.append(to_real(x, declared, subgraph.tensors))
    with building(graph):
        results = Scope(state, subgraph).run(values)
    codes = []
    for result, declared in zip(results, subgraph.outputs, strict=True):
        if not isinstance(result, Tensor):
            raise UnsupportedError(f"has the output '{declared.name}' of type {declared.type_name}")
        with building(graph, result.node.origins if result.node else ()):
            codes.append(to_codes(result, declared))
    graph.outputs = codes
    graph.tidy()
    outputs = [output_signature(name, x) for (name, _), x in zip(entry.outputs, codes, strict=True)]
    return Imported(Network(graph, inputs, outputs, _quantization_of(entry)), state.tensors)


def _declared(name: str, tensor: Declaration) -> DeclaredInput:
    labels = tuple(own_label(name, axis) if size is None else size for axis, size in enumerate(tensor.shape))
    return DeclaredInput(name, tensor.dtype, labels)


def _quantization_of(entry: EntryPoint) -> dict[str, str]:
    """Metadata, from which callers learn what the codes of a port stand for."""
    metadata = {}
    for name, tensor in (*entry.inputs, *entry.outputs):
        if is_quantized(tensor) and not tensor.quantization.detailsType:
            for key, values in (("scale", tensor.quantization.scale), ("zero_point", tensor.quantization.zeroPoint)):
                metadata[f"{name}.{key}"] = "0" if values is None else ",".join(map(str, values.tolist()))
    return metadata
