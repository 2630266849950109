"""Writes docs/performance.md, the README's figures and its chart from the results file: `python -m benchmarks.publish`.

The page's prose is in `performance.md.in`, where `{{benchmark}}` stands for that benchmark's table on each machine.
"""

import re
import statistics
from collections import Counter
from collections.abc import Iterable, Mapping
from html import escape
from itertools import chain
from pathlib import Path
from textwrap import fill

from benchmarks import tables
from benchmarks.engines import AS_INSTALLED, LLAMA_CPP, OURS, REFERENCE, TITLES
from benchmarks.report import Record, read_records
from benchmarks.workloads import WORKLOADS
from benchmarks.workloads.sources import PROJECT

TEMPLATE = Path(__file__).with_name("performance.md.in")
PAGE, CHART, README = PROJECT / "docs" / "performance.md", PROJECT / "docs" / "latency.svg", PROJECT / "README.md"
#: The machines whose figures the README gives.
CPU, GPUS = "Zen 5", ("H100", "H200")

_HEADLINE = re.compile(r"(?<=<!-- Written by `python -m benchmarks.publish`. -->\n).*?(?=<!-- End. -->)", re.DOTALL)
_SOFTWARE = TITLES | {"python": "Python", "torch": "PyTorch", "nncf": "NNCF", "jax": "JAX", "flax": "Flax"}
_SOFTWARE |= {"keras": "Keras", "tensorflow": "TensorFlow", "tensorflow-cpu": "TensorFlow", "ai-edge-litert": "LiteRT"}
_SOFTWARE |= {name: name for name in (LLAMA_CPP, "diffusers", "transformers")}

# The chart has no background, and cannot know the page's. Each colour has a contrast of 4 to white and to black.
_INK, _BAR, _SECOND_BAR = "#777d85", "#d4601c", "#3b7dd8"
_WIDTH, _LABELS, _LONGEST_BAR, _TOP, _ROW = 920, 500, 330, 48, 28
#: A longer bar is cut, since it would leave the others too short to compare.
_MAX_DRAWN_RATIO = 4


def section_of(record: Record) -> str:
    if record.benchmark == "speed" and WORKLOADS[record.workload].is_quantized:
        return "speed of quantized files"
    return record.benchmark


def select(records: Iterable[Record], section: str, machine: str) -> list[Record]:
    """Those for the machine's own target."""
    return [each for each in records if (section_of(each), each.machine, each.target) == (section, machine, None)]


def machines(records: list[Record]) -> str:
    rows = []
    for machine in dict.fromkeys(record.machine for record in records):
        own = [record for record in records if record.machine == machine]
        software = sorted({f"{_SOFTWARE[name]} {version}" for each in own for name, version in each.software.items()})
        commits = dict.fromkeys(record.commit for record in own if record.commit)
        row = {"Machine": machine, "Hardware": own[0].hardware, "Software": ", ".join(software)}
        rows.append(row | {"Tensorkiln at": ", ".join(commits)})
    return tables.markdown(rows)


def section(records: list[Record], name: str) -> str:
    own, parts = [record for record in records if section_of(record) == name], []
    for machine in dict.fromkeys(record.machine for record in own):
        measured, rows = [record for record in own if record.machine == machine], []
        ((usual_threads, _),) = Counter(record.threads for record in measured).most_common(1)
        for record in measured:
            label = record.title + f", for `{record.target}`" * bool(record.target)
            label += f", {_threads(record.threads)}" * (record.threads != usual_threads)
            cells = tables.TABLES[record.benchmark](record.figures)
            rows += [{"Workload": "" if place else label} | row for place, row in enumerate(cells)]
        parts += [f"**{machine}**" + (f", {_threads(usual_threads)}" if usual_threads else ""), tables.markdown(rows)]
    return "\n\n".join(parts)


def _threads(count: int | None) -> str:
    return "one thread" if count == 1 else f"{count} threads"


def page(records: list[Record]) -> str:
    def table(match: re.Match[str]) -> str:
        return machines(records) if match[1] == "machines" else section(records, match[1])

    text = TEMPLATE.read_text(encoding="utf-8")
    if missing := {section_of(record) for record in records} - set(re.findall(r"{{(.+?)}}", text)):
        raise LookupError(f"{TEMPLATE.name} has no place for {', '.join(sorted(missing))}")
    return re.sub(r"{{(.+?)}}", table, text)


