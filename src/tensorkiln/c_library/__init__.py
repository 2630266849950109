"""Ahead-of-time export: a model as an object file, a header and its weights, for C programs with no Python."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import cast

from tensorkiln import pipeline
from tensorkiln.c_library.header import ENTRY_POINTS, check_ports, header_text, object_suffix
from tensorkiln.emit.assembly import assemble_as_one
from tensorkiln.errors import ArtifactError, InputError, UnsupportedError
from tensorkiln.frontends.source import Source
from tensorkiln.options import CompileOptions
from tensorkiln.runtime.artifact.format import Artifact, Variant, write_artifact
from tensorkiln.runtime.artifact.mapped import MappedArtifact
from tensorkiln.runtime.artifact.program import Manifest, ProgramInfo
from tensorkiln.runtime.files.atomic import check_destination, replacing
from tensorkiln.runtime.files.snapshots import Snapshot
from tensorkiln.runtime.files.sources import SourceFiles
from tensorkiln.runtime.io import Port
from tensorkiln.schedule import new_context
from tensorkiln.targets import Target


def write_c_library(
    source: Source, options: CompileOptions, folder: Path, name: str, progress: Callable[[str], None]
) -> list[Path]:
    """Gives the paths of the object file, the header and the weights. `name` starts their names, and those in C."""
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name) or name == "kiln":
        raise InputError(f"a C library's name must be a C identifier other than 'kiln', but it is {name!r}.")
    if len(options.targets) != 1:
        raise InputError("a C library is for one target. Write one for each, under different names.")
    (target,) = options.targets
    if target.gpu:
        raise UnsupportedError("a C library runs on a CPU, and not on OpenCL. Write a .kiln file for the device.")
    compilation = pipeline.Compilation(progress)
    network = compilation.read(source, options)
    if edges := network.edges:
        ports = (port for port in map(Port.of, (*edges["inputs"], *edges["outputs"])) if not port.holds_numbers)
        raise UnsupportedError(
            f"a C library takes and gives only tensors of numbers, but the model has {', '.join(map(str, ports))}.\n"
            "Export it with numbers for its categories and labels, and with zipmap=False, or write a .kiln file."
        )
    program = compilation.schedule(compilation.optimize(network), new_context(target))

    progress("generating machine code")
    variant, names = assemble_as_one(program, target, ENTRY_POINTS, name)
    check_ports(variant.program)
    progress("packing weights")
    try:
        return _write_files(folder, name, target, variant, names, source.files)
    except OSError as error:
        raise ArtifactError(f"cannot write the C library to '{folder}': {error.strerror}.") from error


def _write_files(
    folder: Path, name: str, target: Target, variant: Variant, names: dict[str, str], files: SourceFiles | None
) -> list[Path]:
    code, header, weights = paths = [folder / (name + end) for end in (object_suffix(target), ".h", ".weights")]
    for path in paths:
        check_destination(path, files.paths if files else ())
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(weights) as file:
        # Only the weights matter: the header says the rest.
        write_artifact(
            Artifact(cast(Manifest, {}), [replace(variant, objects=[], program=cast(ProgramInfo, {}))]), file
        )
        if files:
            files.check_reads()
    placed = MappedArtifact.open(weights, check_weights=False, take=Snapshot.of_own).variant(target.name)
    with replacing(code) as file:
        file.write(variant.objects[0])
    with replacing(header) as file:
        file.write(header_text(name, names, target, variant.program, placed).encode())
    return paths
