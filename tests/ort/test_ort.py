"""`tensorkiln.ort` against the real ONNX Runtime: most tests run on both."""

import gc
import json
import queue
import re
import subprocess
import sys
import threading
from pathlib import Path
from types import ModuleType

import numpy as np
import onnx
import onnxruntime
import pytest

import tensorkiln as kiln
import tensorkiln.ort

X = np.arange(6, dtype=np.float32).reshape(1, 3, 2)
W = np.array([1, 2], np.float32)
HEADER = (
    '<ir_version: 10, opset_import: ["": 21], producer_name: "maker", doc_string: "text", metadata_props: ["a": "b"]>'
)


def serialized(text):
    return onnx.parser.parse_model(f"{HEADER} {text}").SerializeToString()


MODEL = serialized("""g(float[N, ?, 2] x, float[2] w) => (float[N, ?, 2] y, int64[3] a) <float[2] w = {1, 2}> {
    y = Add(x, w)  a = Shape(x)
}""")


@pytest.fixture(params=[tensorkiln.ort, onnxruntime], ids=["ours", "theirs"])
def ort(request):
    return request.param


@pytest.fixture
def errors(ort):
    return ort.capi.onnxruntime_pybind11_state


@pytest.fixture
def session(ort):
    return ort.InferenceSession(MODEL, providers=["CPUExecutionProvider"])


def described(arguments):
    return [(argument.name, argument.type, argument.shape) for argument in arguments]


def test_inputs_and_outputs_are_described(session):
    assert described(session.get_inputs()) == [("x", "tensor(float)", ["N", None, 2])]
    assert described(session.get_outputs()) == [("y", "tensor(float)", ["N", None, 2]), ("a", "tensor(int64)", [3])]
    assert described(session.get_overridable_initializers()) == [("w", "tensor(float)", [2])]


def test_types_are_named_alike():
    types = ["double", "float16", "bfloat16", "uint8", "int16", "bool", "float8e4m3fn", "float8e5m2fnuz"]
    declared = [*(f"{name}[2]" for name in types), "seq(int32[2])", "optional(float[2])", "optional(seq(float[2]))"]
    inputs, outputs = (", ".join(f"{type} {side}{n}" for n, type in enumerate(declared)) for side in "xy")
    model = serialized(
        f"g({inputs}) => ({outputs}) {{ {' '.join(f'y{n} = Identity(x{n})' for n in range(len(declared)))} }}"
    )
    ours, theirs = (engine.InferenceSession(model) for engine in (tensorkiln.ort, onnxruntime))
    assert described(ours.get_inputs() + ours.get_outputs()) == described(theirs.get_inputs() + theirs.get_outputs())


def test_metadata_is_alike():
    ours, theirs = (engine.InferenceSession(MODEL).get_modelmeta() for engine in (tensorkiln.ort, onnxruntime))
    assert ours.custom_metadata_map == {"a": "b"}
    for name in filter(lambda name: not name.startswith("_"), dir(theirs)):
        assert getattr(ours, name) == getattr(theirs, name), name


def test_options_and_enumerations_have_the_same_values():
    for kind in ("SessionOptions", "RunOptions"):
        ours, theirs = (getattr(engine, kind)() for engine in (tensorkiln.ort, onnxruntime))
        for name in dir(theirs):
            if not name.startswith("_") and not callable(value := getattr(theirs, name)):
                assert getattr(ours, name) == getattr(value, "value", value), name
    for kind in ("GraphOptimizationLevel", "ExecutionMode", "ExecutionOrder", "OrtAllocatorType", "OrtMemType"):
        ours, theirs = (getattr(engine, kind).__members__ for engine in (tensorkiln.ort, onnxruntime))
        assert ours == {name: int(member) for name, member in theirs.items()}


@pytest.mark.parametrize(("names", "order"), [(None, "ya"), ([], "ya"), (["a", "y"], "ay"), (["y", "y"], "yy")])
def test_outputs_come_in_the_order_asked_for(session, names, order):
    results, expected = session.run(names, {"x": X}), {"y": X + W, "a": np.array(X.shape)}
    assert isinstance(results, list)
    for result, name in zip(results, order, strict=True):
        np.testing.assert_array_equal(result, expected[name], strict=True)


