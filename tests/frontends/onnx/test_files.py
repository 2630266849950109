"""Files as people really have them, and files that are not what they should be."""

import io
import pickle
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import tensorkiln as kiln
from tensorkiln import ops
from tensorkiln.frontends.onnx.reader import read
from tests.frontends.onnx.spelling import build, floats, normal, one_node, parse

WEIGHTS, X = normal(64, 64), normal(1, 64)


def layer():
    return parse("(float[n, 64] x) => (float[n, 64] y) { y = MatMul(x, w) }", w=WEIGHTS)


def assert_is_layer(source):
    np.testing.assert_allclose(build(source)(X), X @ WEIGHTS, atol=1e-4)


def save_with_weights_at(path, location, **entries):
    model = layer()
    (weights,) = model.graph.initializer
    weights.ClearField("raw_data")
    weights.data_location = TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        weights.external_data.add(key=key, value=str(value))
    path.parent.mkdir(exist_ok=True, parents=True)
    path.write_bytes(model.SerializeToString())
    return path


def zipped():
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr("data.pkl", pickle.dumps({}))
    return content.getvalue()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (layer().SerializeToString()[:5000], "is cut off: it has 5,000 bytes"),
        (layer().SerializeToString()[:2], "holds no graph"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html></html>", "HTML"),
        (zipped(), "zip archive"),
        (pickle.dumps({"weight": [1.0]}), "pickle"),
        (b'\x08\0\0\0\0\0\0\0{"a":{}}', "safetensors"),
        (b"just some words", "not an ONNX model"),
        (numpy_helper.from_array(WEIGHTS).SerializeToString(), "not an ONNX model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_model_is_named_for_what_it_is(content, cause, tmp_path):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(kiln.ModelError, match=rf"model\.onnx.*{cause}"):
        build(tmp_path / "model.onnx")
    with pytest.raises(kiln.ModelError, match=cause):
        build(content)


@pytest.mark.parametrize("opener", [build, read])
def test_a_missing_file_and_a_folder(opener, tmp_path):
    with pytest.raises(kiln.ModelError, match="does not exist"):
        opener(tmp_path / "model.onnx")
    with pytest.raises(kiln.ModelError, match="a folder"):
        opener(tmp_path)


def test_a_damaged_file_is_read_or_refused_but_raises_nothing_else():
    model = parse(
        """(float[n, 2, 4, 4] x) => (float[n, 8] y) {
            c = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, w)
            r = Reshape(c, shape)
            y = Softmax<axis = 1>(r)
        }""",
        w=normal(2, 2, 3, 3),
        shape=[-1, 8],
    )
    content, refusals = model.SerializeToString(), 0
    for place in range(len(content)):
        for damaged in (content[:place], *(content[:place] + bytes([b]) + content[place + 1 :] for b in (0, 7, 255))):
            try:
                read(damaged)
            except (kiln.ModelError, kiln.UnsupportedError):
                refusals += 1
    assert refusals > len(content)


def test_weights_are_views_of_the_file():
    content = layer().SerializeToString()
    (constant,) = (
        node.operator for node in read(content).network.graph.nodes if isinstance(node.operator, ops.Constant)
    )
    assert np.shares_memory(constant.array, np.frombuffer(content, np.uint8))
    np.testing.assert_array_equal(constant.array, WEIGHTS)


def test_compiling_does_not_wait_for_the_whole_onnx_package(tmp_path):
    onnx.save(layer(), tmp_path / "m.onnx")
    script = """if True:
        import sys, tensorkiln
        tensorkiln.compile(sys.argv[1], cache=False)
        assert not {"onnx", "ml_dtypes"} & set(sys.modules)
        import onnx
        assert tensorkiln.frontends.onnx.file.protos.ModelProto is onnx.ModelProto
    """
    subprocess.run([sys.executable, "-c", script, tmp_path / "m.onnx"], check=True)


def test_weights_beside_the_file(tmp_path):
    path = save_with_weights_at(tmp_path / "ein Modell ü" / "m.onnx", "größe/w.bin", offset=3)
    (path.parent / "größe").mkdir()
    (path.parent / "größe/w.bin").write_bytes(b"abc" + WEIGHTS.tobytes())
    assert_is_layer(path)


def test_weights_behind_the_links_of_a_hub_cache(tmp_path):
    save_with_weights_at(tmp_path / "blobs/1111", "model.onnx_data")
    (tmp_path / "blobs/2222").write_bytes(WEIGHTS.tobytes())
    (snapshot := tmp_path / "snapshots/abc").mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to("../../blobs/1111")
    (snapshot / "model.onnx_data").symlink_to("../../blobs/2222")
    assert_is_layer(snapshot / "model.onnx")


@pytest.mark.parametrize("location", ["../w.bin", "inner/../../w.bin", "{outside}", "link.bin"])
def test_weights_outside_the_folder_are_refused(location, tmp_path):
    (outside := tmp_path / "w.bin").write_bytes(WEIGHTS.tobytes())
    path = save_with_weights_at(tmp_path / "folder/m.onnx", location.format(outside=outside))
    (path.parent / "inner").mkdir()
    (path.parent / "link.bin").symlink_to(outside)
    with pytest.raises(kiln.ModelError, match="outside the model's folder"):
        build(path)


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "missing"), (b"", "cut off"), (b"version https://git-lfs", "Git LFS pointer")]
)
def test_weights_that_are_not_there(content, cause, tmp_path):
    path = save_with_weights_at(tmp_path / "m.onnx", "w.bin")
    if content is not None:
        (tmp_path / "w.bin").write_bytes(content)
    with pytest.raises(kiln.ModelError, match=rf"'w'.*'w\.bin'.*{cause}"):
        build(path)
    with pytest.raises(kiln.ModelError, match="Give the model's path"):
        build(path.read_bytes())


