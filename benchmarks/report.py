"""Results as Markdown and as JSON, with the hardware and the versions that they belong to."""

import json
import os
import platform
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path

import psutil

from benchmarks.agreement import Standard
from benchmarks.engines import OURS, TITLES, Options
from benchmarks.workloads import Feeds


@dataclass
class Result:
    """What one benchmark found on one workload."""

    workload: str
    rows: list[dict[str, str]] = field(default_factory=list)
    """For the table: the text under each heading."""
    figures: dict[str, dict[str, object]] = field(default_factory=dict)
    """For programs: the measurements of each contender."""
    notes: list[str] = field(default_factory=list)
    ok: bool = True
    """False if the workload could not be had, or Tensorkiln failed on it or gave another answer."""

    def fail(self, engine: str, reason: str) -> None:
        self.notes.append(f"{TITLES[engine]}: {reason}")
        self.ok &= engine != OURS

    def check(self, engine: str, standard: Standard, *runs: Feeds) -> float:
        """Gives the largest error of these runs, and notes if that is too large."""
        error = max(map(standard.error, runs))
        if objection := standard.objection(error):
            self.fail(engine, objection)
        return error


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    value = seconds * scale
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f} {unit}"


def table_row(*cells: str) -> str:
    """For a table that is printed as it is measured."""
    return f"| {' | '.join(cells)} |"


def table_head(*headings: str) -> str:
    return f"{table_row(*headings)}\n{'|---' * len(headings)}|"


def megabytes(count: float) -> str:
    return f"{count / 1e6:.0f} MB"


def environment(options: Options) -> dict[str, object]:
    return {
        "cpu": _processor(),
        "cores": psutil.cpu_count(logical=False),
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        "versions": {engine: _version(engine) for engine in options.engines},
        **asdict(options),
    }


def markdown(legend: str, results: list[Result], setting: Mapping) -> str:
    rows = [{"Workload": result.workload} | row for result in results for row in result.rows]
    notes = [f"- {result.workload}: {note}" for result in results for note in result.notes]
    versions = ", ".join(f"{TITLES.get(engine, engine)} {version}" for engine, version in setting["versions"].items())
    machine = f"{setting['cpu']}, {setting['cores']} cores, {setting['system']}, Python {setting['python']}."
    target = f" Tensorkiln is held to {setting['target']}." if setting["target"] else ""
    if held := os.environ.get("ONEDNN_MAX_CPU_ISA"):
        target += f" OpenVINO is held to {held}."
    caption = f"{legend}\n{machine}\n{versions}. Threads: {setting['threads']}.{target}"
    return "\n\n".join(part for part in (_table(rows), "\n".join(notes), caption) if part)


def write_json(file: Path, benchmark: str, results: list[Result], setting: Mapping) -> None:
    workloads = {result.workload: {"ok": result.ok, "notes": result.notes, **result.figures} for result in results}
    file.write_text(json.dumps({"benchmark": benchmark, "environment": setting, "results": workloads}, indent=2) + "\n")


def _table(rows: list[dict[str, str]]) -> str:
    """In Markdown, from each row's text under each heading."""
    if not rows:
        return ""
    # The fullest row sets the order of the columns.
    headings = list(dict.fromkeys(heading for row in sorted(rows, key=len, reverse=True) for heading in row))
    cells = [[row.get(heading, "") for heading in headings] for row in rows]
    widths = [max(map(len, column)) for column in zip(headings, *cells, strict=True)]
    lines = [headings, ["-" * width for width in widths], *cells]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _processor() -> str:
    description = Path("/proc/cpuinfo")
    text = description.read_text() if description.exists() else ""
    # A virtual machine often gives only the brand as its name, so the numbers are needed too.
    facts = dict(re.findall(r"^(model name|cpu family|model)\s*: (.+)$", text, re.MULTILINE))
    if len(facts) < 3:
        return platform.processor() or platform.machine()
    return f"{facts['model name']} (family {facts['cpu family']}, model {facts['model']})"


def _version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "(not installed)"
