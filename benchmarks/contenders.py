"""The ways to run a model in int8: each engine's own quantiser, and every engine on the file from `kiln.quantize`."""

import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import xxhash

import tensorkiln as kiln
from benchmarks.engines import OURS, REFERENCE, TITLES, Options
from benchmarks.workloads import Feeds, calibration
from benchmarks.workloads.sources import cached
from tensorkiln import targets
from tensorkiln.diagnostics import peers


@dataclass(frozen=True)
class Subject:
    """A float model, whose quantised files are made on first use and kept under its name."""

    name: str
    path: Path
    samples: Callable[[], list[Feeds]]
    is_transformer: bool


@dataclass(frozen=True)
class Contender:
    engine: str
    mode: str
    open: Callable[[Subject], peers.Runner]

    @property
    def title(self) -> str:
        return f"{TITLES.get(self.engine, self.engine)}, {self.mode}"


def contenders(options: Options, is_transformer: bool) -> Iterator[Contender]:
    """Tensorkiln in fp32 comes first. ONNX Runtime advises its dynamic quantiser for transformers, and only those."""
    ours = partial(kiln.compile, threads=options.threads, target=options.target)
    calibrated = partial(by_tensorkiln, target=options.target)
    yield Contender(OURS, "fp32", lambda subject: ours(subject.path).run)
    yield Contender(OURS, 'precision="int8"', lambda subject: ours(subject.path, precision="int8").run)
    yield Contender(OURS, "kiln.quantize", lambda subject: ours(calibrated(subject)).run)

    def peer(engine: str, mode: str, quantize: Callable[[Subject], Path]) -> Contender:
        return Contender(engine, mode, lambda subject: peers.PEERS[engine](quantize(subject), options.threads))

    if REFERENCE in options.peers:
        yield peer(REFERENCE, "dynamic quantiser" if is_transformer else "static quantiser", by_onnxruntime)
    if "openvino" in options.peers:
        yield peer("openvino", "NNCF", by_nncf)
    for engine in options.peers:
        yield peer(engine, "the file from kiln.quantize", calibrated)


def by_tensorkiln(subject: Subject, target: str | None = None) -> Path:
    def quantize(folder: Path) -> None:
        result = kiln.quantize(subject.path, subject.samples(), target=target)
        print(f"{subject.name}: {result.message} Errors: {result.errors}", file=sys.stderr)
        folder.mkdir()
        result.save(folder / "model.onnx")

    chosen_for = (targets.named(target) if target else targets.host()).name
    # A folder, since a large model's weights lie in a second file.
    return cached(f"{subject.name}-kiln-{chosen_for}-{_quantizer_digest()}", quantize) / "model.onnx"


@cache
def _quantizer_digest() -> str:
    """A file from an earlier quantiser, or from other samples, says nothing of this one."""
    sources = [*sorted(Path(kiln.__file__).with_name("quantization").glob("*.py")), Path(calibration.__file__)]
    return xxhash.xxh32_hexdigest(b"".join(file.read_bytes() for file in sources))


def by_onnxruntime(subject: Subject) -> Path:
    def quantize(file: Path) -> None:
        from onnxruntime import quantization

        logging.disable(logging.WARNING)
        if subject.is_transformer:
            # Its ConvInteger is slower than its convolution in float.
            quantization.quantize_dynamic(subject.path, file, op_types_to_quantize=["MatMul"], per_channel=True)
            return
        samples = iter(subject.samples())

        class Reader(quantization.CalibrationDataReader):
            def get_next(self) -> Feeds | None:
                return next(samples, None)

        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(subject.path, file, Reader(), per_channel=True, activation_type=unsigned)

    return cached(f"{subject.name}-onnxruntime.onnx", quantize)


def by_nncf(subject: Subject) -> Path:
    def quantize(folder: Path) -> None:
        # An entry of None makes the import fail, and both then do without their telemetry.
        sys.modules.setdefault("openvino_telemetry", None)
        import nncf
        import openvino

        samples, kind = subject.samples(), nncf.ModelType.TRANSFORMER if subject.is_transformer else None
        model = openvino.Core().read_model(subject.path)
        quantized = nncf.quantize(model, nncf.Dataset(samples), model_type=kind, subset_size=len(samples))
        folder.mkdir()
        openvino.save_model(quantized, folder / "model.xml", compress_to_fp16=False)

    return cached(f"{subject.name}-nncf", quantize) / "model.xml"


def pytorch_conformer(threads: int, feeds: Feeds) -> peers.Runner:
    """The encoder as WeNet's own runtime has it: linear layers quantised dynamically, in frozen TorchScript."""
    import torch

    from benchmarks.exports import wenet

    torch.set_num_threads(threads)
    encoder = wenet.seeded_encoder(wenet.Sizes(), wenet.typical_features())
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        quantized = torch.ao.quantization.quantize_dynamic(encoder, {torch.nn.Linear})
        traced = torch.jit.freeze(torch.jit.trace(quantized, tuple(map(torch.from_numpy, feeds.values()))))

    @torch.inference_mode()
    def run(feeds: peers.Arrays) -> peers.Arrays:
        results = traced(*map(torch.from_numpy, feeds.values()))
        return {name: result.numpy() for name, result in zip(wenet.ENCODER_OUTPUTS, results, strict=True)}

    return run
