"""A model with strings and maps, through every way in."""

import json
import pickle

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import tensorkiln as kiln
import tensorkiln.ort
from tests.artifacts import models
from tests.frontends.onnx.classical import assert_same, every_step, model_of, node, pipeline, strings
from tests.frontends.onnx.spelling import build, normal, peer, session_for

MODEL, FEEDS = pipeline()
EXPECTED = peer(MODEL, FEEDS)


@pytest.fixture
def path(tmp_path):
    onnx.save(MODEL, tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


@pytest.fixture(scope="module")
def echo():
    return build(model_of([node("Identity", "x", "y")], {"x": strings("")}, "y"))


def check(model):
    assert_same(list(model.run(FEEDS).values()), EXPECTED)
    assert_same(list(model(*FEEDS.values())), EXPECTED)


@pytest.mark.parametrize("is_guarded", "01")
def test_it_is_cached_saved_and_pickled(path, is_guarded, monkeypatch):
    monkeypatch.setenv("TENSORKILN_DEBUG", is_guarded)
    check(model := kiln.compile(path))
    model.save(saved := path.with_suffix(".kiln"))
    for other in kiln.compile(path), kiln.load(saved), pickle.loads(pickle.dumps(model)):
        assert (other.inputs, other.outputs) == (model.inputs, model.outputs)
        check(other)
    assert [str(port) for port in (model.inputs[1], *model.outputs)] == [
        "'port' (string, (port[0], 1))",
        "'label' (string, (label[0],))",
        "'chances' (maps of string to float32)",
    ]


def test_a_warm_start_imports_neither_the_compiler_nor_re2(path):
    kiln.compile(path)
    script = """if True:
        import sys, tensorkiln as kiln
        assert len(kiln.compile(sys.argv[1])(["a b"], [["S"]], [[1.0]])[1]) == 1
        assert not {"onnx", "re2", "tensorkiln.pipeline"} & sys.modules.keys()
    """
    models.python(script, path)


def test_text_stays_as_it_is(echo):
    text = ["", " a\0", "\N{SNOWMAN}\ud800", "{0}%s\n", "x" * 10_000]
    assert echo(text).tolist() == text
    for dtype in "U", "S", np.dtypes.StringDType(), object:
        assert echo(np.array(["a", "bc", "d"], dtype)[::2]).tolist() == ["a", "d"]
    assert echo(strings("é".encode(), None, np.nan, np.str_("a"))).tolist() == ["é", "None", "nan", "a"]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (normal(2), "must be an array or a list of strings, but it is of type float32"),
        (None, "but it is of type NoneType"),
        ([["a"], ["b", "c"]], "has rows of several lengths"),
        ([b"\xff"], "holds bytes that are not UTF-8"),
        ("alone", r"has shape \(\), of rank 0"),
    ],
)
def test_what_is_no_vector_of_strings_is_refused(echo, value, message):
    with pytest.raises(kiln.InputError, match=f"input 'x' .*{message}"):
        echo(value)


def test_bad_maps_and_half_a_surrogate_pair_are_refused():
    model, feeds = every_step()
    compiled = build(model)
    with pytest.raises(kiln.InputError, match=r"'map' \(map of string to float32\) must be one dict"):
        compiled.run(feeds | {"map": [{}, {}]})
    with pytest.raises(kiln.InputError, match=r"'map\[values\]' must hold numbers"):
        compiled.run(feeds | {"map": {"a": "b"}})
    with pytest.raises(kiln.InputError, match="not Unicode text"):
        compiled.run(feeds | {"x": ["\ud800"]})
    with pytest.raises(kiln.InputError, match=r"input 'digits' \(string, .* is missing"):
        compiled.run({"x": feeds["x"], "map": {}})
    assert compiled.run(feeds | {"map": {}}, ["maps"]) == {"maps": [{1: 0, 3: 0}]}