def test_a_file_past_two_gigabytes(tmp_path):
    def prefix(key, length):
        return bytes([key, *(length >> shift & 0x7F | 0x80 for shift in range(0, 28, 7)), length >> 28])

    length = 3 << 30
    tensor = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=[3, 1 << 28]).SerializeToString() + prefix(
        0x4A, length
    )
    graph = prefix(0x2A, len(tensor) + length) + tensor
    # Protobuf merges a second graph into the first. The weights are a hole in the file, and take no room.
    head = (
        parse("(int64 i) => (y) { y = Gather(w, i) }").SerializeToString() + prefix(0x3A, len(graph) + length) + graph
    )
    with (tmp_path / "large.onnx").open("wb") as file:
        file.write(head)
        file.truncate(len(head) + length)
    assert read(tmp_path / "large.onnx").network.outputs[0].labels == (1 << 28,)


def test_sparse_weights():
    model = parse("(float[2, 2] x) => (float[2, 2] y) { y = Add(x, w) }")
    values, indices = numpy_helper.from_array(floats([5]), "w"), numpy_helper.from_array(np.array([[1, 0]]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2, 2]))
    np.testing.assert_array_equal(build(model)(np.ones((2, 2), np.float32)), [[1, 1], [6, 1]])


def test_an_untidy_model():
    model = parse(
        """(float[n, 64] x, float[64, 64] w) => (int64[7] y) <int32[3] t> {
            y = Identity(t)
            unused = local.Unknown(x)
            t = MatMul(x, w)
        }""",
        opset=7,
        w=WEIGHTS,
    )
    model.opset_import.add(domain="com.example", version=99)
    helper.set_model_props(model, {"labels": "a\nb"})
    compiled = build(model)
    assert [port.name for port in compiled.inputs] == ["x"]
    assert compiled.metadata == {"labels": "a\nb"}
    assert_is_layer(model)


def test_nodes_and_tensors_keep_their_names():
    model = parse("(float[2] x) => (float[2] z) { [first] y = Exp(x)  z = Sin(y) }")
    nodes = read(model).network.graph.nodes
    assert [(node.origins, node.output.name) for node in nodes] == [(("first",), "y"), (("Sin:z",), "z")]


def test_functions_are_inlined_with_their_attributes():
    functions = """
        <domain: "local", opset_import: ["": 21]>
        Leak <slope: float = 0.5> (x) => (y) { y = LeakyRelu<alpha: float = @slope>(x) }
        <domain: "local", opset_import: ["": 21, "local": 1]>
        Twice <first> (x, lowest) => (y) {
            a = local.Leak<slope: float = @first>(x)  b = local.Leak(a)  y = Clip(b, lowest)
        }
    """
    model = parse("(float[2] x) => (float[2] y) { y = local.Twice<first = 0.25>(x) }", functions=functions)
    np.testing.assert_array_equal(build(model)(floats([-8, 8])), [-1, 8])


