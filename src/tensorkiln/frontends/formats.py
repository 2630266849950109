"""The table of model formats, and detection: of a model in memory by its class, and of a file by its contents.

Nothing here imports a front end, so a file that is in the cache starts without its framework.
"""

from __future__ import annotations

import io
import re
import sys
from pathlib import Path
from typing import NamedTuple

from tensorkiln.errors import ModelError

HUB_PREFIX = "hf:"
HUGGING_FACE_CONFIG, GENAI_CONFIG = "config.json", "genai_config.json"
SAFETENSORS, SAFETENSORS_INDEX = "model.safetensors", "model.safetensors.index.json"
#: What a language model's folder may hold about its tokeniser and its generation. None of them has to exist.
TEXT_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    HUGGING_FACE_CONFIG,
    GENAI_CONFIG,
)
_HEADER_BYTES, _CONFIG_BYTES = 256, 1 << 20
VARINT = rb"[\x80-\xff]{0,4}[\x00-\x7f]"
ZIP = rb"PK\x03\x04"
#: Bytecode, or text.
MLIR = rb'ML\xefR|\s*(//|module\b|func\.func\b|"builtin\.module"|[#!][\w.]+ = )'
#: A flatbuffer with no identifier: its root's table of fields comes first, unless it shares that of its gradient.
_JAX_EXPORT = rb".\0{3}(\0\0)?[\x24-\x7e]\0(.\0){7}|[\x04\x08]\0{3}(\0{4})?...[\x80-\xff]"


class Format(NamedTuple):
    #: Its `Frontend`, as a dotted name under this package.
    frontend: str
    #: The classes of its models in memory.
    classes: tuple[str, ...] = ()
    #: Whether those are code, which has a graph only once it is traced.
    is_traced: bool = False
    #: A regular expression for the start of its files.
    magic: bytes | None = None
    #: What its main file is called, if that alone tells the format.
    file_name: str | None = None
    #: A regular expression for something in that file, without which its folder is not taken for such a model.
    mentions: bytes = b""
    #: If those are zip archives, a regular expression for the name of a member that they have.
    member: str | None = None
    #: If a folder may stand for a model, glob patterns for its main file, the one with the magic. The first is best.
    main_files: tuple[str, ...] = ()
    #: Glob patterns for the model's other files, from the folder of the main one, whose stem is "{stem}".
    companions: tuple[str, ...] = ()
    #: The extra of this package that has what the front end imports.
    extra: str | None = None
    #: Whether it is a decoder's weights. Its front end then quantises them to the precision, and no pass does.
    is_language_model: bool = False

    def companions_of(self, main: Path) -> tuple[Path, ...]:
        stem = re.sub(r"[*?[]", r"[\g<0>]", main.stem)
        found = (path for pattern in self.companions for path in main.parent.glob(pattern.format(stem=stem)))
        return tuple(sorted({path for path in found if path != main and path.is_file()}))


#: ONNX has no magic number, so it takes every other file.
ONNX = Format("onnx.frontend.OnnxFrontend", ("onnx.ModelProto",), magic=b"")

