"""Keras's files, from Python and from the command line."""

import json
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import tensorkiln as kiln
from tensorkiln import cli
from tests.frontends.keras import networks
from tests.frontends.keras.networks import keras, layers, seeded
from tests.frontends.tensorflow.agreement import assert_same, normal

X = normal(3, 12, 12, 3)


@pytest.fixture(scope="module")
def network():
    return networks.convolutional()


@pytest.fixture(scope="module")
def file(network, tmp_path_factory):
    network.save(path := tmp_path_factory.mktemp("keras") / "model.keras")
    return path


def test_each_kind_of_file(network, file, tmp_path):
    network.save(tmp_path / "legacy.h5")
    network.save(tmp_path / "unzipped", zipped=False)
    network.export(tmp_path / "exported", verbose=False)
    misnamed = (tmp_path / "legacy.h5").rename(tmp_path / "legacy.bin")
    for source in file, file.read_bytes(), misnamed, tmp_path / "unzipped", tmp_path / "exported":
        assert_same(kiln.compile(source)(X), network(X))


def test_constants_that_a_layer_works_out_on_loading(tmp_path):
    (normalization := layers.Normalization()).adapt(x := normal(20, 3) * 5 + 2)
    (network := keras.Sequential([keras.Input((3,)), normalization])).save(tmp_path / "model.keras")
    assert_same(kiln.compile(tmp_path / "model.keras")(x), network(x))


def test_a_warm_start_imports_no_framework(file):
    kiln.compile(file)
    code = "import sys, tensorkiln as kiln; kiln.compile(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code, file], capture_output=True, text=True, check=True).stdout
    assert not {"keras", "tensorflow", "tf2onnx", "h5py", "onnx"} & set(modules.split())


def test_a_missing_framework_is_named(file, monkeypatch):
    monkeypatch.setitem(sys.modules, "keras", None)
    with pytest.raises(kiln.UnsupportedError, match=r'needs `keras`: pip install "tensorkiln\[tensorflow\]"'):
        kiln.compile(file, cache=False)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("run -i images=2x12x12x3", "logits"),
        pytest.param("bench --seconds 0.01", "tensorkiln", marks=pytest.mark.extended),
        pytest.param("profile --seconds 0.01", "stem/convolution", marks=pytest.mark.extended),
        pytest.param("compare", "logits", marks=pytest.mark.extended),
        pytest.param("compile -o model.kiln", "model.kiln", marks=pytest.mark.extended),
        pytest.param("trace -i images=1x12x12x3 --break 0 --dump dump", "Wrote a model", marks=pytest.mark.extended),
    ],
)
def test_commands(command, expected, file, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    name, *options = command.split()
    with pytest.raises(SystemExit, match="0"):
        cli.main([name, str(file), *options])
    assert expected.lower() in "".join(capsys.readouterr()).lower()


@pytest.mark.extended
def test_quantising_gives_a_standard_file(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    stack = [layers.Conv2D(64, 3, name="first"), layers.BatchNormalization(), layers.ReLU(), layers.Conv2D(64, 3)]
    stack += [layers.ReLU(6), layers.Conv2D(64, 1, activation="gelu")]
    keras.utils.set_random_seed(0)
    network = keras.Sequential([keras.Input((16, 16, 64), name="x"), *stack])
    network.layers[1].set_weights(abs(normal(4, 64)) + 0.5)
    network.save(tmp_path / "model.keras")
    samples = [{"x": x} for x in normal(8, 1, 16, 16, 64)]
    result = kiln.quantize(tmp_path / "model.keras", samples, target="avx512-vnni")
    assert {layer.name: layer.precision for layer in result.layers}["first/convolution"] == "int8"
    nodes = result.model.graph.node
    assert [node.op_type for node in nodes].count("Transpose") == 2
    (found,) = onnxruntime.InferenceSession(result.model.SerializeToString()).run(None, samples[0])
    expected = network(samples[0]["x"])
    assert np.linalg.norm(found - expected) < 0.05 * np.linalg.norm(expected)


def edited(file, path, change):
    with zipfile.ZipFile(file) as source, zipfile.ZipFile(path, "w") as copy:
        for name in source.namelist():
            copy.writestr(name, change(name, source.read(name)))
    return path


def with_last_layer(**changes):
    def change(name, content):
        if name == "config.json":
            layer = (config := json.loads(content))["config"]["layers"][-1]
            layer.update(changes, config=layer["config"] | changes.get("config", {}))
            return json.dumps(config)
        return content

    return change


FETCH = {"module": "keras.utils", "class_name": "function", "config": "set_random_seed"}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda name, x: x[:99] if name == "config.json" else x, kiln.ModelError, "cut off or damaged"),
        (lambda name, x: x[:999] if name.endswith("h5") else x, kiln.ModelError, "Keras cannot load"),
        (with_last_layer(config={"units": 10**11}), kiln.ModelError, "Keras cannot load.*shape"),
        (with_last_layer(module="mine", class_name="Mine"), kiln.UnsupportedError, "needs Python code.*Mine"),
        (with_last_layer(class_name="TFSMLayer"), kiln.UnsupportedError, "TFSMLayer layer 'logits', which loads other"),
        (with_last_layer(class_name="Lambda", config={"function": FETCH}), kiln.UnsupportedError, "never run"),
    ],
)
def test_bad_files(change, error, message, file, tmp_path):
    with pytest.raises(error, match=message):
        kiln.compile(edited(file, tmp_path / "bad.keras", change))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", ["keras", "h5"])
def test_a_lambda_is_never_run_from_a_file(suffix, tmp_path, monkeypatch):
    network = keras.Sequential([keras.Input((3,)), layers.Lambda(lambda x: x + 1, name="plus")])
    network.save(path := tmp_path / f"model.{suffix}")
    with pytest.raises(kiln.UnsupportedError, match="Python code in the Lambda layer 'plus'"):
        kiln.compile(path)
    assert_same(kiln.compile(network)(normal(2, 3)), normal(2, 3) + 1)


FACTORS = [2]


@keras.saving.register_keras_serializable("tests")
def scaled(x):
    return FACTORS[0] * x


def test_registered_code_and_kerass_own_functions_are_taken_as_they_are_now(tmp_path):
    stack = [layers.Dense(3), layers.Lambda(scaled), layers.Lambda(keras.ops.tanh)]
    (network := seeded(keras.Sequential([keras.Input((3,)), *stack]))).save(tmp_path / "model.keras")
    for FACTORS[0] in 2, 3:
        assert_same(kiln.compile(tmp_path / "model.keras")(normal(2, 3)), network(normal(2, 3)))