def headline(records: list[Record]) -> str:
    def row(work: str, rival: str, ratios: Iterable[float | None]) -> tables.Row:
        known = sorted(filter(None, ratios))
        mean, span = statistics.geometric_mean(known), f"{known[0]:.2f}× to {known[-1]:.2f}×"
        wins = f"{sum(ratio > 1 for ratio in known)} of {len(known)}"
        return {"Work": work, "Beside": rival, "Faster in": wins, "Mean": f"{mean:.2f}×", "Range": span}

    def figures(name: str, machine: str = CPU) -> list[tables.Figures]:
        return [record.figures for record in select(records, name, machine)]

    fp32, against = figures("speed"), tables.against_peers
    on_gpu = [each for machine in GPUS for each in figures("gpu", machine)]
    narrow = figures("precisions")
    calibrated = (against(each, f"{TITLES[OURS]}, kiln.quantize") for each in figures("quantizers"))
    steps = (against(each, "train_step") for each in figures("training"))

    def rates(name: str, key: str, peer: str = LLAMA_CPP) -> Iterable[float]:
        return (each[OURS][key] / each[peer][key] for each in figures(name))

    rows = [
        row("CPU, fp32", "the faster of ONNX Runtime and OpenVINO, **held to fp32**", map(against, fp32)),
        row("CPU, fp32", "OpenVINO **as installed**, in bf16", (tables.ratio(x, [AS_INSTALLED]) for x in fp32)),
        row("CPU, int16", "the faster peer, held to fp32", (against(x, f"{OURS}-int16") for x in narrow)),
        row("CPU, int16", "OpenVINO as installed", (tables.ratio(x, [AS_INSTALLED], f"{OURS}-int16") for x in narrow)),
        row("CPU, bf16", "OpenVINO as installed", (tables.ratio(x, [AS_INSTALLED], f"{OURS}-bf16") for x in narrow)),
        row("CPU, int8", "the fastest peer's int8", calibrated),
        row("CPU, `torch.compile`", "Inductor", map(against, figures("inductor"))),
        row("CPU, `train_step`", "the fastest of eager PyTorch and Inductor", steps),
        row("CPU, Keras", "the fastest of `tf.function`, XLA and `predict`", map(against, figures("keras_models"))),
        row("CPU, JAX", "`jax.jit`", map(against, figures("jax_models"))),
        row("CPU, TFLite files", "LiteRT", map(against, figures("tflite_models"))),
        row("CPU, GGUF files: prompts", "llama.cpp, built for the CPU", rates("language_speed", "prompt")),
        row("CPU, GGUF files: decoding", "llama.cpp, built for the CPU", rates("language_speed", "decoding")),
        row("CPU, `kiln serve`: eight chats", "llama.cpp's batched decoding", rates("chats", "tokens_per_second")),
        row("CPU, `kiln serve`: MiniLM", "ONNX Runtime", rates("serving", "requests_per_second", REFERENCE)),
        row("GPU", "eager PyTorch on CUDA", (tables.ratio(each, ["eager"]) for each in on_gpu)),
        row("GPU", "a CUDA graph, with default settings", (tables.ratio(each, ["default graph"]) for each in on_gpu)),
    ]
    (starts,) = (record.figures for record in select(records, "startup", CPU) if record.workload == "resnet50")
    ways = f"{TITLES[OURS]}, empty cache", f"{TITLES[OURS]}, warm cache", TITLES[REFERENCE]
    cold, warm, peer = (tables.duration(starts[way]["median_seconds"]) for way in ways)
    start = (
        f"On the CPU, a new process has ResNet-50's first result in {cold} the first time and {warm} after that, "
        f"against ONNX Runtime's {peer}."
    )
    return f"\n{tables.markdown(rows)}\n\n{fill(start, 120)}\n\n"


def readme(records: list[Record]) -> str:
    text, count = _HEADLINE.subn(lambda _: headline(records), README.read_text(encoding="utf-8"))
    if count != 1:
        raise LookupError("README.md has lost the two comments between which its figures go")
    return text


def chart(ratios: Mapping[str, tuple[float | None, float | None]]) -> str:
    """Two bars for each workload: against the peers in fp32, and against OpenVINO as installed."""
    scale = min(max(1, *filter(None, chain(*ratios.values()))), _MAX_DRAWN_RATIO)
    unit, bottom = _LONGEST_BAR / scale, _TOP + _ROW * len(ratios)
    title = "Speed on a CPU in fp32, as a multiple of a peer's"
    keys = (_BAR, "■ the faster of ONNX Runtime and OpenVINO in fp32"), (_SECOND_BAR, " ■ OpenVINO as installed")
    legend = "".join(f'<tspan fill="{colour}">{text}</tspan>' for colour, text in keys)
    parts = [
        f"<title>{title}</title>",
        f'<text x="{_WIDTH // 2}" y="16" text-anchor="middle" font-weight="bold">{title}</text>',
        f'<text x="{_WIDTH // 2}" y="35" text-anchor="middle">{legend}</text>',
    ]
    for place, (model, pair) in enumerate(ratios.items()):
        top = _TOP + _ROW * place
        parts.append(f'<text x="{_LABELS - 8}" y="{top + 16}" text-anchor="end">{escape(model)}</text>')
        for y, colour, ratio in zip((top + 1, top + 12), (_BAR, _SECOND_BAR), pair, strict=True):
            length = round(min(ratio or 0, scale) * unit)
            label = f"{ratio:.2f}×" + ", cut" * (ratio > scale) if ratio else "the peer fails"
            parts += [
                f'<rect x="{_LABELS}" y="{y}" width="{length}" height="10" fill="{colour}"/>',
                f'<text x="{_LABELS + max(length, round(unit)) + 6}" y="{y + 9}" font-size="11">{label}</text>',
            ]
    even = _LABELS + round(unit)
    parts += [
        f'<path d="M{even} {_TOP - 3}V{bottom + 4}" stroke="{_INK}" stroke-width="2"/>',
        f'<text x="{even}" y="{bottom + 18}" text-anchor="middle">1×: as fast as the peer</text>',
    ]
    height = bottom + 26
    frame = f'width="{_WIDTH}" height="{height}" viewBox="0 0 {_WIDTH} {height}"'
    style = f'font-family="Helvetica, Arial, sans-serif" font-size="13" fill="{_INK}"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {frame} {style}>', *parts, "</svg>\n"])


def files(records: list[Record]) -> dict[Path, str]:
    fp32 = {record.title: record.figures for record in select(records, "speed", CPU)}
    ratios = {title: (tables.against_peers(each), tables.ratio(each, [AS_INSTALLED])) for title, each in fp32.items()}
    return {PAGE: page(records), README: readme(records), CHART: chart(ratios)}


if __name__ == "__main__":
    for path, text in files(read_records()).items():
        path.write_text(text, encoding="utf-8", newline="\n")
