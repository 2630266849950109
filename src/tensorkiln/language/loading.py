"""Opening a language model: from the cache, through the compiler, or from a `.kiln` file."""

from __future__ import annotations

import operator
import os
from pathlib import Path

from tensorkiln.api.build import Progress, build_runnable, log_progress, prepare_device
from tensorkiln.api.options import checked_config, checked_options
from tensorkiln.errors import ArtifactError, InputError, ModelError
from tensorkiln.frontends.decoder import ports
from tensorkiln.frontends.decoder.text_spec import TextSpec
from tensorkiln.frontends.formats import HUGGING_FACE_CONFIG, main_file_in
from tensorkiln.frontends.source import Source
from tensorkiln.language.decoder import Decoder
from tensorkiln.runtime.artifact.mapped import MappedArtifact
from tensorkiln.runtime.cache import artifacts
from tensorkiln.runtime.executable import Executable, Stopwatch
from tensorkiln.runtime.linking.linker import release_llvm_pages
from tensorkiln.runtime.process.threads import interruptible, on_large_stack


@on_large_stack
@interruptible()
def load(
    model: str | os.PathLike[str],
    precision: str | None = None,
    device: str = "cpu",
    threads: int | None = None,
    context: int | None = None,
    progress: Progress | None = None,
) -> tuple[Decoder, TextSpec]:
    """The decoder is linked, and on a device its kernels are built, so that its first call is like any other."""
    startup, config, context = Stopwatch(), checked_config(device, threads), _checked_context(context)
    progress = progress or log_progress
    source = _source_of(model)
    if path := source.artifact_path:
        if precision is not None:
            raise InputError(f"'{path}' is compiled already, so precision cannot apply. Give its source.")
        startup.begin("opening the artifact")
        artifact, sources = artifacts.loaded(path), []
        if not is_language_model(artifact):
            raise ArtifactError(f"'{path}' is not a language model. `kiln.load` opens it.")
        prepare_device(artifact, config)
    else:
        options = checked_options(config, precision=precision, is_tentative=True)
        startup.begin("looking in the cache")
        artifact, sources = build_runnable(source, options, config, startup.following(progress))[0], source.paths
    startup.stop()
    executable = Executable(artifact, config, startup=startup)
    executable.progress = progress
    executable.runner  # noqa: B018
    executable.progress = None
    release_llvm_pages()  # Linking alone touches 40 MB of them, and nothing more is linked.
    return Decoder(executable, context, sources), text_spec_of(artifact)


def is_language_model(artifact: MappedArtifact) -> bool:
    return ports.TEXT in artifact.attachments


def text_spec_of(artifact: MappedArtifact) -> TextSpec:
    return TextSpec.from_bytes(artifact.attachment(ports.TEXT))


def _source_of(model: object) -> Source:
    if not isinstance(model, str | os.PathLike):
        raise ModelError(f"a language model is a path or 'hf:owner/repo', but this is of type {type(model).__name__}.")
    # Whatever a config describes, its reader can say by name that it is not supported.
    if os.path.isfile(config := Path(os.fsdecode(model), HUGGING_FACE_CONFIG)):  # noqa: PTH113
        model = main_file_in(config.parent) or config
    source = Source.of(model)
    if not source.is_language_model and not source.artifact_path:
        from tensorkiln.frontends.foreign import describe_other

        raise ModelError(
            f"'{model}' is {describe_other(source.content)}\nA language model is a GGUF file, a Hugging Face folder, "
            "an ONNX Runtime GenAI folder, or a .kiln file that `save` wrote from one."
        )
    return source


def _checked_context(context: object) -> int | None:
    if context is None:
        return None
    if isinstance(context, bool) or not hasattr(context, "__index__") or operator.index(context) < 1:
        raise InputError(f"context must be a whole number of tokens, 1 or more, or None, but it is {context!r}.")
    return operator.index(context)
