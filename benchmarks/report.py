"""Printing a benchmark's results, and recording them in the results file with their hardware and versions."""

import argparse
import json
import os
import platform
import re
import subprocess
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

from benchmarks import tables
from benchmarks.agreement import Standard
from benchmarks.engines import AS_INSTALLED, OURS, TITLES
from benchmarks.workloads import Feeds

RESULTS = Path(__file__).with_name("results.jsonl")


@dataclass
class Result:
    """What one benchmark found on one workload."""

    workload: str
    title: str
    figures: dict[str, dict[str, Any]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    ok: bool = True
    """False if the workload could not be had, or Tensorkiln failed on it or gave another answer."""

    def fail(self, engine: str, reason: str) -> None:
        self.notes.append(f"{TITLES[engine]}: {reason}")
        self.ok &= engine != OURS

    def check(self, engine: str, standard: Standard, *runs: Feeds) -> float:
        """Gives the largest error of these runs, and notes if that is too large."""
        error = max(map(standard.error, runs))
        if engine != AS_INSTALLED and (objection := standard.objection(error)):
            self.fail(engine, objection)
        return error


@dataclass(frozen=True)
class Record:
    """A line of the results file."""

    benchmark: str
    machine: str
    workload: str
    threads: int | None
    target: str | None
    title: str
    figures: tables.Figures
    hardware: str
    software: dict[str, str]
    commit: str | None

    @property
    def key(self) -> tuple[object, ...]:
        """The file has one record for each key."""
        return self.benchmark, self.machine, self.workload, self.threads, self.target


def read_records(file: Path = RESULTS) -> list[Record]:
    return [Record(**json.loads(line)) for line in file.read_text(encoding="utf-8").splitlines()]


def write_records(new: Iterable[Record], file: Path = RESULTS) -> None:
    """Each takes the place of the record with its key."""
    records = {record.key: record for record in (*read_records(file), *new)}
    lines = (json.dumps(asdict(record), ensure_ascii=False) + "\n" for record in records.values())
    file.write_text("".join(lines), encoding="utf-8", newline="\n")


def add_record_option(parser: argparse.ArgumentParser) -> None:
    purpose = f"write the figures to {RESULTS.name}, as those of the machine with this name, such as 'Zen 5'"
    parser.add_argument("--record", metavar="MACHINE", help=purpose)


def parse_cases(
    parser: argparse.ArgumentParser, cases: Collection[str], seconds: float
) -> tuple[list[str], argparse.Namespace]:
    """Adds what a benchmark of named cases takes, and gives the chosen cases with all the arguments."""
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"default: {' '.join(cases)}")
    parser.add_argument("--seconds", type=float, default=seconds, metavar="S", help="for each (default: %(default)s)")
    add_record_option(parser)
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.cases if name not in cases]:
        parser.error(f"there is no case '{unknown[0]}'. Choose from: {', '.join(cases)}.")
    return arguments.cases or list(cases), arguments


def finish(
    benchmark: str,
    legend: str,
    results: list[Result],
    *,
    peers: Iterable[str],
    machine: str | None,
    threads: int | None = None,
    target: str | None = None,
    gpu: str | None = None,
) -> int:
    """Prints the results, records the sound ones if `machine` is given, and gives the exit status."""
    hardware = f"{_processor()}, {psutil.cpu_count(logical=False)} cores, {platform.system()}"
    hardware = f"{gpu}; {hardware}" if gpu else hardware
    software = {"python": platform.python_version()} | dict(_versions(peers))
    measured = [result for result in results if result.figures]
    rows = [{"Workload": each.workload} | row for each in measured for row in tables.TABLES[benchmark](each.figures)]
    notes = [f"- {result.workload}: {note}" for result in results for note in result.notes]
    setting = {"threads": threads, "target": target, "ONEDNN_MAX_CPU_ISA": os.environ.get("ONEDNN_MAX_CPU_ISA")}
    caption = ", ".join([hardware, *(f"{name} {value}" for name, value in (software | setting).items() if value)])
    print(*filter(None, (rows and tables.markdown(rows), "\n".join(notes), f"{legend}\n{caption}.")), sep="\n\n")
    if machine:
        write_records(
            Record(benchmark, machine, x.workload, threads, target, x.title, x.figures, hardware, software, _commit())
            for x in measured
            if x.ok
        )
    return 0 if all(result.ok for result in results) else 1


def _processor() -> str:
    description = Path("/proc/cpuinfo")
    text = description.read_text() if description.exists() else ""
    # A virtual machine often gives only the brand as its name, so the numbers are needed too.
    facts = dict(re.findall(r"^(model name|cpu family|model)\s*: (.+)$", text, re.MULTILINE))
    if len(facts) < 3:
        return platform.processor() or platform.machine()
    return f"{facts['model name']} (family {facts['cpu family']}, model {facts['model']})"


def _versions(distributions: Iterable[str]) -> Iterable[tuple[str, str]]:
    for name in distributions:
        with suppress(metadata.PackageNotFoundError):
            yield name, metadata.version(name).partition("+")[0]


def _commit() -> str | None:
    with suppress(OSError, subprocess.CalledProcessError):
        command = ["git", "-C", RESULTS.parent, "rev-parse", "--short", "HEAD"]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    return None
