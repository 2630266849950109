"""Running a model in a fresh process, in each of the ways that a program can come by it."""

import compileall
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import tensorkiln as kiln
from benchmarks.engines import OURS, TITLES, Options
from benchmarks.workloads import Feeds
from benchmarks.workloads.sources import PROJECT
from tensorkiln.diagnostics import peers
from tensorkiln.errors import Error
from tensorkiln.settings import CACHE_FOLDER_VARIABLE


@dataclass(frozen=True)
class Start:
    """An engine, and for Tensorkiln what it starts from."""

    engine: str
    source: str = ""

    @property
    def title(self) -> str:
        return ", ".join(filter(None, (TITLES[self.engine], self.source)))


EMPTY_CACHE, WARM_CACHE, ARTIFACT = (Start(OURS, source) for source in ("empty cache", "warm cache", "artifact"))


def starts(options: Options) -> list[Start]:
    """In this order, each of Tensorkiln's starts leaves what the next one needs."""
    ours = [EMPTY_CACHE, WARM_CACHE, ARTIFACT] if OURS in options.engines else []
    return ours + [Start(peer) for peer in options.peers]


@dataclass(frozen=True)
class Outcome:
    seconds: float
    """From before the process began to its last result."""
    resident_bytes: int
    file_bytes: int
    """The part of the resident memory that maps files, and that other processes can share."""
    imported: list[str]
    outputs: Feeds


class Launcher:
    """Starts processes on one model, with a compile cache of their own."""

    def __init__(self, model: Path, options: Options, folder: Path) -> None:
        self.model = model
        self.options = options
        self.folder = folder
        self.cache = folder / "cache"
        self.artifact = folder / "model.kiln"

    def run(self, start: Start, inputs: Sequence[Feeds], order: Sequence[int] = (0,)) -> Outcome:
        """Call the model on `inputs[index]` for each index of `order`."""
        if start == EMPTY_CACHE:
            shutil.rmtree(self.cache, ignore_errors=True)
        if start == ARTIFACT and not self.artifact.exists():
            kiln.compile(self.model, target=self.options.target).save(self.artifact)
        request = {
            "engine": start.engine,
            "model": self.artifact if start == ARTIFACT else self.model,
            "threads": self.options.threads,
            "target": self.options.target,
            "peers_file": peers.__file__,
            "inputs": inputs,
            "order": order,
        }
        request_file, reply_file = self.folder / "request", self.folder / "reply"
        request_file.write_bytes(pickle.dumps(request))
        command = [sys.executable, "-m", "benchmarks.probe", request_file, reply_file]
        variables = os.environ | {CACHE_FOLDER_VARIABLE: str(self.cache)}
        began = time.time()
        process = subprocess.run(command, cwd=PROJECT, env=variables, capture_output=True, text=True, check=False)
        if process.returncode:
            raise Error(f"the process ended with status {process.returncode}: {process.stderr.strip()[-500:]}")
        finished, *rest = pickle.loads(reply_file.read_bytes())
        return Outcome(finished - began, *rest)


@contextmanager
def launcher(model: Path, options: Options) -> Iterator[Launcher]:
    # An installed package has its bytecode compiled, and a checkout may not.
    compileall.compile_dir(Path(kiln.__file__).parent, quiet=2)
    with tempfile.TemporaryDirectory(prefix="tensorkiln-benchmark-") as folder:
        yield Launcher(model, options, Path(folder))
