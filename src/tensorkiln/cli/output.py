"""What the commands print. Results go to standard output; progress, notes and errors to standard error."""

from __future__ import annotations

import json
import math
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

#: The exit status of a diagnostic that has found something wrong.
FOUND_A_FAULT = 1

_LONG_SECONDS = 1.0
# Wider than any table, so that rows sent to a file or a pipe stay on one line.
_UNLIMITED_WIDTH = 100_000


def note(text: str) -> None:
    print(printable(text), file=sys.stderr)


def say(text: str = "") -> None:
    print(printable(text))


def printable(text: str) -> str:
    """Names come from the model's file, and may hold a terminal's control codes or letters that it cannot show."""
    encoding = sys.stdout.encoding or "utf-8"
    text = text.encode(encoding, "backslashreplace").decode(encoding)
    return "".join(letter if letter.isprintable() or letter in "\n\t" else ascii(letter)[1:-1] for letter in text)


def print_json(document: object) -> None:
    print(json.dumps(_strict(document), indent=2))


def _strict(value: Any) -> Any:
    """JSON has no NaN and no infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], *, numbers: Collection[str] = ()) -> None:
    """Cells are plain text, never markup. The columns named in `numbers` are aligned to the right."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(Text(heading), justify="right" if heading in numbers else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else _UNLIMITED_WIDTH)
    with console.capture() as captured:
        console.print(table)
    for line in captured.get().splitlines():
        print(line.rstrip())


def shape_text(shape: Iterable[object]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def bytes_text(nbytes: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if abs(nbytes) >= size:
            return f"{nbytes / size:.1f} {unit}"
    return f"{nbytes:.0f} B"


def seconds_text(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"


@contextmanager
def showing_progress(steps: int | None = None) -> Iterator[Callable[[str], None]]:
    """Gives a function that takes the name of each step. Nothing is shown unless the work turns out to be long.

    If it is known about how many steps there will be, a terminal shows a bar.
    """
    with ExitStack() as cleanup:
        progress = _Progress(cleanup, steps)
        yield progress.step


class _Progress:
    """A spinner or a bar on a terminal, and a line for each step elsewhere."""

    def __init__(self, cleanup: ExitStack, steps: int | None) -> None:
        self._cleanup, self._steps = cleanup, steps
        self._started = time.perf_counter()
        self._current = ""
        self._show: Callable[[str], None] | None = None

    def step(self, name: str) -> None:
        self._current = name
        if self._show is None:
            on_terminal = self._start_bar if self._steps else self._start_spinner
            self._show = on_terminal() if sys.stderr.isatty() else self._start_lines()
        self._show(name)

    def _start_spinner(self) -> Callable[[str], None]:
        from rich.console import Console
        from rich.text import Text

        status = self._cleanup.enter_context(Console(stderr=True).status("", refresh_per_second=4))
        return lambda name: status.update(Text(name))

    def _start_bar(self) -> Callable[[str], None]:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

        columns = BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
        bar = Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4)
        task, begun = self._cleanup.enter_context(bar).add_task(""), set()

        def show(name: str) -> None:
            begun.add(name.partition(":")[0])  # A count may follow.
            bar.update(task, description=name, completed=len(begun) - 0.5, total=max(self._steps or 0, len(begun)))

        return show

    def _start_lines(self) -> Callable[[str], None]:
        def show(name: str) -> None:
            if (elapsed := time.perf_counter() - self._started) >= _LONG_SECONDS:
                note(f"{elapsed:5.1f} s  {name}")

        timer = threading.Timer(_LONG_SECONDS, lambda: show(self._current))
        timer.start()
        self._cleanup.callback(timer.cancel)
        return show
