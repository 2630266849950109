"""Writes the README's figures and its chart from docs/performance.md: `python -m tools.draw_chart`."""

import re
from collections.abc import Iterable
from html import escape
from textwrap import fill

from tools.manual import ROOT, Page

PERFORMANCE = ROOT / "docs" / "performance.md"
CHART = ROOT / "docs" / "latency.svg"
README = ROOT / "README.md"

_FIGURES = re.compile(r"(?<=<!-- Written by `python -m tools.draw_chart`. -->\n).*?(?=<!-- End. -->)", re.DOTALL)

# The chart has no background, and cannot know the page's. Each colour has a contrast of 4 to white and to black.
_INK, _BAR = "#777d85", "#d4601c"
_WIDTH, _LABELS, _LONGEST_BAR, _TOP, _ROW = 720, 340, 330, 30, 18


def column(page: Page, heading: str, name: str) -> dict[str, str]:
    """By each row's first cell, from the first table under such a heading. Both are given by how they start."""
    for table in page.tables():
        matches = [key for key in table.rows[0] if key.startswith(name)]
        if table.heading.startswith(heading) and matches:
            return {next(iter(row.values())): row[matches[0]] for row in table.rows}
    raise LookupError(f"{page.path.name} has no table with a column '{name}...' under a heading '{heading}...'")


def cell(page: Page, heading: str, name: str, row: str) -> str:
    for label, text in column(page, heading, name).items():
        if label.startswith(row):
            return text
    raise LookupError(f"{page.path.name} has no row '{row}...' with a column '{name}...' under '{heading}...'")


def speedups(page: Page) -> dict[str, float]:
    return {model: _number(ratio) for model, ratio in column(page, "Latency", "Times").items()}


def _number(ratio: str) -> float:
    """A cell may give the time first, as in "9.2 ms, 2.13×"."""
    return float(ratio.split()[-1].removesuffix("×"))


def _span(ratios: Iterable[float]) -> str:
    ordered = sorted(ratios)
    return f"{ordered[0]:.2f}× to {ordered[-1]:.2f}×"


def figures(page: Page) -> str:
    fp32 = speedups(page)
    resnet, conformer = (cell(page, "int8", model, "kiln.quantize against") for model in ("ResNet-50", "Conformer"))
    inductor = map(_number, column(page, "Beside Inductor", "Ratio").values())
    training = map(_number, column(page, "Training", "train_step").values())
    eager, graph = (map(_number, column(page, "GPUs", name).values()) for name in ("Times eager", "Times the graph"))
    cold, warm, peer = (cell(page, "Start-up", way, "ResNet-50") for way in ("Empty", "Warm", "ONNX Runtime"))
    table = [
        "| Work | Beside | Times its speed |",
        "|---|---|---|",
        f"| CPU: {len(fp32)} workloads in fp32 | the faster of ONNX Runtime and OpenVINO | {_span(fp32.values())} |",
        f"| CPU: ResNet-50 and a Conformer in int8 | the fastest peer's own int8 | {resnet} and {conformer} |",
        f"| CPU: inference under `torch.compile` | Inductor | {_span(inductor)} |",
        f"| CPU: training with `train_step` | the fastest of eager PyTorch and Inductor | {_span(training)} |",
        f"| GPU: inference | PyTorch on CUDA, with TF32 off | {_span(eager)} |",
        f"| GPU: inference | the same, as a CUDA graph | {_span(graph)} |",
    ]
    start = (
        f"On the CPU, a new process has ResNet-50's first result in {cold} the first time and {warm} after that, "
        f"against ONNX Runtime's {peer}."
    )
    return "\n" + "\n".join(table) + f"\n\n{fill(start, 120)}\n\n"


def readme(page: Page) -> str:
    text, count = _FIGURES.subn(lambda _: figures(page), README.read_text(encoding="utf-8"))
    if count != 1:
        raise LookupError("README.md has lost the two comments between which its figures go")
    return text


def chart(page: Page) -> str:
    ratios = speedups(page)
    unit, bottom = _LONGEST_BAR / max(1, *ratios.values()), _TOP + _ROW * len(ratios)
    title = "Speed on a CPU in fp32, as a multiple of the faster of ONNX Runtime and OpenVINO"
    parts = [
        f"<title>{title}</title>",
        f'<text x="{_WIDTH // 2}" y="16" text-anchor="middle" font-weight="bold">{title}</text>',
    ]
    for place, (model, ratio) in enumerate(ratios.items()):
        y, length = _TOP + _ROW * place, round(ratio * unit)
        parts += [
            f'<text x="{_LABELS - 8}" y="{y + 13}" text-anchor="end">{escape(model)}</text>',
            f'<rect x="{_LABELS}" y="{y + 2}" width="{length}" height="{_ROW - 5}" fill="{_BAR}"/>',
            f'<text x="{_LABELS + max(length, round(unit)) + 6}" y="{y + 13}">{ratio:.2f}×</text>',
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


if __name__ == "__main__":
    source = Page(PERFORMANCE)
    CHART.write_text(chart(source), encoding="utf-8")
    README.write_text(readme(source), encoding="utf-8")
