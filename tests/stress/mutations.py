"""Seeded damage, to bytes and to the structure of an ONNX model."""

import contextlib

import numpy as np
import onnx
from onnx import AttributeProto, numpy_helper

INTEGERS = (0, 0, 1, 1, -1, -1, 2, -2, 3, 5, 7, -9, 65, 2**31 - 1, -(2**31), 2**40, 2**63 - 1, -(2**63))
FLOATS = (0.0, -1.0, 0.3, 1e-40, 3e38, np.inf, -np.inf, np.nan)


def damaged_bytes(content, rng):
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 1, 2, 8])):
        size = len(content)
        # Headers and indexes lie at the ends.
        start = rng.choice([rng.randint(0, size), rng.randint(0, min(size, 64)), size - rng.randint(0, min(size, 200))])
        length, other = rng.choice([1, 1, 2, 8, 100]), rng.randint(0, size)
        span, new = rng.choice(
            [
                (1, bytes(byte ^ 1 << rng.randrange(8) for byte in content[start : start + 1])),
                (length, rng.randbytes(length)),
                (length, bytes([rng.choice([0, 127, 255])]) * length),
                (length, content[other : other + length]),
                (0, rng.randbytes(length)),
                (length, b""),
                (size, b""),
            ]
        )
        content[start : start + span] = new
    return bytes(content)


def damaged_model(original, rng):
    model = onnx.ModelProto()
    model.CopyFrom(original)
    for _ in range(rng.choice([1, 1, 2, 3])):
        # Not every graph has what a change needs.
        with contextlib.suppress(IndexError, ValueError, OverflowError, TypeError, NotImplementedError):
            change = rng.choice([_attribute, _attribute, _new_attribute, _weight, _weight, _input, _wiring, _opset])
            change(model, rng.choice(list(_graphs(model.graph))), rng)
    return model


def _graphs(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == AttributeProto.GRAPH:
                yield from _graphs(attribute.g)


def _list(values, choices, rng):
    match rng.choice(["set", "set", "set", "drop", "add", "clear"]):
        case "set":
            values[rng.randrange(len(values))] = rng.choice(choices)
        case "drop":
            del values[rng.randrange(len(values))]
        case "add":
            values.append(rng.choice(choices))
        case "clear":
            del values[:]


def _attribute(model, graph, rng):
    attribute = rng.choice(rng.choice(graph.node).attribute)
    if attribute.type == AttributeProto.INTS:
        _list(attribute.ints, INTEGERS, rng)
    elif attribute.type == AttributeProto.FLOATS:
        _list(attribute.floats, FLOATS, rng)
    else:
        attribute.i, attribute.f, attribute.s = rng.choice(INTEGERS), rng.choice(FLOATS), rng.choice([b"", b"\xff"])
    if rng.random() < 0.1:
        attribute.type = rng.choice(AttributeProto.AttributeType.values())


def _new_attribute(model, graph, rng):
    node = rng.choice(graph.node)
    with contextlib.suppress(onnx.defs.SchemaError):
        name, known = rng.choice(sorted(onnx.defs.get_schema(node.op_type).attributes.items()))
        integers = rng.choices(INTEGERS, k=rng.choice([1, 2, 4]))
        node.attribute.add(name=name, type=int(known.type), i=integers[0], f=rng.choice(FLOATS), ints=integers)


def _weight(model, graph, rng):
    tensor = rng.choice(graph.initializer)
    if rng.random() < 0.15:
        return _list(tensor.dims, INTEGERS, rng)
    array = numpy_helper.to_array(tensor).copy()
    if rng.random() < 0.3:
        array = rng.choice([array[None], array.ravel(), array.ravel()[1:], array.ravel()[:0], array.T])
    else:
        with np.errstate(all="ignore"):
            array.flat[rng.randrange(array.size)] = rng.choice(INTEGERS if array.dtype.kind in "iu" else FLOATS)
    return tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))


def _input(model, graph, rng):
    declared = rng.choice(graph.input).type.tensor_type
    match rng.choice(["size", "size", "dynamic", "drop", "add", "type"]):
        case "size":
            rng.choice(declared.shape.dim).dim_value = rng.choice(INTEGERS)
        case "dynamic":
            rng.choice(declared.shape.dim).dim_param = "n"
        case "drop":
            del declared.shape.dim[rng.randrange(len(declared.shape.dim))]
        case "add":
            for _ in range(rng.choice([1, 1, 2, 70])):
                declared.shape.dim.add(dim_value=1)
        case "type":
            declared.elem_type = rng.randrange(30)


def _wiring(model, graph, rng):
    node = rng.choice(graph.node)
    names = ["", "nothing", *(name for each in graph.node for name in (*each.input, *each.output))]
    _list(rng.choice([node.input, node.input, node.output]), names, rng)


def _opset(model, graph, rng):
    rng.choice(model.opset_import).version = rng.choice([rng.randrange(30), rng.choice(INTEGERS)])
