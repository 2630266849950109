"""Other engines behind one interface, each at its best settings for latency and with its telemetry off.

A peer's start-up is timed through this file, so loading it must import nothing else of Tensorkiln.
"""

import importlib
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn

from numpy import ndarray

Arrays = Mapping[str, ndarray[Any, Any]]
Runner = Callable[[Arrays], Arrays]
"""From inputs to outputs, by name. A peer may write over its outputs in the next call."""


def onnxruntime(model: Path, threads: int) -> Runner:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    library = _import("onnxruntime")
    library.disable_telemetry_events()
    options = library.SessionOptions()
    options.graph_optimization_level = library.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    options.log_severity_level = 3
    session = library.InferenceSession(str(model), options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda feeds: dict(zip(names, session.run(names, feeds), strict=True))


def openvino(model: Path, threads: int, *, in_fp32: bool = True) -> Runner:
    # An entry of None makes the import fail, and OpenVINO then does without its telemetry.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    if in_fp32:  # Left alone, OpenVINO computes in bf16 wherever the CPU can.
        settings["INFERENCE_PRECISION_HINT"] = "f32"
    compiled = _import("openvino").Core().compile_model(str(model), "CPU", settings)
    request = compiled.create_infer_request()
    # A tensor has a name for each place that it had in the source, so the one of the output is among several.
    names = [(name, index) for index, output in enumerate(compiled.outputs) for name in output.get_names()]

    def run(feeds: Arrays) -> Arrays:
        results = request.infer(feeds, share_inputs=True, share_outputs=True).to_tuple()
        return {name: results[index] for name, index in names}

    return run


PEERS: dict[str, Callable[[Path, int], Runner]] = {"onnxruntime": onnxruntime, "openvino": openvino}


def load(peer: str, model: Path, feeds: Arrays, threads: int) -> Runner:
    """Open an ONNX file in a peer and prove that it runs on `feeds`. Any failure becomes a `tensorkiln.Error`."""
    if peer not in PEERS:
        _refuse(f"'{peer}' is not a known engine. Choose from: {', '.join(PEERS)}.")
    try:
        run = PEERS[peer](model, threads)
        run(feeds)
    except ImportError as error:
        _refuse(f"{peer} cannot be imported ({error}). Install it with: pip install {peer}")
    except Exception as error:  # The peers' exceptions share no narrower base.
        _refuse(f"{peer} cannot run '{model}': {str(error).strip()}")
    return run


def _import(name: str) -> Any:
    library = importlib.import_module(name)
    if library.__name__ != name:
        raise ImportError(f"{library.__name__} stands in for it in this process")
    return library


def _refuse(message: str) -> NoReturn:
    from tensorkiln.errors import Error

    raise Error(message)