def test_inputs_may_be_lists_strided_arrays_or_values(ort, session):
    for x in (X.tolist(), np.repeat(X, 2, 2)[..., ::2], ort.OrtValue.ortvalue_from_numpy(X)):
        np.testing.assert_array_equal(session.run(["y"], {"x": x})[0], X + W, strict=True)


def test_an_initialiser_may_be_fed_or_replaced(ort, session):
    np.testing.assert_array_equal(session.run(["y"], {"x": X, "w": -W})[0], X - W)
    np.testing.assert_array_equal(session.run(["y"], {"x": X})[0], X + W)
    options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(3 * W)
    options.add_initializer("w", value)
    np.testing.assert_array_equal(ort.InferenceSession(MODEL, options).run(["y"], {"x": X})[0], X + 3 * W)


def test_an_output_that_is_listed_twice_is_given_twice(ort):
    session = ort.InferenceSession(serialized("g(float[2] x) => (float[2] y, float[2] y) { y = Neg(x) }"))
    assert [y.tolist() for y in session.run(None, {"x": W})] == [[-1, -2]] * 2


def test_bad_runs_raise_the_same_errors(session, errors):
    with pytest.raises(ValueError, match=r"Required inputs \(\['x'\]\) are missing"):
        session.run(None, {})
    for names, feeds in [
        (["z"], {"x": X}),
        (None, {"x": X, "z": X}),
        (None, {"x": X[0]}),
        (None, {"x": X.astype(int)}),
    ]:
        with pytest.raises(errors.InvalidArgument, match=r"^\[ONNXRuntimeError\] : 2 : INVALID_ARGUMENT"):
            session.run(names, feeds)


def test_bad_models_raise_the_same_errors(ort, errors, tmp_path):
    with pytest.raises(errors.NoSuchFile):
        ort.InferenceSession(tmp_path / "missing.onnx")
    with pytest.raises(errors.InvalidProtobuf):
        ort.InferenceSession(b"junk")
    with pytest.raises(errors.InvalidGraph):
        ort.InferenceSession(serialized("g(float[2] x) => (float[2] y) { y = Add(x) }"))
    with pytest.raises(TypeError):
        ort.InferenceSession(3)


def test_providers(ort):
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        session = ort.InferenceSession(MODEL, providers=[("CUDAExecutionProvider", {}), ("CPUExecutionProvider", {})])
    session.set_providers(["CPUExecutionProvider"], [{}])
    assert session.get_providers() == ["CPUExecutionProvider"]
    assert session.get_provider_options() == {"CPUExecutionProvider": {}}
    assert "CPUExecutionProvider" in ort.get_available_providers()
    assert ort.get_device() == "CPU"


def test_session_options(ort, tmp_path):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.optimized_model_filepath = 1, str(tmp_path / "optimized.onnx")
    options.add_session_config_entry("session.some_key", "1")
    options.add_free_dimension_override_by_name("N", 1)
    options.add_free_dimension_override_by_name("unknown", 4)
    session = ort.InferenceSession(MODEL, sess_options=options)
    assert session.get_inputs()[0].shape == [1, None, 2]
    assert session.get_session_options().get_session_config_entry("session.some_key") == "1"
    np.testing.assert_array_equal(ort.InferenceSession(tmp_path / "optimized.onnx").run(["y"], {"x": X})[0], X + W)
    with pytest.raises(RuntimeError):
        options.get_session_config_entry("other")
    with pytest.raises(AttributeError):
        options.misspelt = 1


def test_a_scalar_input_takes_any_rank(ort):
    session = ort.InferenceSession(
        serialized("g(float[2] x, float k) => (float[2] y, float n) { y = Mul(x, k)  n = Neg(k) }")
    )
    for k in (np.array(3, np.float32), np.float32([3]), W):
        y, n = session.run(None, {"x": W, "k": k})
        np.testing.assert_array_equal(y, W * k, strict=True)
        np.testing.assert_array_equal(n, -k, strict=True)


def test_a_feed_that_is_none_is_left_out(session):
    np.testing.assert_array_equal(session.run(["y"], {"x": X, "speaker": None, "w": None})[0], X + W)