FORMATS = (
    # A Keras model on the PyTorch back end is a module too, so this comes first.
    Format("keras.frontend.KerasFrontend", ("keras.Layer",), is_traced=True),
    Format("keras.files.KerasFileFrontend", magic=ZIP, member=r"model\.weights\.\w+$", extra="tensorflow"),
    Format(
        "keras.files.KerasFileFrontend",
        magic=rb"\x89HDF\r\n",
        main_files=("model.weights.h5",),
        companions=("config.json",),
        extra="tensorflow",
    ),
    Format(
        "tensorflow.frontend.SavedModelFrontend",
        magic=rb"\x08\x01\x12%s\n" % VARINT,
        main_files=("saved_model.pb",),
        companions=("variables/variables.index", "variables/variables.data-*"),
        extra="tensorflow",
    ),
    Format(
        "tensorflow.frontend.FunctionFrontend",
        (
            "tensorflow.python.types.core.PolymorphicFunction",
            "tensorflow.python.types.core.ConcreteFunction",
            "tensorflow.python.trackable.autotrackable.AutoTrackable",
        ),
        is_traced=True,
        extra="tensorflow",
    ),
    Format(
        "torch.frontend.TorchFrontend",
        ("torch.nn.Module", "torch.export.ExportedProgram"),
        is_traced=True,
    ),
    Format("tflite.frontend.TfliteFrontend", magic=rb".{4}TFL3", extra="tflite"),
    Format(
        "paddle.frontend.PaddleFrontend",
        magic=rb'\s*\{\s*"base_code"|\n%s\x08\x00\x10\xff{9}\x01' % VARINT,
        main_files=("*.json", "*.pdmodel", "__model__"),
        companions=("{stem}.pdiparams", "__params__"),
        extra="paddle",
    ),
    Format("stablehlo.jitted.JaxFrontend", ("jax.stages.Wrapped", "jax.export.Exported"), is_traced=True, extra="jax"),
    Format("stablehlo.frontend.StableHloFrontend", magic=MLIR + b"|" + _JAX_EXPORT, extra="jax"),
    Format("decoder.frontend.GgufFrontend", magic=b"GGUF", extra="llm", is_language_model=True),
    Format(
        "decoder.frontend.GenaiFrontend",
        file_name=GENAI_CONFIG,
        main_files=(GENAI_CONFIG,),
        companions=TEXT_FILES,
        extra="llm",
        is_language_model=True,
    ),
    Format(
        "decoder.frontend.HuggingFaceFrontend",
        file_name=HUGGING_FACE_CONFIG,
        mentions=rb'ForCausalLM"|"gemma3',
        main_files=(HUGGING_FACE_CONFIG,),
        companions=(*TEXT_FILES, SAFETENSORS_INDEX),
        extra="llm",
        is_language_model=True,
    ),
    ONNX,
)


def format_of_object(model: object) -> Format | None:
    for each in FORMATS:
        # Nothing can be an instance of a class whose module has not been imported.
        places = (name.rpartition(".") for name in each.classes)
        if any(isinstance(model, getattr(sys.modules.get(module), name, ())) for module, _, name in places):
            return each
    return None


def format_of_file(file: Path | bytes) -> Format:
    header = header_of(file)
    for each in FORMATS:
        if isinstance(file, Path) and file.name == each.file_name:
            return each
        if each.magic is None or not re.match(each.magic, header, re.DOTALL):
            continue
        if each.member is None or any(re.match(each.member, name) for name in members_of(file) or ()):
            return each
    return ONNX


def main_file_in(folder: Path) -> Path | None:
    """The file that a folder stands for, if it holds a model of several files."""
    for each in FORMATS:
        for pattern in each.main_files:
            found = [path for path in sorted(folder.glob(pattern)) if path.is_file() and format_of_file(path) is each]
            if len(found) > 1:
                raise ModelError(f"'{folder}' holds {len(found)} models. Name the file of one, such as '{found[0]}'.")
            if found and (not each.mentions or re.search(each.mentions, header_of(found[0], _CONFIG_BYTES))):
                return found[0]
    return None


def later_parts(first: Path) -> list[Path]:
    """The files that follow the first part of a split GGUF model, going by its name alone."""
    if not (match := re.fullmatch(r"(.*)-00001-of-([0-9]{5})\.gguf", first.name, re.DOTALL)):
        return []
    return [first.with_name(f"{match[1]}-{part:05}-of-{match[2]}.gguf") for part in range(2, int(match[2]) + 1)]


def header_of(file: Path | bytes, nbytes: int = _HEADER_BYTES) -> bytes:
    if isinstance(file, bytes):
        return file[:nbytes]
    try:
        with file.open("rb") as opened:
            return opened.read(nbytes)
    except OSError:
        return b""  # The front end will say why it cannot be read.


def members_of(archive: Path | bytes) -> list[str] | None:
    """The names in a zip archive, or None if it is damaged."""
    import zipfile

    try:
        with zipfile.ZipFile(io.BytesIO(archive) if isinstance(archive, bytes) else archive) as opened:
            return opened.namelist()
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError):
        return None
