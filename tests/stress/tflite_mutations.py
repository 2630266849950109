"""Seeded damage to the structure of a TFLite model."""

import contextlib

import numpy as np

from tests.frontends.tflite.writer import packed, schema
from tests.stress.mutations import FLOATS, INTEGERS

_SMALL = tuple(number for number in INTEGERS if abs(number) <= 2**31)


def damaged_tflite(original, rng):
    content = original
    for _ in range(rng.choice([1, 1, 2, 3])):
        model = schema.ModelT.InitFromPackedBuf(bytearray(content))
        # Not every graph has what a change needs, and not every field can hold every number.
        with contextlib.suppress(IndexError, TypeError, OverflowError, ValueError, AttributeError):
            change = rng.choice([_option, _option, _constant, _constant, _tensor, _quantization, _wiring, _operator])
            change(model, rng.choice(model.subgraphs), rng)
            content = packed(model)
    return content


def _changed(vector, choices, rng):
    values = [] if vector is None else list(vector)
    place = rng.randint(0, len(values))
    values[place : place + rng.choice([0, 1, 1, 1])] = [rng.choice(choices)] * rng.choice([0, 1, 1, 1])
    return values


def _option(model, graph, rng):
    operator = rng.choice(graph.operators)
    table = operator.builtinOptions or operator.builtinOptions2
    name, old = rng.choice(sorted(vars(table).items()))
    is_vector = old is None or isinstance(old, np.ndarray)
    setattr(
        table,
        name,
        _changed(old, _SMALL, rng) if is_vector else rng.choice(FLOATS if isinstance(old, float) else _SMALL),
    )


def _constant(model, graph, rng):
    tensor = rng.choice([each for each in graph.tensors if each.buffer])
    words = model.buffers[tensor.buffer].data.view(np.int32)
    words[rng.randrange(len(words))] = rng.choice(_SMALL)


def _tensor(model, graph, rng):
    tensor = rng.choice(graph.tensors)
    match rng.choice(["shape", "shape", "shapeSignature", "type", "buffer"]):
        case "type" | "buffer" as field:
            setattr(tensor, field, rng.randrange(24))
        case field:
            setattr(tensor, field, _changed(getattr(tensor, field), _SMALL, rng))


def _quantization(model, graph, rng):
    tensor = rng.choice(graph.tensors)
    table = tensor.quantization = tensor.quantization or schema.QuantizationParametersT()
    table.scale = _changed(table.scale, FLOATS, rng) if rng.random() < 0.6 else table.scale
    table.zeroPoint = _changed(table.zeroPoint, INTEGERS, rng) if rng.random() < 0.4 else table.zeroPoint
    table.quantizedDimension = rng.choice([table.quantizedDimension, rng.choice(_SMALL)])


def _wiring(model, graph, rng):
    owner, field = rng.choice([graph, *graph.operators]), rng.choice(["inputs", "inputs", "outputs"])
    setattr(owner, field, _changed(getattr(owner, field), range(-1, len(graph.tensors) + 1), rng))


def _operator(model, graph, rng):
    code = rng.choice(model.operatorCodes)
    code.deprecatedBuiltinCode, code.builtinCode = 0, rng.randrange(210)
