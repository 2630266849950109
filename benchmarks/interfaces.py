"""One model through every interface, on a small and a large input, in each precision.

The first time is that of a call from Python, and each other interface's is given as a multiple of it. The server is
called on loopback, and the time includes neither the client's encoding nor its decoding. `kiln run` is a whole process
with a warm cache, from a file to a file.
"""

import argparse
import compileall
import http.client
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import torch
from torch import nn

import tensorkiln as kiln
from benchmarks import report
from benchmarks.engines import OURS
from benchmarks.workloads.sources import cached
from tensorkiln import ort
from tensorkiln.diagnostics.benchmark import relative_error, time_interleaved
from tensorkiln.serve.open_inference import HEADER_LENGTH
from tensorkiln.settings import PRECISION_VARIABLE

#: The most that an interface may differ from Python. PyTorch's graph is another one, so other layers may be rounded.
TOLERANCES = {"fp32": 1e-4, "int16": 3e-3, "bf16": 3e-2, "int8": 0.1}
KILN = sys.executable, "-m", "tensorkiln"


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norms, self.qkv = nn.ModuleList(nn.LayerNorm(width) for _ in range(2)), nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(nn.Linear(width, 7 * width // 2), nn.GELU(), nn.Linear(7 * width // 2, width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.qkv(self.norms[0](x)).unflatten(-1, (3, -1, 40)).permute(2, 0, 3, 1, 4)
        x = x + self.out(nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
        return x + self.feed_forward(self.norms[1](x))


def tagger() -> nn.Module:
    return nn.Sequential(nn.Linear(72, 280), *(Block(280) for _ in range(3)), nn.Linear(280, 41))


def denoiser() -> nn.Module:
    layers = nn.Conv2d(3, 24, 5, 2, 2), nn.Conv2d(24, 56, 3, padding=1), nn.Conv2d(56, 24, 1)
    return nn.Sequential(*(x for layer in layers for x in (layer, nn.SiLU())), nn.ConvTranspose2d(24, 3, 2, 2))


#: Each with its title, and a small and a large input's shape.
CASES = {
    "tagger": ("A transformer of 3 million parameters", tagger, [(1, 11, 72), (6, 450, 72)]),
    "denoiser": ("A small image filter", denoiser, [(1, 3, 36, 52), (1, 3, 720, 1000)]),
}


def exported(name: str, module: nn.Module) -> Path:
    small, large = CASES[name][2]
    dynamic = {axis: f"size{axis}" for axis in range(len(small)) if not axis or small[axis] != large[axis]}
    ports = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": {"x": dynamic}}
    return cached(f"{name}.onnx", lambda x: torch.onnx.export(module, torch.zeros(small), x, dynamo=False, **ports))


def posting(connection: http.client.HTTPConnection, x: np.ndarray, *, is_binary: bool) -> tuple[Callable, Callable]:
    """What makes the request, and what decodes its reply."""
    given = {"parameters": {"binary_data_size": x.nbytes}} if is_binary else {"data": x.ravel().tolist()}
    inputs = [{"name": "x", "shape": x.shape, "datatype": "FP32"} | given]
    head = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": is_binary}}).encode()
    body, headers = head + x.tobytes() * is_binary, {HEADER_LENGTH: len(head)}

    def post() -> tuple[http.client.HTTPResponse, bytes]:
        connection.request("POST", "/v2/models/model/infer", body, headers)
        return (response := connection.getresponse()), response.read()

    def decode(response: http.client.HTTPResponse, reply: bytes) -> np.ndarray:
        if is_binary:
            return np.frombuffer(reply[int(response.headers[HEADER_LENGTH]) :], np.float32)
        return np.array(json.loads(reply)["outputs"][0]["data"])

    return post, decode


def measure(name: str, precision: str, threads: int, seconds: float, stack: ExitStack) -> Iterator[report.Result]:
    (title, make, shapes), rounding = CASES[name], None if precision == "fp32" else precision
    torch.manual_seed(0)
    file, folder = exported(name, module := make().eval()), Path(stack.enter_context(tempfile.TemporaryDirectory()))
    flags = ["--precision", precision] * bool(rounding)

    model = kiln.compile(file, precision=rounding, threads=threads)
    os.environ[PRECISION_VARIABLE], session_options = rounding or "", ort.SessionOptions()
    session_options.intra_op_num_threads = threads
    session = ort.InferenceSession(file, session_options)
    torch.compiler.reset()
    compiled = torch.compile(module, backend="tensorkiln", options={"precision": rounding, "threads": threads})
    subprocess.run([*KILN, "compile", file, "--c-library", folder, *flags], check=True, capture_output=True)
    sources = Path(__file__).with_suffix(".c"), folder / "model.o"
    subprocess.run(["cc", "-O2", f"-I{folder}", *sources, "-pthread", "-lm", "-o", folder / "program"], check=True)
    flags += ["--threads", str(threads)]
    command = [*KILN, "serve", file, "--port", "0", "--name", "model", "--max-body", "100MB", *flags]
    server = stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
    stack.callback(server.terminate)
    address = next(line for line in server.stderr if line.startswith("Serving at")).split("//")[1].strip()

    for shape in shapes:
        x = np.random.default_rng(0).standard_normal(shape, np.float32)
        x.tofile(folder / "x")
        np.save(folder / "x.npy", x)
        connections = [stack.enter_context(closing(http.client.HTTPConnection(address))) for _ in range(2)]
        (binary, from_binary), (text, from_text) = (
            posting(each, x, is_binary=not number) for number, each in enumerate(connections)
        )
        run = [*KILN, "run", file, "--input", f"x={folder / 'x.npy'}", "-o", folder / "y.npy", *flags]
        calls = {
            OURS: lambda x=x: model(x),
            "The drop-in": lambda x=x: session.run(None, {"x": x})[0],
            "torch.compile": lambda x=torch.from_numpy(x): compiled(x),  # noqa: B008
            "Server, binary": binary,
            "Server, JSON": text,
            "kiln run": lambda run=run: subprocess.run(run, check=True, capture_output=True),
        }
        outputs = {way: call() for way, call in reversed(calls.items())}
        times = {way: timing.median for way, timing in time_interleaved(calls, seconds, min_rounds=2).items()}
        program = [folder / "program", folder / "model.weights", threads, folder / "x", folder / "y", 0.3, *shape]
        times["C library"] = statistics.median(map(float, subprocess.check_output(list(map(str, program))).split()))
        outputs["Server, binary"] = from_binary(*outputs["Server, binary"])
        outputs["Server, JSON"] = from_text(*outputs["Server, JSON"])
        outputs |= {"kiln run": np.load(folder / "y.npy"), "C library": np.fromfile(folder / "y", np.float32)}
        size, figures = "×".join(map(str, shape)), {way: {"median_seconds": each} for way, each in times.items()}
        result = report.Result(f"{name}-{precision}-{size}", f"{title}, {size}, {precision}", figures)
        for way, y in outputs.items():
            if not (error := relative_error(np.asarray(y).ravel(), outputs[OURS].ravel())) <= TOLERANCES[precision]:
                result.fail(OURS, f"{way} is {error:.1e} from Python.")
        yield result


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.interfaces", description=__doc__)
    parser.add_argument("--precisions", nargs="+", choices=TOLERANCES, default=list(TOLERANCES))
    parser.add_argument("--threads", type=int, default=2)
    (names, arguments), results = report.parse_cases(parser, CASES, seconds=3), []
    # An installed package has its bytecode compiled, and a checkout may not.
    compileall.compile_dir(Path(kiln.__file__).parent, quiet=2)
    torch.set_grad_enabled(False)
    torch.set_num_threads(threads := arguments.threads)
    for name in names:
        for precision in arguments.precisions:
            with ExitStack() as stack:
                results += measure(name, precision, threads, arguments.seconds, stack)
    legend = __doc__.strip()
    return report.finish("interfaces", legend, results, peers=["torch"], machine=arguments.record, threads=threads)


if __name__ == "__main__":
    sys.exit(main())