@pytest.mark.parametrize("way", ["folder", "memory"])
def test_a_model_in_bytes_finds_its_external_data(ort, tmp_path, way):
    model = onnx.load_from_string(serialized("g(float[2] x) => (float[2] y) { t = Mul(x, v)  y = Add(t, w) }"))
    model.graph.initializer.extend([onnx.numpy_helper.from_array(W * 5, "v"), onnx.numpy_helper.from_array(W, "w")])
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="data", size_threshold=0)
    options, data = ort.SessionOptions(), (tmp_path / "data").read_bytes()
    if way == "folder":
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(tmp_path))
    else:
        options.add_external_initializers_from_files_in_memory(["data"], [data], [len(data)])
    assert ort.InferenceSession((tmp_path / "model.onnx").read_bytes(), options).run(None, {"x": W})[0].tolist() == [
        6,
        22,
    ]


def test_profiling_writes_a_trace_of_the_runs_so_far(ort, tmp_path):
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "trace")
    session = ort.InferenceSession(
        serialized("g(float[N, 3, 2] x) => (float[N, 3, 2] y) { [soft] y = Softmax(x) }"), options
    )
    for _ in range(3):
        session.run(None, {"x": X})
    path = Path(session.end_profiling())
    session.run(None, {"x": X})
    assert list(tmp_path.glob("trace_*.json")) == [path]
    events = json.loads(path.read_text())
    runs, nodes = ([each for each in events if each["name"] == name] for name in ("model_run", "soft_kernel_time"))
    assert len(runs) == len(nodes) == 3
    for run, node in zip(runs, nodes, strict=True):
        assert (run["cat"], node["cat"], node["ph"], node["args"]["op_name"].lower()) == (
            "Session",
            "Node",
            "X",
            "softmax",
        )
        assert run["ts"] <= node["ts"] <= node["ts"] + node["dur"] <= run["ts"] + run["dur"] + 1


def test_a_trace_is_written_when_its_session_goes(ort, tmp_path):
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "trace")
    ort.InferenceSession(MODEL, options).run(None, {"x": X})
    gc.collect()
    (path,) = tmp_path.iterdir()
    assert "model_run" in [each["name"] for each in json.loads(path.read_text())]


def test_devices_and_allocators(ort):
    (cpu,) = [each for each in ort.get_ep_devices() if each.ep_name == "CPUExecutionProvider"]
    options = ort.SessionOptions()
    assert not options.has_providers()
    options.add_provider_for_devices([cpu], {})
    assert options.has_providers()
    assert cpu.device.type == ort.OrtHardwareDeviceType.CPU
    memory = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    assert ort.OrtArenaCfg(8, 0, -1, -1).max_mem == ort.OrtArenaCfg({"max_mem": 8}).max_mem == 8
    session = ort.InferenceSession(MODEL, options)
    assert [each.name for each in session.get_output_memory_infos()] == [memory.name] * 2
    assert ort.OrtDevice.make("cpu", 0).device_type() == 0
    copy = session.create_ortvalue_from_shape_and_type([2], np.float32, "cpu")
    copy.update_inplace(W)
    np.testing.assert_array_equal(copy.numpy(), W)


def test_the_public_names_that_are_missing_are_those_that_the_manual_lists():
    def public(owner):
        return {name for name in dir(owner) if name[0] != "_" and not isinstance(getattr(owner, name), ModuleType)}

    missing = public(onnxruntime) - public(tensorkiln.ort) - {"import_capi_exception"}
    for name in ("InferenceSession", "IOBinding", "OrtValue", "RunOptions", "SessionOptions"):
        missing |= public(getattr(onnxruntime, name)) - public(getattr(tensorkiln.ort, name))
    subjects = (
        "adapter|sparse|ModelPackage|compile|context|assign|tuning|captured|ortvaluevector|epdevices|cancellation"
        "|VendorId|SyncStream|ExternalInitializerInfo"
    )
    assert not {name for name in missing if not re.search(subjects, name, re.IGNORECASE)}


