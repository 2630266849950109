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

#: Those that have front ends.
COMPILED = {
    "keras": (KERAS, "a Keras model"),
    "h5": (HDF5 + b"model_config", "a Keras model"),
    "saved_model.pb": (SAVED_MODEL, "SavedModel"),
    "tflite": (b"\x1c\0\0\0TFL3" + bytes(20), "TensorFlow Lite"),
    "pdmodel": (field(1, b"\x08\x00\x10" + b"\xff" * 9 + b"\x01"), "a Paddle model"),
    "paddle json": (b'{"base_code":{"magic":"pir","version":1}}', "a Paddle model"),
    "gguf": (b"GGUF\x03\0\0\0" + bytes(20), "a GGUF file"),
}
FILES = {
    "weights.h5": (HDF5, "Keras's weights", "load_weights"),
    "frozen.pb": (field(1, field(1, b"input") + field(2, b"Placeholder")), "TensorFlow graph", "--graphdef"),
    "pdiparams": (PADDLE_WEIGHTS, "Paddle model's weights", ".pdmodel"),
    "pdparams": (pickle.dumps({"StructuredToParameterName@@": Tripwire()}), "Paddle checkpoint", "paddle.jit.save"),
    "pickle": (pickle.dumps(Tripwire()), "a Python pickle", "never unpickled"),
    "safetensors": (save({"weight": np.ones(3)}), "safetensors", "load_state_dict"),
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


@pytest.mark.parametrize(("content", "kind"), COMPILED.values(), ids=COMPILED)
def test_what_reads_only_onnx_names_the_way_in(content, kind):
    with pytest.raises(kiln.ModelError, match=f"{kind}.*`kiln.compile` takes it"):
        ort.InferenceSession(content)


@pytest.mark.parametrize(
    ("files", "remedy"),
    [
        ({"saved_model.pb": b""}, "saved_model.pb is empty or damaged"),
        ({"a.pdmodel": b"", "a.pdiparams": b""}, ".pdmodel is missing or damaged"),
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
    (path := tmp_path / "it's $HOME é.pb").write_bytes(FILES["frozen.pb"][0])
    (command,) = (line for line in refusal(path).splitlines() if "--graphdef" in line)
    assert str(path) in shlex.split(command)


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
