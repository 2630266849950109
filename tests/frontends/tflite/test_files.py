"""Control flow, signatures and names; where weights lie; and files that are damaged or unsupported."""

import os
import subprocess
import sys

import flatbuffers
import numpy as np
import pytest

import tensorkiln as kiln
from tensorkiln import cli, ops
from tensorkiln.frontends.tflite.frontend import TfliteFrontend
from tensorkiln.options import CompileOptions
from tests.frontends.tflite import programs
from tests.frontends.tflite.writer import assert_agrees, by_litert, new_model, normal, options, schema

WEIGHTS, X = normal(40, 32), normal(3, 32)


def dense(graph=None):
    graph = graph or new_model()
    x = graph.input(shape=(-1, 32), name="serving_default_x:0")
    y = graph.add("FULLY_CONNECTED", [x, WEIGHTS, None], options("FullyConnected"), name="net/dense/MatMul;net/flatten")
    return graph.gives(graph.add("LOG", [y], name="net/log"))


def expected(x):
    with np.errstate(invalid="ignore"):
        return np.log(x @ WEIGHTS.T)


def assert_right(model):
    np.testing.assert_allclose(np.exp(model(X)), np.exp(expected(X)), atol=1e-4)


@pytest.mark.on_opencl_too
@pytest.mark.parametrize("program", programs.PROGRAMS)
def test_subgraphs(program):
    graph, *calls = program()
    assert_agrees(graph.file(), *calls)


def test_a_counted_loop_stacks_its_results_with_no_copy():
    graph, (frames,), _ = programs.recurrent()
    dispatches = kiln.compile(graph.file()).profile({"x0": frames}).dispatches
    assert [each.kind for each in dispatches if each.calls == len(frames)] == ["matmul"]


def test_stablehlos_while_is_the_same_loop():
    graph, *calls = programs.recurrent("StablehloWhile")
    assert_agrees(graph.file(), *calls, reference=lambda _, x: by_litert(programs.recurrent()[0].file(), x))


def test_a_composite_reaches_its_kernel_under_its_own_name():
    graph, (x,) = programs.composite()
    (dispatch,) = kiln.compile(graph.file()).profile({"x0": x}).dispatches
    assert (dispatch.operators, dispatch.origins) == (("normalize",), ("block/norm",))


def test_signatures_choose_a_subgraph_and_name_its_ports():
    first = new_model()
    a, b = first.input(shape=(2,)), first.input(shape=(2,))
    first.gives(first.add("SUB", [a, b], options("Sub"))).signed("subtract", ["left", "another"], ["difference"])
    dense(first.another()).signed("serving_default", ["x"], ["y"])
    training = first.another()
    training.gives(training.add("FlexSave", [])).signed("save", [], ["path"])

    model = kiln.compile(first.file())
    assert [(port.name, port.shape) for port in (*model.inputs, *model.outputs)] == [
        ("x", ("x[0]", 32)),
        ("y", ("y[0]", 40)),
    ]
    assert_right(model)
    chosen = kiln.compile(first.file(), signature="subtract")
    assert [port.name for port in chosen.inputs] == ["left", "another"]
    assert chosen(np.float32([3, 5]), np.float32([1, 1])).tolist() == [2, 4]
    with pytest.raises(kiln.InputError, match=r"'decode', but those of .* are 'subtract', 'serving_default', 'save'"):
        kiln.compile(first.file(), signature="decode")


def test_diagnostics_use_the_files_names():
    model = kiln.compile(dense().file())
    feeds = {"serving_default_x:0": X}
    assert [dispatch.origins for dispatch in model.profile(feeds).dispatches] == [("net/dense/MatMul", "net/log")]
    assert "net/log" in str(model.trace(feeds))
    assert kiln.compile(dense().file(), shapes={"serving_default_x:0": (3, 32)}).inputs[0].shape == (3, 32)


