"""Pickling a model. docs/services.md says what travels.

Whoever unpickles may have none of the sender's files, so the whole artifact is in the pickle, and its path is only a
hint. What a machine cannot run fails at the first call and not on arrival, where an error would hang a process pool.
"""

from __future__ import annotations

import math
import os
import pickle
import shutil
import tempfile
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tensorkiln import targets
from tensorkiln.api.build import build_artifact, prepare_device
from tensorkiln.api.fp16_fallback import OverflowRecord
from tensorkiln.api.options import runnable_target
from tensorkiln.api.provenance import Provenance
from tensorkiln.api.specialize import InputDependence, Specializer
from tensorkiln.errors import ArtifactError, DeviceError, Error, ModelError, SourceNeededError
from tensorkiln.frontends.source import Frontend, Imported, Source
from tensorkiln.options import CompileOptions, RuntimeConfig
from tensorkiln.runtime.artifact.mapped import MappedArtifact
from tensorkiln.runtime.cache import artifacts
from tensorkiln.runtime.executable import opened_device, variant_for
from tensorkiln.runtime.files.snapshots import Buffer
from tensorkiln.runtime.randomness import RandomState
from tensorkiln.targets import gpus
from tensorkiln.version import __version__

#: A source that the model can run without is pickled only up to this size, with its external data.
_MAX_OPTIONAL_SOURCE = 16 << 20


@dataclass(frozen=True)
class _State:
    #: The artifact's bytes, or else the `InputDependence`. The receiver finds or compiles its own specialisations.
    code: Any
    artifact_path: Path | None
    options: CompileOptions
    config: RuntimeConfig
    #: The maker's name for the device, since each machine numbers its devices in its own way.
    device_model: str | None
    #: Whether it was compiled to run on the sender, as against cross-compiled.
    is_native: bool
    source: PickledSource | None
    random: RandomState


def reduce_specializer(specializer: Specializer, protocol: int) -> tuple[Callable[..., Specializer], tuple[Any, ...]]:
    """From protocol 5 on, the bytes are not copied here, and a framework may send them out of band."""
    wrap = pickle.PickleBuffer if protocol >= 5 else bytes
    default, provenance, config = specializer.default, specializer.provenance, specializer.config
    artifact, options = (default.executable.artifact, default.options) if default else (None, specializer.options)
    device, source = vars(specializer).get("device"), None
    if provenance:
        source = PickledSource.of(provenance, wrap, is_needed=bool(specializer.overflows), is_required=not default)
    state = _State(
        code=wrap(artifact.content()) if artifact else specializer.dependence,
        artifact_path=artifact.path.absolute() if artifact and artifact.path else None,
        options=options,
        config=config,
        device_model=device.info.name if device else None,
        is_native=bool(provenance) and (config.device != "cpu" or _runs_on_this_cpu(options)),
        source=source,
        random=specializer.group.random,
    )
    return _restore, (__version__, state)


def _restore(version: str, state: _State) -> Specializer:
    if version != __version__:
        raise ArtifactError(
            f"the model was pickled by Tensorkiln {version}, and this is {__version__}. Install the same version on "
            "both sides, or use `model.save` and `kiln.load`, whose files every later version opens."
        )
    config = state.config._replace(device=_matching_device(state.config.device, state.device_model))
    code, options, provenance = state.code, state.options, state.source.restore() if state.source else None
    if state.is_native and not (config.device == "cpu" and _runs_on_this_cpu(options)):
        with suppress(DeviceError):
            here = runnable_target(options, config.device)
            options = replace(options, targets=(here, *(each for each in options.targets if each.name != here.name)))
    if not isinstance(code, InputDependence):
        code = artifacts.mapped(memoryview(code), state.artifact_path, uses_cache=config.uses_cache)
        if provenance and state.is_native and not _is_runnable(code, config):
            with suppress(Error):
                code = build_artifact(provenance.source(), options, uses_cache=config.uses_cache)
    elif provenance:
        provenance.pin(provenance.source())
    overflows = None
    if provenance and options.precision == "fp16":
        source = None
        with suppress(Error):
            source = provenance.source() if config.uses_cache else None
        overflows = OverflowRecord(source, config, options.kept_in_fp32 or ())
    specializer = Specializer(code, config, options, provenance, overflows)
    specializer.group.random = state.random
    return specializer


