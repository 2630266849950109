"""No attribute or input of a node is passed over in silence, and no length or position out of range."""

import copy

import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn
from onnx import defs, helper

import tensorkiln as kiln
from tensorkiln.errors import NeedsValues
from tensorkiln.frontends.onnx.reader import read
from tensorkiln.frontends.onnx.registry import converters
from tensorkiln.options import CompileOptions
from tests.frontends.onnx.node_suite import as_value, cases
from tests.frontends.onnx.spelling import assert_agrees, build, floats, normal, one_node

X, IMAGE = normal(2, 4), normal(2, 3, 4, 4)


def is_one_node_on_tensors(graph):
    return len(graph.node) == 1 and all(port.type.HasField("tensor_type") for port in (*graph.input, *graph.output))


def one_case_of_each_operator():
    singles = (case for case in cases().values() if is_one_node_on_tensors(case.model.graph))
    by_operator = {(case.model.graph.node[0].domain, case.model.graph.node[0].op_type): case for case in singles}
    return [pytest.param(case, id=key[1]) for key, case in by_operator.items() if key in converters()]


def refusal(model, inputs):
    feeds = {declared.name: as_value(value) for declared, value in zip(model.graph.input, inputs, strict=False)}
    fixed = {}
    while True:
        try:
            read(model, CompileOptions(fixed_values=fixed))
        except NeedsValues as need:
            fixed |= {name: feeds[name] for name in need.names}
        except kiln.UnsupportedError as error:
            return str(error)
        else:
            return ""


@pytest.mark.parametrize("case", one_case_of_each_operator())
def test_a_schemas_defaults_are_accepted_and_an_unknown_attribute_is_not(case):
    model, (inputs, _) = copy.deepcopy(case.model), case.data_sets[0]
    (node,) = model.graph.node
    opset = next(entry.version for entry in model.opset_import if entry.domain == node.domain)
    given = {attribute.name for attribute in node.attribute}
    defaults = (each.default_value for each in defs.get_schema(node.op_type, opset, node.domain).attributes.values())
    before = refusal(model, inputs)
    node.attribute.extend(default for default in defaults if default.name and default.name not in given)
    assert refusal(model, inputs) == before
    node.attribute.append(helper.make_attribute("novel", 1))
    assert before or "sets 'novel', which would be ignored" in refusal(model, inputs)


IGNORED = {
    "an attribute of another opset": (one_node("Add", [X, X[0]], axis=0), "sets 'axis'"),
    "an attribute beside its input": (one_node("ReduceSum", [X, [0]], constant=[1], axes=[1]), "sets 'axes'"),
    "an operator with a definition": (one_node("SwiGLU", [X, X], opset=29, novel=1), "sets 'novel'"),
    "an input": (
        one_node(
            "EmbedLayerNormalization",
            [np.int32([[1, 0]]), np.int32([[0, 1]]), X, X, None, X[0], X[1]],
            domain="com.microsoft",
        ),
        r"has an input number 1 \(segments\)",
    ),
}


@pytest.mark.parametrize("name", IGNORED)
def test_what_would_be_ignored_is_refused(name):
    (model, _), message = IGNORED[name]
    with pytest.raises(kiln.UnsupportedError, match=f"Node 'node' .* {message}, which would be ignored"):
        build(model)


def test_attributes_that_the_standard_leaves_to_tools_are_accepted():
    assert_agrees(*one_node("Relu", [X], __note=1))


@pytest.mark.parametrize("flags", [{"across_channels": 1}, {"normalize_variance": 0}])
def test_the_old_flags_of_mean_variance_normalization(flags):
    assert_agrees(*one_node("MeanVarianceNormalization", [IMAGE], opset=8, **flags))


def test_a_float8_zero_point_counts():
    scale, zero = floats(2), np.array(1, float8_e4m3fn)
    levels = build(one_node("QuantizeLinear", [floats([4, 6]), scale, zero], constant=[1, 2])[0])(floats([4, 6]))
    assert levels.tolist() == [3, 4]
    assert build(one_node("DequantizeLinear", [levels, scale, zero], constant=[1, 2])[0])(levels).tolist() == [4, 6]


HEADS, TABLE, BOX = normal(1, 1, 2, 4), normal(5, 2), floats([[0, 0, 2, 2]])
#: The node, the input that is checked, and its range.
RANGES = {
    "Attention": (one_node("Attention", [HEADS, HEADS, HEADS, None, None, None, [1]], opset=24), "x6", 0, 2),
    "RotaryEmbedding": (one_node("RotaryEmbedding", [HEADS, TABLE, TABLE, [[0, 1]]], opset=23), "x3", 0, 4),
    "TensorScatter": (one_node("TensorScatter", [normal(1, 5, 2), normal(1, 2, 2), [0]], opset=24), "x2", 0, 3),
    "ReverseSequence": (one_node("ReverseSequence", [X, [1, 1, 1, 1]]), "x1", 0, 2),
    "RoiAlign": (one_node("RoiAlign", [IMAGE, BOX, [0]]), "x2", 0, 1),
    "MaxUnpool": (one_node("MaxUnpool", [floats([[[1]]]), [[[0]]]], kernel_shape=[2]), "x1", 0, 1),
    "NegativeLogLikelihoodLoss": (one_node("NegativeLogLikelihoodLoss", [X, [0, 0]]), "x1", 0, 3),
}


@pytest.mark.parametrize("name", RANGES)
def test_lengths_and_positions_do_not_count_from_the_end(name):
    (proto, feeds), checked, lowest, highest = RANGES[name]
    model = build(proto)
    for value in (lowest - 1, highest + 1):
        with pytest.raises(kiln.InputError, match=f"Node 'node' needs .* from {lowest} to {highest}, but got {value}"):
            model.run(feeds | {checked: np.full_like(feeds[checked], value)})
    for value in (lowest, highest):
        model.run(feeds | {checked: np.full_like(feeds[checked], value)})