@pytest.mark.on_opencl_too
def test_the_other_ways_to_run(path):
    model = kiln.compile(path, precision="fp16", example_inputs=FEEDS)
    assert_same(model.run(FEEDS, ["chances"])["chances"], EXPECTED[1])
    assert_same(list(model.run(FEEDS, keep_on_device=True).values()), EXPECTED)
    assert any("TreeEnsembleClassifier" in each.name for each in model.profile(FEEDS, seconds=0).dispatches)
    assert model.trace(FEEDS | {"fare": np.ones((3, 1), np.float32)}).first_bad is None
    assert kiln.compare(path, FEEDS).ok
    with pytest.raises(kiln.InputError, match="only an output of numbers can be written in place"):
        model.run(FEEDS, out={"label": np.zeros(3, np.int64)})
    with pytest.raises(kiln.UnsupportedError, match="cannot be streamed"):
        model.stream({})


def test_strings_and_maps_beside_a_sequence():
    """As a classifier of several outputs has. It compiles when it is called."""
    feeds = {"x": strings("a", "b"), "map": {"a": 2.0}}
    nodes = [node("ml.DictVectorizer", "map", "row", string_vocabulary=["a"]), node("SequenceConstruct", "row", "all")]
    model = model_of([*nodes, node("Identity", "x", "y")], feeds, "y")
    model.graph.output.append(helper.make_tensor_sequence_value_info("all", TensorProto.FLOAT, None))
    assert_same(list(pickle.loads(pickle.dumps(build(model))).run(feeds).values()), peer(model, feeds))


def test_the_drop_in_gives_what_onnx_runtime_does():
    for model, feeds in (MODEL, FEEDS), every_step():
        ours, theirs = tensorkiln.ort.InferenceSession(model.SerializeToString()), session_for(model)
        for ports in "get_inputs", "get_outputs":
            assert [(x.name, x.type) for x in getattr(ours, ports)()] == [
                (x.name, x.type) for x in getattr(theirs, ports)()
            ]
        assert_same(ours.run(None, feeds), theirs.run(None, feeds))
        last = [theirs.get_outputs()[-1].name]
        assert_same(ours.run(last, feeds, tensorkiln.ort.RunOptions()), theirs.run(last, feeds))


def test_the_command_line(path, command):
    (note := path.with_name("note.json")).write_text(json.dumps(FEEDS["note"].tolist()))
    np.savez(rest := path.with_name("rest.npz"), port=FEEDS["port"].astype(str), fare=FEEDS["fare"])
    inputs = "--input", f"note={note}", "--inputs", rest
    assert repr(EXPECTED[0][0]) in command("run", path, *inputs, "-o", path.with_name("out.npz")).out
    with np.load(path.with_name("out.npz")) as saved:
        np.testing.assert_array_equal(saved["label"], EXPECTED[0].astype(str))
        np.testing.assert_allclose(saved["chances[no]"], [row["no"] for row in EXPECTED[1]], rtol=1e-5)
    assert "maps of string to float32" in command("inspect", path).out
    timed = command("bench", path, *inputs, "--against", "onnxruntime", "--seconds", 0.01, "--json")
    assert json.loads(timed.out)["engines"][1]["output_difference"] < 1e-5
    assert "needs a .json or .npy file" in command("run", path, "--input", "note=3", status=2).err


def test_a_map_on_the_command_line(tmp_path, command):
    nodes = [node("ml.DictVectorizer", "x", "y", int64_vocabulary=[7, 3])]
    onnx.save(model_of(nodes, {"x": {1: 1.0}}, "y"), path := tmp_path / "model.onnx")
    (given := tmp_path / "x.json").write_text('{"3": 2.5}')
    (output,) = json.loads(command("run", path, "--input", f"x={given}", "--json").out)["outputs"]
    assert output["first_values"] == [0, 2.5]
    assert "Made up input 'x' (map of int64 to float32): empty" in command("profile", path, "--seconds", 0.01).err


def test_a_c_library_and_quantising_are_refused(path, command):
    refusal = command("compile", path, "--c-library", path.with_name("library"), status=2).err
    assert "only tensors of numbers, but the model has 'note' (string" in " ".join(refusal.split())
    with pytest.raises(kiln.UnsupportedError, match="all must be tensors of numbers"):
        kiln.quantize(path, [FEEDS])