def _matching_device(name: str, device_model: str | None) -> str:
    """The same device if this machine has it, else one like it, else its best."""
    if name == "cpu" or device_model is None:
        return name
    from tensorkiln.api.devices import devices
    from tensorkiln.runtime.opencl.discovery import obstacle

    alike = []
    with suppress(DeviceError):
        alike = [device.id for device in devices() if device.name == device_model and not obstacle(device)]
    return name if name in alike else next(iter(alike), gpus.PRESENT)


def _runs_on_this_cpu(options: CompileOptions) -> bool:
    return any(targets.can_run(each) for each in options.targets if not each.gpu)


def _is_runnable(artifact: MappedArtifact, config: RuntimeConfig) -> bool:
    prepare_device(artifact, config)
    try:
        variant_for(artifact, opened_device(config.device))
    except (ArtifactError, DeviceError):
        return False
    return True


@dataclass
class PickledSource:
    """As much of a model's source as goes into its pickle."""

    #: Where the file lay. It is used only if it is still that very file.
    file: Source | None = None
    content: Any = None
    #: The name of its file, by which its companions are found.
    name: str = ""
    #: The contents of those, and of the files of external data, by their names from the model's folder.
    external: dict[str, Any] = field(default_factory=dict)
    traced: _PickledFrontend | None = None

    @staticmethod
    def of(provenance: Provenance, wrap: Callable[[Any], Any], *, is_needed: bool, is_required: bool) -> PickledSource:
        """A source `is_needed` if an overflow may call for it, and `is_required` if no call can do without it."""
        if provenance.frontend and provenance.frontend.fingerprint:
            return PickledSource(traced=_PickledFrontend(provenance.frontend, is_needed or is_required))
        pickled = PickledSource(None if provenance.owns_file else provenance.file)
        pickled.name = provenance.paths[0].name if provenance.paths else ""
        limit = math.inf if is_needed or is_required else _MAX_OPTIONAL_SOURCE
        try:
            if provenance.source_bytes <= limit:
                content, external = _read_all(provenance.source())
                if len(content) + sum(map(len, external.values())) <= limit:
                    pickled.content, pickled.external = wrap(content), {name: wrap(x) for name, x in external.items()}
        except SourceNeededError:
            if is_required:
                raise
        return pickled

    def restore(self) -> Provenance:
        provenance = Provenance()
        provenance.file, provenance.frontend = self.file, self.traced
        if self.content is not None and not provenance.has_file():
            provenance.remember(self._write_files(provenance) if self.external else Source(bytes(self.content)))
        return provenance

    def _write_files(self, owner: Provenance) -> Source:
        """External data needs a folder, which lasts as long as its owner."""
        folder = Path(tempfile.mkdtemp(prefix="tensorkiln-"))
        weakref.finalize(owner, _remove_folder, folder, os.getpid())
        owner.owns_file, model = True, folder / self.name
        for name, content in {**self.external, model.name: self.content}.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        return Source(model)


class _PickledFrontend(Frontend):
    """A traced model in a pickle of its own, which only a read opens: a receiver may lack the module's class."""

    def __init__(self, frontend: Frontend, is_needed: bool) -> None:
        self.fingerprint, self._pickled = frontend.fingerprint, None
        # A module may hold anything, and each thing refuses with an error of its own.
        with suppress(Exception):
            self._pickled = pickle.dumps(frontend) if is_needed else None

    def read(self, options: CompileOptions) -> Imported:
        if self._pickled is None:
            raise SourceNeededError("the module did not come with the pickle. Compile it in this process")
        try:
            frontend: Frontend = pickle.loads(self._pickled)
        except (ImportError, AttributeError) as error:
            raise SourceNeededError(f"the module cannot be unpickled in this process: {error}") from None
        return frontend.read(options)


def _read_all(source: Source) -> tuple[Buffer, dict[str, Buffer]]:
    """The model's own bytes, and those of its other files."""
    if (files := source.files) is None:
        content = source.content if isinstance(source.content, bytes) else source.frontend.serialized()
        if content is None:
            raise SourceNeededError("a model of more than 2 GB in memory cannot be pickled. Compile it from a file")
        return content, {}
    try:
        others = {path.relative_to(files.path.parent).as_posix(): path for path in files.companions}
        others |= source.frontend.files()
        return files.read(files.path), {name: files.read(path) for name, path in others.items()}
    except (OSError, ModelError) as error:
        raise SourceNeededError(f"'{files.path}' cannot be read with all its data: {error}") from None


def _remove_folder(folder: Path, owner_pid: int) -> None:
    """A child of `fork` must leave it to its parent."""
    if os.getpid() == owner_pid:
        shutil.rmtree(folder, ignore_errors=True)