def test_terminate_ends_an_endless_run(ort, errors):
    session = ort.InferenceSession(
        serialized("""g(float[2] x, bool c) => (float[2] y) {
            y = Loop("", c, x) <body = b(int64 i, bool on, float[2] s) => (bool more, float[2] t) {
                more = Identity(on)  t = Sin(s)
            }>
        }""")
    )
    options = ort.RunOptions()
    options.add_run_config_entry("key", "value")
    np.testing.assert_array_equal(session.run(None, {"x": W, "c": np.array(False)}, options)[0], W)
    threading.Timer(0.1, setattr, (options, "terminate", True)).start()
    with pytest.raises(errors.Fail, match="terminate"):
        session.run(None, {"x": W, "c": np.array(True)}, options)


def test_run_async(ort):
    options, answers = ort.SessionOptions(), queue.Queue()
    options.intra_op_num_threads = 2
    session = ort.InferenceSession(MODEL, options)
    session.run_async(["y"], {"x": X}, lambda *answer: answers.put(answer), "mine")
    (y,), user_data, error = answers.get(timeout=60)
    np.testing.assert_array_equal(y, X + W)
    assert (user_data, error) == ("mine", "")


def test_values(ort, session):
    array = X.copy()
    value = ort.OrtValue.ortvalue_from_numpy(array)
    assert (value.shape(), value.data_type(), value.element_type()) == ([1, 3, 2], "tensor(float)", 1)
    assert (value.data_ptr(), value.device_name(), value.is_tensor()) == (array.ctypes.data, "cpu", True)
    value.update_inplace(-X)
    np.testing.assert_array_equal(session.run_with_ort_values(["y"], {"x": value})[0].numpy(), W - X)
    assert ort.OrtValue.ortvalue_from_shape_and_type([2], onnx.TensorProto.INT16).numpy().dtype == np.int16


def test_io_binding_reads_and_writes_the_programs_memory(session):
    x, y, binding = X.copy(), np.zeros_like(X), session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("a")
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    for _ in range(2):
        x += 1
        session.run_with_iobinding(binding)
        np.testing.assert_array_equal(y, x + W)
    assert [value.shape() for value in binding.get_outputs()] == [[3], [1, 3, 2]]
    assert binding.copy_outputs_to_cpu()[0].tolist() == [1, 3, 2]
    with pytest.raises(RuntimeError):
        binding.bind_cpu_input("z", x)


def test_a_value_may_be_bound_as_input_and_output(ort, session):
    value, binding = ort.OrtValue.ortvalue_from_numpy(X.copy()), session.io_binding()
    binding.bind_ortvalue_input("x", value)
    binding.bind_ortvalue_output("y", value)
    session.run_with_iobinding(binding)
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal(value.numpy(), X + 2 * W)


@pytest.mark.parametrize(("variable", "error"), [("DEVICE", kiln.DeviceError), ("PRECISION", kiln.InputError)])
def test_the_environment_chooses_device_and_precision(monkeypatch, variable, error):
    monkeypatch.setenv(f"TENSORKILN_{variable}", "abacus")
    with pytest.raises(error, match="abacus"):
        tensorkiln.ort.InferenceSession(MODEL)


def test_a_script_runs_unchanged_and_a_warm_start_loads_no_compiler(tmp_path):
    (tmp_path / "model.onnx").write_bytes(MODEL)
    tensorkiln.ort.InferenceSession(tmp_path / "model.onnx")
    (tmp_path / "neighbour.py").write_text("import onnxruntime")
    (tmp_path / "script.py").write_text("""
import importlib.metadata, importlib.util, json, sys
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
from neighbour import onnxruntime

assert __name__ == "__main__" and importlib.util.find_spec("onnxruntime")
assert importlib.metadata.version("onnxruntime") == onnxruntime.__version__
session = onnxruntime.InferenceSession(sys.argv[1])
assert session.get_modelmeta().custom_metadata_map and session.get_inputs()
(y,) = session.run(["y"], {"x": [[[1, 1]]]})
print(json.dumps([InvalidArgument.__module__, y.tolist(), sorted({"onnx", "tensorkiln.ops"} & set(sys.modules))]))
sys.exit(3)
""")
    command = [sys.executable, "-m", "tensorkiln.ort", tmp_path / "script.py", tmp_path / "model.onnx"]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert process.returncode == 3, process.stderr
    assert json.loads(process.stdout) == ["tensorkiln.ort.errors", [[[2, 3]]], []]
