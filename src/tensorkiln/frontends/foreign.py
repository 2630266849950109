"""What a file or a folder is that no front end takes, or that ONNX's was given. Nothing is unpickled."""

from __future__ import annotations

import mmap
import re
import shlex
from pathlib import Path

from tensorkiln.frontends.formats import GENAI_CONFIG, HUGGING_FACE_CONFIG, VARINT, ZIP, header_of, members_of

_FROM_PYTORCH = """Load it into its module, and compile that:
  module.load_state_dict({})
  model = kiln.compile(module.eval(), example_inputs=(x,))"""
#: Formats that have front ends, and so come here only from what reads ONNX alone.
_COMPILED = {
    "keras": "a Keras model",
    "saved model": "a TensorFlow SavedModel",
    "tflite": "a TensorFlow Lite model",
    "paddle": "a Paddle model",
    "gguf": "a GGUF file",
}

#: Magic numbers. They are tried only on what does not parse as an ONNX model.
_MAGIC = {
    "lfs": rb"version https://git-lfs",
    "page": rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml)",
    "zip": ZIP,
    "checkpoint": rb"\x80[\x02-\x05](\x95.{8})?\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19",
    "pickle": rb"\x80[\x02-\x05]",
    "gzip": rb"\x1f\x8b",
    "hdf5": rb"\x89HDF",
    "numpy": rb"\x93NUMPY",
    "gguf": rb"GGUF",
    "tflite": rb".{4}TFL3",
    "safetensors": rb'.{4}\0{4}\{"',
    "paddle": rb'\s*\{\s*"base_code"|\n%s\x08\x00\x10\xff{9}\x01' % VARINT,
    "paddle weights": rb"\0{16}.\0{3}\x08",
    "saved model": rb"\x08\x01\x12%s\n" % VARINT,
    "graph def": rb"\n%s\n.{2,128}?\x12(\x0bPlaceholder|\x05Const)" % VARINT,
    "json": rb'\s*\{\s*"',
}
#: What an archive of each kind has among its members.
_MEMBERS = {
    "keras": r"model\.weights\.(h5|npz|json)$",
    "exported": r"(.*/)?(archive_format|serialized_exported_program\.json)$",
    "torchscript": r"[^/]*/constants\.pkl$",
    "checkpoint": r"[^/]*/data\.pkl$",
    "numpy": r".*\.npy$",
}
#: Kinds that differ in what they hold further on.
_MARKS = {"hdf5": (b"model_config", "keras"), "pickle": (b"StructuredToParameterName@@", "paddle checkpoint")}


def describe_file(content: bytes | mmap.mmap, path: Path | None) -> str | None:
    """What follows "the file is", or None if it is nothing that we know."""
    kind = next((kind for kind, magic in _MAGIC.items() if re.match(magic, content[:256], re.DOTALL)), None)
    if kind == "zip":
        kind = _kind_of_archive(path or bytes(content))
    elif kind in _MARKS and content.find(_MARKS[kind][0]) >= 0:
        kind = _MARKS[kind][1]
    return kind and _description(kind, path or Path("FILE"))


def describe_other(model: object) -> str:
    """What follows "the file is", for one that was expected to be a language model."""
    path = model if isinstance(model, Path) else None
    start = header_of(path) if path else b""
    if path and path.suffix == ".gguf" and not describe_file(start, path):
        return f"not a GGUF file: it starts with {start[:4]!r}." if start else "empty. Download it again."
    if path and any((path.parent / name).is_file() for name in (HUGGING_FACE_CONFIG, GENAI_CONFIG)):
        return "not a language model by itself. If it is part of one, name its folder."
    return describe_file(start, path) or "not a language model."


