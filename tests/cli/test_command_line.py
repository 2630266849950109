"""The `kiln` command."""

import json
import pickle
import re
import subprocess
import sys

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file, save_file

from tests.artifacts import models
from tests.artifacts.models import assert_right, sawtooth
from tests.frontends.onnx.test_quantized_files import model_of
from tests.library.networks import random

pytestmark = pytest.mark.usefixtures("cache_folder")

X = sawtooth(3, 8)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("array", [X, np.asfortranarray(X), X.astype(">f4")])
def test_run_from_a_file_of_any_layout(command, dense, array):
    np.save("a=b.npy", array)
    assert "Saved to out.npz" in command("run", dense, "--input", "x=a=b.npy", "-o", "out.npz").out
    assert_right(np.load("out.npz"), models.dense(), {"x": X})


def test_run_from_named_arrays(command, dense):
    np.savez("in.npz", x=X)
    save_file({"x": X}, "in.safetensors")
    command("run", dense, "--inputs", "in.npz", "-o", "out.safetensors")
    command("run", dense, "--inputs", "in.safetensors", "-o", "out.npy")
    for outputs in (load_file("out.safetensors"), {"y": np.load("out.npy")}):
        assert_right(outputs, models.dense(), {"x": X})


def test_random_inputs_are_seeded(command, dense):
    first, second = (json.loads(command("run", dense, "-i", f"x={x}", "--json").out) for x in ("5x8", "5x8xf32"))
    assert first == second
    assert first["outputs"][0]["shape"] == [5, 6]
    assert first["outputs"][0]["min"] < 0 < first["outputs"][0]["max"]


def test_awkward_names_and_values(command):
    model = models.parse("(float[2] x) => (float[2] file) { file = Log(x) }")
    model.graph.node[0].name = "[red]né[/blue]\x1b[2J"
    onnx.save(model, "m.onnx")
    np.save("x.npy", np.float32([-1, 1]))
    printed = command("run", "m.onnx", "-i", "x=x.npy", "-o", "out.npz", "--json").out
    (summary,) = json.loads(printed, parse_constant=pytest.fail)["outputs"]
    assert (summary["not_finite"], summary["first_values"]) == (1, [None, 0])
    assert list(np.load("out.npz")) == ["file"]
    assert "[red]né[/blue]\\x1b[2J" in command("inspect", "m.onnx").out


def test_compile_then_run_inspect_and_bench_the_artifact(command, dense):
    system = {"win32": "-windows", "darwin": "-macos"}.get(sys.platform, "")
    both = ["--target", f"x86-64{system}", "--target", f"aarch64{system}"]
    compiled = json.loads(command("compile", dense, "-o", "m.kiln", *both, "--shape", "batch=3", "--json").out)
    assert (compiled["targets"], compiled["files"][0]["path"]) == (both[1::2], "m.kiln")
    np.save("x.npy", X)
    command("run", "m.kiln", "-i", "x=x.npy", "-o", "out.npz", "--threads", 1)
    assert_right(np.load("out.npz"), models.dense(), {"x": X})
    report = json.loads(command("inspect", "m.kiln", "--json").out)
    assert report["inputs"][0]["shape"] == [3, 8]
    assert [(each["kind"], len(each["origins"]), each["shapes"]) for each in report["dispatches"]] == [
        ("matmul", 2, [[3, 6]])
    ]
    printed = command("bench", "m.kiln", "--seconds", 0)
    assert "p99" in printed.out
    assert "Made up input 'x'" in printed.err


def test_an_artifact_for_another_machine_can_be_inspected_only(command, dense):
    assert "for another machine" in command("compile", dense, "-o", "m.kiln", "--target", "aarch64-windows").err
    assert "target      aarch64-windows" in command("inspect", "m.kiln").out
    assert "holds code for aarch64-windows" in command("run", "m.kiln", "-i", "x=1x8", status=2).err


def test_a_model_that_specialises_can_be_inspected_but_not_compiled_ahead(command):
    text = "(float[a, b] x, int64[1] axes) => (float[c] y) { y = ReduceSum<keepdims = 0>(x, axes) }"
    onnx.save(models.parse(text), "m.onnx")
    np.save("axes.npy", [1])
    report = json.loads(command("inspect", "m.onnx", "-i", "x=3x5", "-i", "axes=axes.npy", "--json").out)
    assert np.prod(report["dispatches"][-1]["shapes"]) == 3
    for destination in (["-o", "m.kiln"], ["--c-library", "c"]):
        assert "make them constants" in command("compile", "m.onnx", *destination, status=2).err


def test_bench_races_the_precisions(command, dense):
    onnx.save(model_of("net (float[N, 256] x) => (float[N, 256] y) { y = MatMul(x, w) }", w=random(256, 256)), "m.onnx")
    printed = command("bench", "m.onnx", "--precisions", "all", "--seconds", 0, "--json")
    errors = {each["engine"]: each["output_difference"] for each in json.loads(printed.out)["engines"]}
    assert list(errors) == ["tensorkiln", *(f"tensorkiln {name}" for name in ("fp16", "bf16", "int16", "int8"))]
    assert errors["tensorkiln int16"] < errors["tensorkiln fp16"] < errors["tensorkiln bf16"] < 5e-3
    assert "times as fast, with an error of" in command("bench", dense, "--precisions", "fp16", "--seconds", 0).out
    assert "the precisions are fp16" in command("bench", dense, "--precisions", "int4", status=2).err
    assert (
        "leave out --precision" in command("bench", dense, "--precisions", "all", "--precision", "fp16", status=2).err
    )


