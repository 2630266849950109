"""Eighteen workloads, each against its fastest peer, and the geometric mean of those ratios.

With `--target avx2` it takes the sixteen in fp32, against OpenVINO held to AVX2. ONNX Runtime cannot be held so.
"""

import argparse
import os
import statistics
import sys
from dataclasses import replace

from benchmarks import quantizers, report, speed, tables
from benchmarks.engines import OURS, TITLES, Options
from benchmarks.report import Result
from benchmarks.workloads import WORKLOADS

QUANTIZED_CONFORMER = "conformer-int8"
IN_INT8 = ("minilm-int8", QUANTIZED_CONFORMER)
IN_FP32 = (
    *("minilm-16", "minilm-128", "resnet50", "vit", "wav2vec2", "distilgpt2", "ocr-detector", "ocr-recognizer"),
    *("silero-vad", "piper", "conformer", "ddpm-unet", "sd15-unet", "sd15-vae-decoder", "detr", "t5-generate"),
)


def measure(name: str, options: Options) -> Result:
    """A streaming recogniser gets one thread. In int8, each engine brings its own quantiser."""
    options = replace(options, threads=1) if name.startswith("conformer") else options
    if name != QUANTIZED_CONFORMER:
        return speed.measure(WORKLOADS[name], options)
    result = quantizers.measure(WORKLOADS["conformer"], options)
    seconds = {title: figures["median_seconds"] for title, figures in result.figures.items()}
    peer = min((title for title in seconds if not title.startswith(TITLES[OURS])), key=seconds.get)
    times = {OURS: seconds[f"{TITLES[OURS]}, kiln.quantize"], peer.partition(",")[0]: seconds[peer]}
    return replace(result, workload=name, figures={engine: {"median_seconds": time} for engine, time in times.items()})


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scorecard", description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"default: {' '.join(IN_FP32 + IN_INT8)}")
    parser.add_argument("--target", choices=["avx2"])
    parser.add_argument("--seconds", type=float, default=10, metavar="S", help="for each (default: %(default)s)")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - {*IN_FP32, *IN_INT8}:
        parser.error(f"there is no workload '{unknown.pop()}'")
    options, names = Options(tuple(TITLES), 2, arguments.target, arguments.seconds), IN_FP32 + IN_INT8
    if arguments.target:
        # With only the first, OpenVINO mixes in AVX-512 of its own, and can crash.
        os.environ["ONEDNN_MAX_CPU_ISA"] = os.environ["OV_CPU_MAX_ISA"] = "AVX2"
        options, names = replace(options, engines=(OURS, "openvino")), IN_FP32

    results, ratios = [], []
    for name in arguments.workloads or names:
        results.append(measure(name, options))
        ratios.append(tables.against_peers(results[-1].figures))
        print(f"{name}: {ratios[-1]:.2f}", file=sys.stderr)
    status = report.finish("speed", speed.LEGEND, results, peers=options.peers, machine=None, target=options.target)
    mean = statistics.geometric_mean(ratios)
    print(f"\nThe geometric mean of {len(ratios)} is {mean:.2f}; the least is {min(ratios):.2f}.")
    return status


if __name__ == "__main__":
    sys.exit(main())
