"""Small TFLite files, written through the schema, and LiteRT's results for them."""

import flatbuffers
import numpy as np
import pytest

import tensorkiln as kiln
from tensorkiln.dtypes import DType

schema = pytest.importorskip("ai_edge_litert.schema_py_generated")
litert = pytest.importorskip("ai_edge_litert.interpreter")

SAME, VALID = 0, 1
RELU, RELU_N1_TO_1, RELU6, TANH = 1, 2, 3, 4


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def codes(*shape, dtype="int8", seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng([seed, *shape]).integers(limits.min + 1, limits.max, shape, dtype, endpoint=True)


def ints(*numbers):
    return np.array(numbers, np.int32)


def options(family, **fields):
    table = getattr(schema, f"{family}OptionsT")()
    assert fields.keys() <= vars(table).keys()
    vars(table).update(fields)
    return table


class Subgraph:
    """Tensors are known by their indices. `quantized` is a scale, a zero point and, if they are vectors, an axis."""

    def __init__(self, model):
        self.model, self.index = model, len(model.subgraphs)
        self.table = schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[])
        model.subgraphs.append(self.table)

    def tensor(self, dtype="float32", shape=(), quantized=None, name=None, **fields):
        name = name or f"t{self.index}_{len(self.table.tensors)}"
        kind = getattr(schema.TensorType, str(dtype).upper())
        table = schema.TensorT([max(size, 1) if size < 0 else size for size in shape], kind, name=name, **fields)
        table.shapeSignature = list(shape) if -1 in shape else None
        if quantized:
            scale, zero, *axis = quantized
            scale, zero = np.broadcast_arrays(np.array(scale, np.float32, ndmin=1), np.array(zero, np.int64))
            table.quantization = schema.QuantizationParametersT(scale=scale.copy(), zeroPoint=zero.copy())
            table.quantization.quantizedDimension = axis[0] if axis else 0
        self.table.tensors.append(table)
        return len(self.table.tensors) - 1

    def input(self, dtype="float32", shape=(), quantized=None, name=None):
        self.table.inputs.append(self.tensor(dtype, shape, quantized, name or f"x{len(self.table.inputs)}"))
        return self.table.inputs[-1]

    def constant(self, array, quantized=None, shape=None, **fields):
        array = np.asarray(array)
        data, bits = array.ravel().view(np.uint8), DType.of(array.dtype).bits
        if array.dtype != bool and bits < 8:
            data = np.packbits(np.unpackbits(data[:, None], axis=1, count=bits, bitorder="little"), bitorder="little")
        self.model.buffers.append(schema.BufferT(data))
        return self.tensor(array.dtype, shape or array.shape, quantized, buffer=len(self.model.buffers) - 1, **fields)

    def add(self, type, inputs, table=None, outputs=("float32",), quantized=None, name=None):
        """An input that is no index is a constant. An output that is no index is the type of a new tensor."""
        inputs = [-1 if x is None else x if isinstance(x, int) else self.constant(x) for x in inputs]
        outputs = [y if isinstance(y, int) else self.tensor(y, (), quantized, name) for y in outputs]
        number = getattr(schema.BuiltinOperator, type, schema.BuiltinOperator.CUSTOM)
        custom = type if number == schema.BuiltinOperator.CUSTOM else None
        self.model.operatorCodes.append(
            schema.OperatorCodeT(min(number, 127), custom, 1 + (type == "BROADCAST_TO"), number)
        )
        operator = schema.OperatorT(len(self.model.operatorCodes) - 1, inputs, outputs)
        family = table.__class__.__name__.removesuffix("T")
        if isinstance(table, bytes):
            operator.customOptions = np.frombuffer(table, np.uint8)
        elif hasattr(schema.BuiltinOptions, family):
            operator.builtinOptionsType, operator.builtinOptions = getattr(schema.BuiltinOptions, family), table
        elif table:
            operator.builtinOptions2Type, operator.builtinOptions2 = getattr(schema.BuiltinOptions2, family), table
        self.table.operators.append(operator)
        return outputs[0] if len(outputs) == 1 else outputs

    def gives(self, *outputs):
        self.table.outputs += outputs
        return self

    def signed(self, key, inputs, outputs):
        """Adds a signature with these names."""
        maps = (
            [schema.TensorMapT(name, index) for name, index in sorted(zip(names, indices, strict=True))]
            for names, indices in ((inputs, self.table.inputs), (outputs, self.table.outputs))
        )
        self.model.signatureDefs.append(schema.SignatureDefT(*maps, key, self.index))

    def another(self):
        return Subgraph(self.model)

    def file(self):
        return packed(self.model)


def new_model():
    """Its first subgraph."""
    return Subgraph(schema.ModelT(3, [], [], buffers=[schema.BufferT()], signatureDefs=[]))


def packed(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def by_litert(file, *inputs):
    """On the interpreter's own kernels, since XNNPACK takes only some forms of an operator."""
    resolver = litert.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = litert.Interpreter(model_content=file, experimental_op_resolver_type=resolver)
    return invoked(interpreter, inputs)


def invoked(interpreter, inputs):
    places = [port["index"] for port in interpreter.get_input_details()]
    for place, x in zip(places, inputs, strict=True):
        interpreter.resize_tensor_input(place, x.shape)
    interpreter.allocate_tensors()
    for place, x in zip(places, inputs, strict=True):
        interpreter.set_tensor(place, x)
    interpreter.invoke()
    return [interpreter.get_tensor(port["index"]) for port in interpreter.get_output_details()]


def by_tensorkiln(model, *inputs):
    return list(model.run({port.name: x for port, x in zip(model.inputs, inputs, strict=True)}).values())


def assert_agrees(file, *calls, atol=1e-5, reference=by_litert):
    """Each call is a list of inputs."""
    model = kiln.compile(file)
    for inputs in calls:
        for ours, theirs in zip(by_tensorkiln(model, *inputs), reference(file, *inputs), strict=True):
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
            np.testing.assert_allclose(ours.astype(float), theirs.astype(float), rtol=1e-5, atol=atol)
    return model
