"""Language models behind the front-end protocol: a reader's checkpoint becomes a network, with its text attached."""

from __future__ import annotations

from abc import abstractmethod
from pathlib import Path

from tensorkiln.frontends.decoder import ports
from tensorkiln.frontends.decoder.description import Checkpoint
from tensorkiln.frontends.decoder.fields import Fields, read_file, read_json
from tensorkiln.frontends.decoder.hugging_face import describe, hugging_face_checkpoint
from tensorkiln.frontends.decoder.network import decoder_network
from tensorkiln.frontends.decoder.precision import check_precision
from tensorkiln.frontends.decoder.safetensors_file import weight_files
from tensorkiln.frontends.decoder.text_spec import TextSpec
from tensorkiln.frontends.decoder.vocabulary import text_spec_of_folder, text_spec_of_gguf
from tensorkiln.frontends.formats import TEXT_FILES, later_parts
from tensorkiln.frontends.source import Frontend, Imported
from tensorkiln.options import CompileOptions
from tensorkiln.runtime.files.snapshots import FileChangedError
from tensorkiln.runtime.files.sources import SourceFiles


class DecoderFrontend(Frontend):
    @abstractmethod
    def open(self) -> tuple[Checkpoint, TextSpec]: ...

    def read(self, options: CompileOptions) -> Imported:
        check_precision(options.precision)
        checkpoint, text = self.open()
        imported = decoder_network(checkpoint, options)
        imported.network.attachments[ports.TEXT] = text.to_bytes()
        return imported


class GgufFrontend(DecoderFrontend):
    def __init__(self, model: SourceFiles | bytes) -> None:
        self._model = model

    def files(self) -> dict[str, Path]:
        return {} if isinstance(self._model, bytes) else {path.name: path for path in later_parts(self._model.path)}

    def check(self) -> None:
        decoder_network(self._read()[0], CompileOptions())

    def open(self) -> tuple[Checkpoint, TextSpec]:
        checkpoint, metadata = self._read()
        return checkpoint, text_spec_of_gguf(metadata.values)

    def _read(self) -> tuple[Checkpoint, Fields]:
        from tensorkiln.frontends.decoder.gguf_file import read_gguf
        from tensorkiln.frontends.decoder.gguf_model import gguf_checkpoint

        contents = read_gguf(self._model)
        return gguf_checkpoint(contents), contents.metadata


class FolderFrontend(DecoderFrontend):
    """Its main file is a config."""

    def __init__(self, files: SourceFiles) -> None:
        self._files = files

    def _text(self) -> TextSpec:
        """Its reader takes a folder, so the files are pinned before that runs and checked after."""
        files = self._files
        paths = [path for path in files.paths if path.name in TEXT_FILES]
        for path in paths:
            read_file(files, path)
        text = text_spec_of_folder(files.path.parent)
        if changed := [path for path in paths if not files.versions[path].is_at(path)]:
            raise FileChangedError(changed[0])
        return text


class HuggingFaceFrontend(FolderFrontend):
    def files(self) -> dict[str, Path]:
        describe(read_json(self._files, self._files.path))  # Gigabytes are not fetched only to be refused.
        return {path.name: path for path in weight_files(self._files)}

    def open(self) -> tuple[Checkpoint, TextSpec]:
        return hugging_face_checkpoint(self._files), self._text()


class GenaiFrontend(FolderFrontend):
    def files(self) -> dict[str, Path]:
        from tensorkiln.frontends.decoder.genai import onnx_files
        from tensorkiln.frontends.onnx.frontend import OnnxFrontend

        graph = onnx_files(self._files)
        return {graph.path.name: graph.path} | (OnnxFrontend(graph).files() if graph.path.is_file() else {})

    def open(self) -> tuple[Checkpoint, TextSpec]:
        from tensorkiln.frontends.decoder.genai import genai_checkpoint

        return genai_checkpoint(self._files), self._text()