def describe_folder(folder: Path) -> str:
    if models := sorted([*folder.glob("*.onnx"), *folder.glob("onnx/*.onnx")]):
        return f"a folder. Name the model's .onnx file, such as '{models[0]}'."
    if models := sorted(folder.glob("*.gguf")):
        return f"a folder. Name one of its GGUF files, such as '{models[0]}'."
    if (folder / "saved_model.pb").is_file():
        return "a SavedModel's folder. `kiln.compile` takes one, unless its saved_model.pb is empty or damaged."
    if any(folder.glob("*.pdiparams")):
        return "a Paddle model's folder. `kiln.compile` takes one, unless its .json or .pdmodel is missing or damaged."
    if any((folder / name).is_file() for name in ("config.json", "model_index.json")):
        return f"the folder of a Hugging Face model, which has no .onnx file. {_with_optimum(folder)}"
    return "a folder. Name the model's file."


def _kind_of_archive(file: Path | bytes) -> str:
    if (names := members_of(file)) is None:
        return "broken zip"
    return next((kind for kind, name in _MEMBERS.items() if any(re.match(name, x) for x in names)), "zip")


def _description(kind: str, path: Path) -> str:
    name, file = str(path), shlex.quote(str(path))
    if kind in _COMPILED:
        return f"{_COMPILED[kind]}, not an ONNX model. `kiln.compile` takes it."
    match kind:
        case "hdf5":
            return (
                "an HDF5 file with no model in it, such as Keras's weights. Build the model, and compile that:\n"
                f"  model.load_weights({name!r})\n  compiled = kiln.compile(model)"
            )
        case "graph def":
            command = f"python -m tf2onnx.convert --graphdef {file} --inputs INPUT:0 --outputs OUTPUT:0"
            remedy = _converted("tensorflow tf2onnx", f"{command} --output model.onnx")
            return f"a frozen TensorFlow graph, which does not say what its outputs are. {remedy}"
        case "paddle weights":
            return "a Paddle model's weights. Give `kiln.compile` their folder, or the .json or .pdmodel beside them."
        case "paddle checkpoint":
            return (
                "a Paddle checkpoint, which holds weights but no graph. Load it into its layer, and save that:\n"
                f"  layer.set_state_dict(paddle.load({name!r}))\n"
                '  paddle.jit.save(layer, "inference/model", input_spec=[paddle.static.InputSpec(shape)])'
            )
        case "exported":
            return f"an exported PyTorch program. Compile that:\n  model = kiln.compile(torch.export.load({name!r}))"
        case "torchscript":
            return (
                "a TorchScript module. Convert it, with an example input x:\n"
                f'  torch.onnx.export(torch.jit.load({name!r}), (x,), "model.onnx", dynamo=False)'
            )
        case "checkpoint" | "safetensors":
            what = "a PyTorch checkpoint" if kind == "checkpoint" else "a safetensors file"
            load = "torch.load" if kind == "checkpoint" else "safetensors.torch.load_file"
            is_from_hub = (path.parent / "config.json").is_file() and path.exists()
            remedy = _with_optimum(path.parent) if is_from_hub else _FROM_PYTORCH.format(f"{load}({name!r})")
            return f"{what}, which holds weights but no graph. {remedy}"
    return {
        "lfs": "a Git LFS pointer, not the model itself. Run `git lfs pull` in its repository.",
        "page": "an HTML or XML page, not a model. Download the raw file.",
        "zip": "a zip archive, not an ONNX model. Unpack it first.",
        "broken zip": "a zip archive, such as a PyTorch or Keras file, that is cut off or damaged. Download it again.",
        "pickle": "a Python pickle, and is never unpickled. Export the model to ONNX with the library that made it.",
        "gzip": "compressed with gzip. Unpack it first.",
        "numpy": "a file of NumPy arrays, not an ONNX model.",
        "json": "JSON text, not an ONNX model.",
    }[kind]


def _converted(packages: str, *commands: str) -> str:
    return "\n  ".join(["Convert it to ONNX:", f"pip install {packages}", *commands])


def _with_optimum(folder: Path) -> str:
    command = f"optimum-cli export onnx --model {shlex.quote(str(folder))} --task TASK exported"
    return f"{_converted('optimum-onnx', command)}\nTASK is what it does, such as feature-extraction."
