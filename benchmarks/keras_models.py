"""Keras networks beside each of TensorFlow's ways to run them, and beside Tensorkiln on their twins from PyTorch."""

import argparse
import sys
from functools import partial

import keras
import tensorflow as tf

import tensorkiln as kiln
import tensorkiln.keras
from benchmarks import report
from benchmarks.agreement import Standard
from benchmarks.engines import OURS
from benchmarks.report import Result
from benchmarks.workloads import TOLERANCE, keras_networks
from benchmarks.workloads.keras_networks import NETWORKS
from tensorkiln.diagnostics.benchmark import time_interleaved
from tensorkiln.runtime.system import usable_cores

INSTALLED, FROM_ONNX = f"{OURS}-predict", f"{OURS}-onnx"
LEGEND = (
    "The median time of a call on a batch of one, whose size is dynamic for Tensorkiln and fixed for TensorFlow.\n"
    "The ratio is the time of TensorFlow's fastest way over Tensorkiln's. The error is the distance from its outputs, "
    "in relative norm."
)


def measure(name: str, threads: int, seconds: float) -> Result:
    network, result = NETWORKS[name], Result(name, NETWORKS[name].title)
    model, x = keras.saving.load_model(keras_networks.path(name)), network.inputs(1)
    compiled, tensor = kiln.compile(model, threads=threads), tf.constant(x)
    graph, xla = (tf.function(partial(model, training=False), jit_compile=each) for each in (False, True))
    keras_predict = model.predict
    tensorkiln.keras.install(device="cpu", threads=threads)
    calls = {
        OURS: partial(compiled, x),
        INSTALLED: partial(model.predict, x, verbose=0),
        "tf.function": lambda: graph(tensor).numpy(),
        "xla": lambda: xla(tensor).numpy(),
        "predict": partial(keras_predict, x, verbose=0),
    }
    tensorkiln.keras.uninstall()
    if network.twin:
        file, feeds = network.twin()
        calls[FROM_ONNX] = partial(kiln.compile(file, threads=threads).run, feeds)
    outputs = {engine: call() for engine, call in calls.items()}
    for engine, timing in time_interleaved(calls, seconds).items():
        result.figures[engine] = {"median_seconds": timing.median, "calls": len(timing.calls), "bursts": timing.bursts}
    standard = Standard("TensorFlow's", {"y": outputs["tf.function"]}, TOLERANCE)
    result.figures[OURS]["error"] = result.check(OURS, standard, *({"y": calls[each]()} for each in (OURS, INSTALLED)))
    return result


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.keras_models", description=__doc__)
    names, arguments = report.parse_cases(parser, NETWORKS, seconds=12)
    # XLA takes every core that the process may use, so `taskset` is what sets the threads of all.
    threads = usable_cores()
    results = [measure(name, threads, arguments.seconds) for name in names]
    peers = ["keras", "tensorflow", "tensorflow-cpu"]
    return report.finish("keras_models", LEGEND, results, peers=peers, machine=arguments.record, threads=threads)


if __name__ == "__main__":
    sys.exit(main())
