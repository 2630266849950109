"""Writing a model's file, with the binaries of the device that it was compiled for."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from tensorkiln.errors import ArtifactError
from tensorkiln.runtime.artifact.format import Variant
from tensorkiln.runtime.artifact.mapped import MappedArtifact
from tensorkiln.runtime.files.atomic import check_destination
from tensorkiln.runtime.loader import opened_device, variant_for
from tensorkiln.targets import gpus

if TYPE_CHECKING:
    from tensorkiln.runtime.opencl.device import Device


def save(
    artifact: MappedArtifact,
    path: str | os.PathLike[str],
    device: Device | None,
    sources: Iterable[Path],
    *,
    is_fresh: bool,
    uses_cache: bool,
) -> None:
    """The compiler's artifacts hold only source, so that they outlive a driver. A loaded one may get new binaries."""
    check_destination(path, sources, ArtifactError)
    changed = None
    if gpus.PRESENT in artifact.targets:
        device = device or opened_device(gpus.PRESENT if is_fresh else "cpu")
        if device and (is_fresh or variant_for(artifact, device).target == gpus.PRESENT):
            changed = _with_binaries(artifact, device, uses_cache)
    artifact.save(path, changed)


def _with_binaries(artifact: MappedArtifact, device: Device, uses_cache: bool) -> Variant:
    from tensorkiln.runtime.opencl import variants

    variant = artifact.variant(gpus.PRESENT)
    codes = variants.codes_of(variant, device)
    programs, _ = device.programs.build(codes, uses_cache=uses_cache)
    binaries = {code.symbol: program.binary() for code, program in zip(codes, programs, strict=True)}
    return variants.with_binaries(variant.unmapped(), binaries, device.identity)