def test_bench_against_a_peer(command, dense):
    printed = command("bench", dense, "-i", "x=4x8", "--against", "onnxruntime", "--seconds", 0, "--json")
    ours, peer = json.loads(printed.out)["engines"]
    assert (ours["engine"], peer["engine"]) == ("tensorkiln", "onnxruntime")
    assert peer["output_difference"] < 1e-5
    assert "Made up" not in printed.err


@pytest.mark.parametrize(
    ("stage", "word"),
    [("graph", "matmul"), ("kernels", "matmul"), ("host", "matmul"), ("llvm", "define"), ("asm", "ret")],
)
def test_stages(command, dense, stage, word):
    assert word in command("inspect", dense, "--stage", stage).out


def test_cache_info_and_clear(command, dense):
    command("run", dense, "-i", "x=1x8", "--no-cache")
    assert "0 compiled models" in command("cache", "info").out
    command("run", dense, "-i", "x=1x8")
    (entry,) = json.loads(command("cache", "info", "--json").out)["entries"]
    assert json.loads(command("cache", "clear", "--json").out)["bytes"] == entry["bytes"]
    assert json.loads(command("cache", "info", "--json").out)["entries"] == []


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("m.onnx", None, "does not exist"),
        ("m.onnx", b"", "is empty"),
        ("m.onnx", models.dense().SerializeToString()[:150], "cut off"),
        ("m.onnx", b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS pointer"),
        ("m.onnx", b"hello, world", "not an ONNX model"),
        ("m.kiln", b"\x89KILN\r\n\x1a", "cut short"),
        ("m.kiln", b"hello, world", "not a Tensorkiln artifact"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("verb", ["run", "inspect", "bench"])
def test_a_bad_model(command, tmp_path, verb, name, content, cause):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    printed = command(verb, name, status=2)
    assert cause in printed.err
    assert name in printed.err
    assert printed.out == ""


def test_every_unsupported_operator_is_named(command):
    model = models.parse("(float[2] x) => (float[2] y) { h = mine.First(x) y = mine.Second(h) }")
    model.opset_import.add(domain="mine", version=1)
    onnx.save(model, "m.onnx")
    report = json.loads(command("inspect", "m.onnx", "--json", status=2).out)
    assert report["inputs"][0]["name"] == "x"
    for message in (command("run", "m.onnx", status=2).err, report["unsupported"]):
        assert "First" in message
        assert "Second" in message


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("run", "input 'x' (float32, (batch, 8)) is missing"),
        ("run -i z=1x8", "no input 'z'. The model's inputs are 'x'"),
        ("run -i x", "--input takes NAME="),
        ("run -i x=1x8xf16", "has type float16, but the model takes float32"),
        ("run -i x=1x7", "has shape (1, 7)"),
        ("run -i x=8", "of rank 1"),
        ("run -i x=1xx8", "neither a file nor a shape"),
        ("run -i x=99999999999x99999999999", "too large"),
        ("run -i x=absent.npy", "No such file"),
        ("run -i x=1x8 -o out.txt", "must end in .npz"),
        ("run -i x=1x8 -o absent/out.npz", "cannot write"),
        ("run --shape x", "--shape takes NAME=SIZES"),
        ("run --threads 0", "threads must be"),
        ("run --device tpu", "no device 'tpu'"),
        ("run --wrong", "No such option"),
        ("compile", "say what to write"),
        ("compile -o absent/m.kiln", "does not exist"),
        ("compile -o m.kiln --target avx513", "Did you mean 'avx512'"),
        ("inspect --stage parse", "The stages are"),
        ("bench --against tvm", "the engines are"),
    ],
)
def test_bad_usage(command, dense, arguments, cause):
    verb, *options = arguments.split()
    assert cause in command(verb, dense, *options, status=2).err


class Tripwire:
    def __reduce__(self):
        return pytest.fail, ("an input file was unpickled",)


def test_input_files_are_never_unpickled(command, dense, tmp_path):
    objects = np.array([Tripwire()])
    np.save("objects.npy", objects)
    np.savez("objects.npz", x=objects)
    (tmp_path / "pickle.npy").write_bytes(pickle.dumps(Tripwire()))
    assert "pickled" in command("run", dense, "-i", "x=objects.npy", status=2).err
    assert "pickled" in command("run", dense, "--inputs", "objects.npz", status=2).err
    assert "is not a .npy" in command("run", dense, "-i", "x=pickle.npy", status=2).err


def test_llvm_is_not_loaded_before_bench_starts_its_clock():
    assert "llvmlite.binding" not in models.python("import sys, tensorkiln.cli; print(*sys.modules)").split()


def test_as_a_module_with_one_message_and_no_traceback():
    arguments = [sys.executable, "-m", "tensorkiln", "run", "absent.onnx"]
    result = subprocess.run(arguments, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr == "error: the model file 'absent.onnx' does not exist.\n"


@pytest.mark.parametrize("name", ["run", "trace"])
def test_a_missing_input_says_how_to_give_it(command, dense, name):
    advice = re.search(r"or (--input \S+) for random values", command(name, dense, status=2).err)[1]
    assert command(name, dense, *advice.split()).out