@pytest.mark.extended
@pytest.mark.parametrize("command", ["run", "inspect", "profile", "trace", "bench", "compare", "compile"])
def test_every_command_takes_a_file(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.tflite").write_bytes(programs.composite()[0].file())
    with pytest.raises(SystemExit, match="0"):
        cli.main([command, "model.tflite", *(["-o", "model.kiln"] if command == "compile" else ["--input", "x0=3x16"])])
    assert capsys.readouterr().out


def test_a_cached_file_starts_without_the_schema(tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(dense().file())
    kiln.compile(path)
    script = (
        "import sys, tensorkiln; sys.modules['ai_edge_litert'] = None; print(tensorkiln.compile(sys.argv[1]).inputs)"
    )
    run = {"args": [sys.executable, "-c", script, path], "capture_output": True, "text": True}
    assert "serving_default_x:0" in subprocess.run(**run, check=True).stdout
    cold = subprocess.run(**run, check=False, env=os.environ | {"TENSORKILN_CACHE_DIR": str(tmp_path / "empty")})
    assert 'pip install "tensorkiln[tflite]"' in cold.stderr


def with_weights_behind(offset=4096):
    graph = dense()
    graph.model.buffers[1] = schema.BufferT(None, offset, WEIGHTS.nbytes)
    return graph.file().ljust(offset, b"\0") + WEIGHTS.tobytes()


@pytest.mark.parametrize("file", [dense().file(), with_weights_behind()], ids=["inside", "behind"])
def test_weights_are_not_copied(file):
    nodes = TfliteFrontend(file).read(CompileOptions()).network.graph.nodes
    (array,) = (node.operator.array for node in nodes if isinstance(node.operator, ops.Constant))
    assert np.shares_memory(array, np.frombuffer(file, np.uint8))
    assert_right(kiln.compile(file))


def changed(change):
    graph = dense()
    change(graph.table)
    return graph.file()


def with_operators(*types):
    graph = new_model()
    return graph.gives(
        *(graph.add(type, [graph.input()], name=f"net/{index}") for index, type in enumerate(types))
    ).file()


def calling_itself():
    graph = new_model()
    return graph.gives(graph.add("STABLEHLO_COMPOSITE", [graph.input()], schema.StableHLOCompositeOptionsT("f"))).file()


def with_one_tensor_listed(times):
    """A table is written once, however often it is listed."""
    builder = flatbuffers.Builder()
    graph, tensor = new_model(), schema.TensorT(name="n" * times).Pack(builder)
    graph.table.tensors = [type("Shared", (), {"Pack": lambda *_: tensor})()] * times
    builder.Finish(graph.model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


DAMAGED = {
    "cut off": (dense().file()[:-100], r"damaged or cut-off TFLite file: it points outside its [\d,]+ bytes"),
    "cut behind": (with_weights_behind()[:-1], "but a buffer ends at 9,216"),
    "header alone": (b"\x1c\0\0\0TFL3", "damaged or cut-off"),
    "bad index": (changed(lambda x: x.outputs.append(99)), "refers to the tensor 99, but has 4"),
    "no outputs": (changed(lambda x: x.outputs.clear()), "it has no outputs"),
    "out of order": (
        changed(lambda x: x.operators.reverse()),
        r"Node 'net/log' \(LOG\) reads 'net/dense/MatMul;net/fl",
    ),
    "short buffer": (changed(lambda x: setattr(x.tensors[1], "shape", [2**30, 32])), "has 5,120 bytes for 't0_1'"),
    "wrong width": (changed(lambda x: setattr(x.tensors[1], "shape", [40, 32, 1])), "needs weights of rank 2"),
    "wrong type": (
        changed(lambda x: setattr(x.tensors[3], "type", 2)),
        "gives float32, but 'net/log' is declared as int32",
    ),
    "no input": (changed(lambda x: x.operators[1].inputs.__setitem__(0, -1)), r"\(LOG\) lacks its input 'x'"),
    "extra input": (changed(lambda x: x.operators[1].inputs.append(0)), "cannot take 2 inputs"),
    "recursion": (calling_itself(), "calls itself"),
    "shared tables": (with_one_tensor_listed(20_000), r"lists more than its [\d,]+ bytes can hold"),
}
UNSUPPORTED = {
    "flex": (with_operators("FlexErf", "SVDF"), r"TensorFlow's FlexErf \(at 'net/0'\), SVDF .* without SELECT_TF_OPS"),
    "custom": (with_operators("MyOp"), r"the custom MyOp \(at 'net/0'\)\. A custom operator's code is not in the file"),
    "edge tpu": (with_operators("edgetpu-custom-op"), "the file that it was compiled from"),
    "strings": (changed(lambda x: setattr(x.tensors[0], "type", 5)), "'serving_default_x:0' of type string"),
    "state": (programs.with_variable(is_changed=True)[0].file(), "changes the variable 'total'"),
}


@pytest.mark.parametrize("name", DAMAGED | UNSUPPORTED)
def test_an_error_names_the_cause(name):
    file, message = (DAMAGED | UNSUPPORTED)[name]
    with pytest.raises(kiln.ModelError if name in DAMAGED else kiln.UnsupportedError, match=message):
        kiln.compile(file)
