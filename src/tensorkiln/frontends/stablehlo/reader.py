"""The StableHLO importer's entry point: from one function of a module to a network."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tensorkiln import ops
from tensorkiln.dtypes import BOOL, FLOAT32, FLOAT64, UINT32, DType
from tensorkiln.errors import InputError, ModelError, UnsupportedError
from tensorkiln.frontends.ports import DeclaredInput, Labels, input_signatures, output_signature, own_label
from tensorkiln.frontends.source import Imported
from tensorkiln.frontends.stablehlo.exported import AbstractValue, Interface
from tensorkiln.frontends.stablehlo.module import Function, Type, type_of
from tensorkiln.frontends.stablehlo.names import distinct, fed_arguments, input_names, saved_name
from tensorkiln.frontends.stablehlo.translation import MAX_OPERATIONS, Bundle, Frame, Translation, Value, tensors_in
from tensorkiln.graph import Graph, Network, Signature, Tensor, building
from tensorkiln.ops.special.fft import Complex
from tensorkiln.options import CompileOptions
from tensorkiln.runtime.io import listed
from tensorkiln.sizes import Size

#: What the module has in place of JAX's other types: that of an element, and a further axis.
_PHYSICAL_TYPES: dict[str, tuple[DType, tuple[int, ...]]] = {
    "complex64": (FLOAT32, (2,)),
    "complex128": (FLOAT64, (2,)),
    "float0": (BOOL, ()),
    "key<fry>": (UINT32, (2,)),
    "key<rbg>": (UINT32, (4,)),
    "key<urbg>": (UINT32, (4,)),
}


def read(functions: Mapping[str, Function], interface: Interface | None, options: CompileOptions) -> Imported:
    try:
        return _read(functions, _entry(functions, options.signature), interface, options)
    except (ModelError, UnsupportedError) as error:
        if str(error).endswith("."):
            raise
        raise type(error)(f"the model {error}.") from None


def _entry(functions: Mapping[str, Function], signature: str | None) -> Function:
    public = [name for name, each in functions.items() if each.attributes.get("sym_visibility", "public") == "public"]
    if not public:
        raise ModelError("has no public function")
    name = signature or (public[0] if len(public) == 1 else "main")
    if name not in public:
        raise InputError(f"the model has no function '{name}'. Choose one of {listed(public)} with `signature`.")
    return functions[name]


def _read(
    functions: Mapping[str, Function], entry: Function, interface: Interface | None, options: CompileOptions
) -> Imported:
    translation = Translation(functions)
    if translation.inlined_size(entry.body) > MAX_OPERATIONS:
        raise UnsupportedError(f"has over {MAX_OPERATIONS:,} operations once its calls are inlined")
    fed = fed_arguments(entry, interface)
    types = {i: type for i, position in fed.items() if (type := type_of(entry.body.types[position]))}
    names = input_names(functions, entry, interface)
    declared = [_declared(name, types.get(i), interface and interface.inputs[i]) for i, name in enumerate(names)]
    inputs = input_signatures(declared, options)
    graph = Graph(Tensor(signature.type, name=signature.name) for signature in inputs)
    translation.tensors |= {x.name: x for x in graph.inputs}
    with building(graph, ("inputs",)):
        tensors = _with_shared_sizes(graph.inputs, declared)
        given = {position: _from_port(tensors[i], types[i]) for i, position in fed.items()}
        values = [given.get(i) or _implicit_argument(entry, i, interface) for i in range(len(entry.body.arguments))]
        results = Frame(translation).run(entry.body, values)
        outputs = _outputs(entry, results, interface)
    graph.outputs = [x for x, _ in outputs]
    graph.tidy()
    return Imported(Network(graph, inputs, [signature for _, signature in outputs]), translation.tensors)


def _implicit_argument(entry: Function, position: int, interface: Interface | None) -> Value:
    """A token, or which of its platforms' branches the module takes. A CPU's are preferred."""
    if (type := type_of(entry.body.types[position])) is None:
        return Bundle()
    platforms = list(interface.platforms if interface else ())
    return ops.full([size or 0 for size in type.shape], platforms.index("cpu") if "cpu" in platforms else 0, type.dtype)


def _labels(value: AbstractValue) -> Labels:
    return tuple(int(size) if size.isdecimal() else size for size in value.shape)


def _declared(name: str, type: Type | None, value: AbstractValue | None) -> DeclaredInput:
    """An input that the function does not take has no type there. A complex one has its parts along a further axis."""
    if type:
        hints = dict(enumerate(value.shape if value else ()))
        labels = (hints.get(axis, own_label(name, axis)) if n is None else n for axis, n in enumerate(type.shape))
        return DeclaredInput(name, type.dtype, (*labels, *[2] * type.is_complex))
    assert value
    try:
        dtype, parts = _PHYSICAL_TYPES.get(value.dtype) or (DType.of(value.dtype), ())
    except KeyError:
        raise UnsupportedError(f"has an input of the type {value.dtype}, which is not supported") from None
    return DeclaredInput(name, dtype, _labels(value) + parts)


def _with_shared_sizes(inputs: Sequence[Tensor], declared: Sequence[DeclaredInput]) -> list[Tensor]:
    """Unlike ONNX's names for dimensions, JAX's are a promise: two axes of one name have one size."""
    shared: dict[int | str, Size] = {}
    for x, (_, _, labels) in zip(inputs, declared, strict=True):
        for label, size in zip(labels or (), x.shape, strict=True):
            if label not in shared or isinstance(size, int):
                shared[label] = size
    try:
        shapes = ([shared[label] for label in each.labels or ()] for each in declared)
        return [ops.with_shape(x, shape) for x, shape in zip(inputs, shapes, strict=True)]
    except ModelError as error:
        raise InputError(f"shapes gives different sizes to axes of one name: the model {error}.") from None


def _from_port(x: Tensor, type: Type) -> Value:
    return Complex(ops.index_axis(x, -1, 0), ops.index_axis(x, -1, 1)) if type.is_complex else x


def _to_ports(value: Value) -> list[Tensor]:
    if isinstance(value, Bundle):
        return [x for member in value.members for x in _to_ports(member)]
    return [ops.stack(tensors_in([value]), -1)] if isinstance(value, Complex) else [value]


def _outputs(entry: Function, results: Sequence[Value], interface: Interface | None) -> list[tuple[Tensor, Signature]]:
    named = [
        (x, saved_name(entry, "res", position))
        for position, result in enumerate(results)
        if not entry.attribute("res", position, "jax.token")
        for x in _to_ports(result)
    ]
    if interface and len(interface.outputs) != len(named):
        raise ModelError(f"has {len(interface.outputs)} outputs for a function of {len(named)} results")
    names = distinct((interface and interface.output_names) or [name for _, name in named], "output")
    hints = [_labels(value) for value in interface.outputs] if interface else [()] * len(names)
    return [(x, output_signature(name, x, hint)) for (x, _), name, hint in zip(named, names, hints, strict=True)]
