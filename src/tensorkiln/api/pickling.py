"""Pickling a model. docs/services.md says what travels.

Whoever unpickles may have none of the sender's files, so the whole artifact is in the pickle, and its path is only a
hint. What a machine cannot run fails at the first call and not on arrival, where an error would hang a process pool.
"""

from __future__ import annotations

import pickle
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tensorkiln import targets
from tensorkiln.api.building import add_widener, artifact_for
from tensorkiln.api.luggage import Luggage
from tensorkiln.api.model import Model
from tensorkiln.api.options import Request
from tensorkiln.api.provenance import Provenance
from tensorkiln.api.widening import OverflowRecord
from tensorkiln.errors import ArtifactError, DeviceError, Error
from tensorkiln.runtime.artifact.mapped import MappedArtifact
from tensorkiln.runtime.cache import artifacts
from tensorkiln.runtime.files.sources import SourceFiles
from tensorkiln.runtime.loader import variant_for
from tensorkiln.targets import gpus
from tensorkiln.version import __version__


@dataclass(frozen=True)
class _Parts:
    kind: type[Model]
    #: What the model's own class adds, for its `_unpacked`.
    extras: dict[str, Any]
    home: Path | None
    threads: int | None
    #: With its maker's name for it, since each machine numbers its devices in its own way.
    device: tuple[str, str | None]
    request: Request | None
    #: Whether it was compiled for the sender, as against only for saving.
    is_native: bool
    uses_cache: bool
    luggage: Luggage


def reduced(model: Model, protocol: int) -> tuple[Any, ...]:
    """From protocol 5 on, the bytes are not copied here, and a framework may send them out of band."""
    with model._lock:
        artifact, provenance, extras = model._artifact, model._provenance, model._packed()
        request = provenance.request
    wrap = pickle.PickleBuffer if protocol >= 5 else bytes
    device = vars(model).get("_device")
    parts = _Parts(
        kind=type(model),
        extras=extras,
        home=artifact.path and artifact.path.absolute(),
        threads=model._threads,
        device=(model._device_name, device.info.name if device else None),
        request=request,
        is_native=request is not None and _suits_this_machine(request),
        uses_cache=provenance.uses_cache,
        luggage=Luggage.of(provenance, wrap, is_needed=not artifact.targets or model._widener is not None),
    )
    return restored, (__version__, wrap(artifact.content()), parts)


def restored(version: str, content: Any, parts: _Parts) -> Model:
    if version != __version__:
        raise ArtifactError(
            f"the model was pickled by Tensorkiln {version}, and this is {__version__}. Install the same version on "
            "both sides, or use `model.save` and `kiln.load`, whose files every later version opens."
        )
    artifact = artifacts.mapped(memoryview(content), parts.home, uses_cache=parts.uses_cache)
    device, request = _device_here(*parts.device), parts.request
    if request:
        request = replace(request, device=device)
        with suppress(DeviceError):
            request = _for_this_machine(request) if parts.is_native else request
    provenance = Provenance(request=request, uses_cache=parts.uses_cache)
    parts.luggage.unpack_into(provenance)

    model = parts.kind.__new__(parts.kind)
    Model.__init__(model, artifact, threads=parts.threads, device=device, provenance=provenance)
    model._unpacked(**parts.extras)
    if request and parts.is_native and artifact.targets:
        with suppress(Error):
            model._artifact = _runnable(model, request)
    if request and request.precision == "fp16" and artifact.targets:
        add_widener(model, _findings(provenance, request))
    return model


def _device_here(name: str, maker_name: str | None) -> str:
    """The same device if this machine has it, else one like it, else its best."""
    if name == "cpu" or maker_name is None:
        return name
    from tensorkiln.api.devices import devices
    from tensorkiln.runtime.opencl.discovery import obstacle

    alike = []
    with suppress(DeviceError):
        alike = [device.id for device in devices() if device.name == maker_name and not obstacle(device)]
    return name if name in alike else next(iter(alike), gpus.PRESENT)


def _suits_this_machine(request: Request) -> bool:
    return request.device != "cpu" or any(targets.can_run(each) for each in request.targets if not each.gpu)


def _for_this_machine(request: Request) -> Request:
    """What any further compilation is for."""
    if request.device == "cpu" and _suits_this_machine(request):
        return request
    here = request.target_here()
    return replace(request, targets=(here, *(each for each in request.targets if each.name != here.name)))


def _runnable(model: Model, request: Request) -> MappedArtifact:
    try:
        variant_for(model._artifact, model._device)
    except (ArtifactError, DeviceError):
        return artifact_for(model._provenance.source(), request, cache=model._provenance.uses_cache)
    return model._artifact


def _findings(provenance: Provenance, request: Request) -> OverflowRecord:
    content: SourceFiles | bytes | None = None
    if provenance.uses_cache:
        with suppress(Error):
            content = provenance.key or provenance.source().cached_content
    findings = OverflowRecord(content)
    findings.wide |= dict.fromkeys(request.wide or ())
    return findings
