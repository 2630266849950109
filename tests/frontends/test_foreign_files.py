"""Files of other frameworks are known by their contents, and the error says how to convert them."""

import io
import pickle
import shlex
import zipfile

import numpy as np
import pytest
from safetensors.numpy import save

import tensorkiln as kiln
from tensorkiln import cli, ort


def archive(*names):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as file:
        for name in names:
            file.writestr(name, b"{}")
    return content.getvalue()


def field(number, content):
    return bytes([number << 3 | 2, len(content)]) + content


class Tripwire:
    def __reduce__(self):
        return pytest.fail, ("a model's file was unpickled",)


KERAS = archive("metadata.json", "config.json", "model.weights.h5")
HDF5 = b"\x89HDF\r\n\x1a\n" + bytes(500)
SAVED_MODEL = b"\x08\x01" + field(2, field(1, field(4, b"serve")))
PADDLE_WEIGHTS = bytes(16) + b"\x04\0\0\0\x08\x05\x10\x02" + bytes(8)

FILES = {
    "keras": (KERAS, "a Keras model", 'format="onnx"'),
    "h5": (HDF5 + b"model_config", "a Keras model", "keras.saving.load_model"),
    "weights.h5": (HDF5, "Keras's weights", "load_weights"),
    "saved_model.pb": (SAVED_MODEL, "SavedModel", "tf2onnx.convert --saved-model"),
    "frozen.pb": (field(1, field(1, b"input") + field(2, b"Placeholder")), "TensorFlow graph", "--graphdef"),
    "tflite": (b"\x1c\0\0\0TFL3" + bytes(20), "TensorFlow Lite", "tf2onnx.convert --tflite"),
    "pdmodel": (field(1, b"\x08\x00\x10" + b"\xff" * 9 + b"\x01"), "a Paddle model", "paddle2onnx --model_dir"),
    "paddle json": (b'{"base_code":{"magic":"pir","version":1}}', "a Paddle model", "paddle2onnx --model_dir"),
    "pdiparams": (PADDLE_WEIGHTS, "Paddle model's weights", ".pdmodel"),
    "pdparams": (pickle.dumps({"StructuredToParameterName@@": Tripwire()}), "Paddle checkpoint", "paddle.onnx.export"),
    "pickle": (pickle.dumps(Tripwire()), "a Python pickle", "never unpickled"),
    "safetensors": (save({"weight": np.ones(3)}), "safetensors", "load_state_dict"),
    "gguf": (b"GGUF\x03\0\0\0" + bytes(20), "GGUF", "gguf_file="),
    "npz": (archive("x.npy"), "NumPy arrays", ""),
    "zip": (archive("model.onnx"), "zip archive", "Unpack"),
    "cut zip": (KERAS[:60], "cut off", "Download it again"),
}


def refusal(source):
    with pytest.raises(kiln.ModelError) as caught:
        kiln.compile(source)
    return str(caught.value)


@pytest.mark.parametrize(("content", "kind", "remedy"), FILES.values(), ids=FILES)
def test_a_file_is_known_whatever_its_name(content, kind, remedy, tmp_path):
    (path := tmp_path / "misnamed.onnx").write_bytes(content)
    for message in (refusal(path), refusal(content)):
        assert kind in message
        assert remedy in message


@pytest.mark.parametrize(
    ("files", "remedy"),
    [
        ({"saved_model.pb": SAVED_MODEL}, "--saved-model {} --output model.onnx"),
        ({"a.pdmodel": b"", "a.pdiparams": b""}, "--model_dir {} --model_filename a.pdmodel --params_filename a.pdi"),
        ({"a.json": b"", "a.pdiparams": b""}, "--model_filename a.json"),
        ({"config.json": b"{}"}, "optimum-cli export onnx --model {} --task"),
        ({"config.json": b"{}", "encoder.onnx": b""}, "encoder.onnx"),
    ],
)
def test_a_folder_in_python_and_on_the_command_line(files, remedy, tmp_path, capsys):
    (folder := tmp_path / "my model").mkdir()
    for name, content in files.items():
        (folder / name).write_bytes(content)
    remedy = remedy.format(shlex.quote(str(folder)))
    assert remedy in refusal(folder)
    with pytest.raises(kiln.ModelError) as caught:
        ort.InferenceSession(folder)
    assert remedy in str(caught.value)
    with pytest.raises(SystemExit, match="2"):
        cli.main(["run", str(folder)])
    assert remedy in capsys.readouterr().err


def test_a_command_survives_the_shell_whatever_the_path(tmp_path):
    (path := tmp_path / "it's $HOME é.keras").write_bytes(KERAS)
    (command,) = (line for line in refusal(path).splitlines() if "python -c" in line)
    _, _, code = shlex.split(command)
    assert str(path) in compile(code, "command", "exec").co_consts


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["checkpoint", "old checkpoint", "safetensors", "TorchScript", "exported"])
def test_the_advice_for_pytorchs_files_works(kind, tmp_path, monkeypatch):
    torch = pytest.importorskip("torch")
    import safetensors.torch

    monkeypatch.chdir(tmp_path)
    module, x, path = torch.nn.Linear(4, 3).eval(), torch.randn(2, 4), tmp_path / "saved.pt2"
    {
        "checkpoint": lambda: torch.save(module.state_dict(), path),
        "old checkpoint": lambda: torch.save(module.state_dict(), path, _use_new_zipfile_serialization=False),
        "safetensors": lambda: safetensors.torch.save_file(module.state_dict(), path),
        "TorchScript": lambda: torch.jit.trace(module, x).save(path),
        "exported": lambda: torch.export.save(torch.export.export(module, (x,)), path),
    }[kind]()
    if kind != "exported":
        path = path.rename(path.with_suffix(".bin"))
    first, *advice = refusal(path).splitlines()
    assert kind.removeprefix("old ") in first
    names = {"kiln": kiln, "torch": torch, "safetensors": safetensors, "module": torch.nn.Linear(4, 3), "x": x}
    exec("\n".join(map(str.strip, advice)), names)
    model = names.get("model") or kiln.compile("model.onnx")
    np.testing.assert_allclose(model(x.numpy()), module(x).detach(), atol=1e-6)
