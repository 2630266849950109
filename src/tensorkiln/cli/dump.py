"""The folder of `kiln trace --dump`: a small model and inputs that reproduce a finding, and the kept tensors."""

from __future__ import annotations

import hashlib
import shlex
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from tensorkiln.cli.arrays import write_arrays
from tensorkiln.cli.output import note
from tensorkiln.diagnostics.naming import counted
from tensorkiln.errors import InputError
from tensorkiln.runtime.files.atomic import check_destination, replacing

if TYPE_CHECKING:
    from tensorkiln.diagnostics.tracing.trace import Trace
    from tensorkiln.diagnostics.tracing.tracer import Tracer

#: Lists the SHA-256 of each file that a dump has written to its folder. A later dump replaces those files alone.
_RECORD = ".kiln-dump"


def write_dump(folder: Path, tracer: Tracer, result: Trace, stopped_at: int | None, read: Sequence[Path]) -> None:
    origins = [] if stopped_at is None else tracer.descriptions[stopped_at]["origins"]
    if finding := result.first_bad:
        origins = [*finding.origins, finding.node]
    writers: dict[Path, Callable[[Path], None]] = {}
    notes = []
    if result.tensors:
        writers[folder / "tensors.npz"] = partial(write_arrays, arrays=result.tensors)
        notes.append(f"Wrote {folder / 'tensors.npz'}")
    if origins:
        from tensorkiln.diagnostics.tracing.extracting import extract

        model, feeds = extract(tracer, origins)
        model_file, inputs_file = folder / "model.onnx", folder / "inputs.npz"
        writers[model_file] = partial(_write_bytes, content=model.SerializeToString())
        writers[inputs_file] = partial(write_arrays, arrays=feeds)
        again = shlex.join(["kiln", "trace", str(model_file), "--inputs", str(inputs_file)])
        notes.append(f"Wrote a model of {counted(len(model.graph.node), 'node')}. To see the same again: {again}")
    if not writers:
        note("There is nothing to dump. --break N chooses a dispatch, and --keep NAME a tensor.")
        return
    try:
        _write_all(folder, writers, read)
    except OSError as error:
        raise InputError(f"cannot write into '{folder}': {error.strerror}.") from error
    note("\n".join(notes))


def _write_all(folder: Path, writers: dict[Path, Callable[[Path], None]], read: Sequence[Path]) -> None:
    record = folder / _RECORD
    written = record.read_bytes().split() if record.exists() else []
    for path in writers:
        check_destination(path, read)
        if path.is_symlink() or (path.exists() and _digest(path) not in written):
            raise InputError(f"the dump would replace '{path}', which no earlier dump left so. Name another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    for path, write in writers.items():
        write(path)
        with record.open("ab") as lines:
            lines.write(_digest(path) + b"\n")


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest().encode()


def _write_bytes(path: Path, content: bytes) -> None:
    with replacing(path, durable=False) as file:
        file.write(content)