def test_every_unsupported_operator_is_listed_at_once():
    model = parse("""(float[2] x, bool c) => (float[2] y) {
        [one] a = local.First(x)
        b = local.First(a)
        y = If(c) <then_branch = t () => (float[2] u) { [two] u = local.Second(b) },
                   else_branch = e () => (float[2] v) { v = ImageDecoder(b) }>
    }""")
    with pytest.raises(kiln.UnsupportedError) as raised:
        build(model)
    assert [line.strip() for line in str(raised.value).splitlines()[1:4]] == [
        "ImageDecoder, in node 'ImageDecoder:v'",
        "local.First, in node 'one' and 1 more",
        "local.Second, in node 'two'",
    ]


@pytest.mark.parametrize(
    ("nodes", "problem"),
    [
        ("[p] a = Add(x, y)  [q] y = Exp(a)", "'p' depends on its own output through 'q'"),
        ("y = Exp(nothing)", "reads 'nothing', which no node"),
        ("a = Exp(x)", "has the output 'y', which no node"),
        ("y = Exp(x)  y = Sin(x)", "already taken"),
        ("y = Add(x)", r"\(Add\) lacks its input number 1"),
        ("y = Exp(x, x)", "at most 1 inputs"),
        ("y, z = Exp(x)", "no output number 1"),
        ("y = Concat(x, x)", "lacks the attribute 'axis'"),
        ("y = Concat<axis = 2>(x, x)", "axis 2 of a tensor of rank 2"),
        ("y = Softmax<axis = 1.5>(x)", "to be of type int"),
        ("y = Transpose<perm = [0, 0]>(x)", "an axis twice"),
        ("y = MatMul(x, x)", "sizes 2 and 3|sizes 3 and 2"),
        ("s = Constant<value_ints = [4, -1]>()  y = Reshape(x, s)", r"6 elements to \(4, -1\)"),
        ("s = Constant<value_int = 4>()  y = Gather(x, s)", "index 4"),
        ("b = Cast<to = 9>(x)  t = Transpose(b)  y = MatMul(b, t)", "cannot multiply bool"),
        ("y = Conv(x, x)", r"\(Conv\)"),
        ('y = Einsum<equation = "ij->k">(x)', "belong to no input"),
        ("y = Cast<to = 77>(x)", "element type 77"),
    ],
)
def test_a_malformed_graph(nodes, problem):
    with pytest.raises(kiln.ModelError, match=problem):
        build(parse(f"(float[2, 3] x) => (float[2, 3] y) {{ {nodes} }}"))


def chain_of_functions(length, calls):
    header = '<domain: "local", opset_import: ["": 21, "local": 1]>'
    bodies = [" ".join(f"v{i + 1} = local.F{level + 1}(v{i})" for i in range(calls)) for level in range(length)]
    bodies.append(f"v{calls} = Neg(v0)")
    functions = " ".join(f"{header} F{level} (v0) => (v{calls}) {{ {body} }}" for level, body in enumerate(bodies))
    return parse("(float[2] x) => (float[2] y) { y = local.F0(x) }", functions=functions)


def test_limits_on_functions():
    with pytest.raises(kiln.UnsupportedError, match="limit of 32"):
        build(chain_of_functions(40, 1))
    with pytest.raises(kiln.UnsupportedError, match="limit is 1,000,000"):
        build(chain_of_functions(30, 4))
    recursive = chain_of_functions(2, 1)
    recursive.functions[1].node[0].op_type = "F0"
    with pytest.raises(kiln.ModelError, match="calls itself"):
        build(recursive)


@pytest.mark.parametrize(
    "model",
    [
        one_node("ConstantOfShape", [[2**20, 2**20]], constant=[0])[0],
        one_node("Tile", [floats([[1]]), [2**20, 2**20]], constant=[0, 1])[0],
        one_node("Range", [0, 2**31 - 1, 1], constant=[0, 1, 2])[0],
    ],
)
def test_a_huge_constant_is_refused(model):
    with pytest.raises(kiln.UnsupportedError, match=r"Node 'node'.*limit"):
        build(model)


def test_a_deep_graph_needs_no_recursion():
    nodes = [helper.make_node("Neg", [f"v{i}"], [f"v{i + 1}"]) for i in reversed(range(3000))]
    ends = [[helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1])] for name in ("v0", "v3000")]
    assert len(read(helper.make_model(helper.make_graph(nodes, "deep", *ends))).network.graph.nodes) == 3000
