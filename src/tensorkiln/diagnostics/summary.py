"""What a compiled model is made of, as JSON."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Final

from tensorkiln.dtypes import Array
from tensorkiln.runtime.artifact.format import Json
from tensorkiln.runtime.artifact.mapped import MappedArtifact
from tensorkiln.runtime.artifact.program import OpenCLInfo
from tensorkiln.runtime.executable import Executable
from tensorkiln.runtime.hooks import Dispatch, Hook, Instruments

_SHOWN: Final = ("name", "kind", "operators", "origins", "remarks")


def describe(artifact: MappedArtifact, target: str | None = None) -> Json:
    """Describes that target's variant, or else the one that this CPU would run, or else the first."""
    variant = artifact.variant(target or artifact.best_target() or artifact.targets[0])
    dispatches, edges = variant.program["dispatches"], artifact.manifest.get("edges")
    return {
        **{key: value for key, value in artifact.manifest.items() if key != "edges"},
        **({"inputs": edges["inputs"], "outputs": edges["outputs"]} if edges else {}),
        "format": artifact.format_version,
        "target": variant.target,
        "targets": artifact.targets,
        "dispatches": [{key: dispatch[key] for key in _SHOWN} for dispatch in dispatches],
        "kernels": len({dispatch["symbol"] for dispatch in dispatches}),
        "memory": {
            "code_bytes": sum(map(len, variant.objects)) + sum(span.nbytes for span in variant.attachments.values()),
            "weight_bytes": sum(span.nbytes for span in set(variant.weights[:-1])),
        },
        "unsupported": None,
    } | ({"opencl": _needs(variant.program["opencl"])} if "opencl" in variant.program else {})


def _needs(described: OpenCLInfo) -> Json:
    return {key: described.get(key) for key in ("local_bytes", "items", "fp64", "matrix_unit", "built_for")}


def measure(description: Json, executable: Executable, feeds: Mapping[str, Array]) -> None:
    """Adds to a description what depends on sizes. A dispatch in a branch that is not taken gets no shapes."""
    recorder = _SizeHook()
    executable.run(feeds, instruments=Instruments(hooks=[recorder]))
    for number, shapes in recorder.shapes.items():
        description["dispatches"][number]["shapes"] = shapes
    description["memory"] |= {
        "for_inputs": {name: array.shape for name, array in feeds.items()},
        "arena_bytes": executable.runner.nbytes,
        "written_bytes": recorder.written_bytes,
    }


class _SizeHook(Hook):
    def __init__(self) -> None:
        self.shapes: dict[int, list[tuple[int, ...]]] = {}
        self.written_bytes = 0

    def after(self, dispatch: Dispatch) -> None:
        self.shapes[dispatch.number] = list(dispatch.shapes("writes"))
        self.written_bytes += sum(map(dispatch.nbytes, dispatch.description["writes"]))
