"""The engines under test, and what the command line says of how to run them."""

from dataclasses import dataclass
from pathlib import Path

import tensorkiln as kiln
from benchmarks.workloads import Feeds
from tensorkiln.diagnostics import peers

OURS = "tensorkiln"
REFERENCE = "onnxruntime"
LLAMA_CPP = "llama-cpp-python"
#: With its default precision, which is bf16 on a CPU that has it. Only `speed` and `precisions` run it.
AS_INSTALLED = "openvino-as-installed"
TITLES = {OURS: "Tensorkiln", REFERENCE: "ONNX Runtime", "openvino": "OpenVINO", AS_INSTALLED: "OpenVINO as installed"}


@dataclass(frozen=True)
class Options:
    engines: tuple[str, ...]
    threads: int
    target: str | None
    seconds: float
    """The time to spend measuring each workload."""

    @property
    def peers(self) -> list[str]:
        return [engine for engine in self.engines if engine not in (OURS, AS_INSTALLED)]


def load(engine: str, model: Path, feeds: Feeds, options: Options) -> peers.Runner:
    if engine == OURS:
        return kiln.compile(model, threads=options.threads, target=options.target).run
    if engine == AS_INSTALLED:
        try:
            (run := peers.openvino(model, options.threads, in_fp32=False))(feeds)
        except RuntimeError as error:
            raise kiln.Error(f"it cannot run '{model}': {str(error).strip()}") from None
        return run
    return peers.load(engine, model, feeds, options.threads)


def reference_outputs(model: Path, feeds: Feeds) -> peers.Arrays:
    return peers.load(REFERENCE, model, feeds, threads=1)(feeds)
