"""Keras's files: `.keras`, the same as a folder, and the legacy `.h5`. Keras loads them, in its safe mode.

The configuration is checked first, which needs no framework, and refuses more than safe mode does.
"""

from __future__ import annotations

import json
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.frontends import foreign
from tensorkiln.frontends.converted import ModelFiles
from tensorkiln.frontends.source import Frontend, Imported
from tensorkiln.options import CompileOptions
from tensorkiln.runtime.artifact.program import Manifest

_MAX_CONFIG_BYTES = 64 << 20
_MAX_CAUSE_LENGTH = 400
_COMPILE_IN_MEMORY = "If you trust the file, load it with Keras, and give `kiln.compile` the model"
#: These load another file, or a pickle.
_LOADERS = ("TFSMLayer", "TorchModuleWrapper", "KerasLayer")
#: A `Lambda` may name any function of Keras, and gives it arguments of the file's choice.
_HARMLESS_MODULES = ("keras.ops.", "keras.activations.", "keras.src.ops.", "keras.src.activations.")


class KerasFileFrontend(ModelFiles):
    def read(self, options: CompileOptions) -> Imported:
        return self._loaded(options).read(options)

    def ports(self, options: CompileOptions) -> Manifest:
        return self._loaded(options).ports(options)

    def as_onnx(self, options: CompileOptions) -> Frontend | None:
        return self._loaded(options).as_onnx(options)

    def _loaded(self, options: CompileOptions) -> Frontend:
        # What Keras has to say of how the model was built is for its author.
        with self.staged() as main, warnings.catch_warnings(action="ignore"):
            path, config = self._located(main)
            for part in _objects_in(config):
                self._check(part)
                self.is_self_contained &= not _is_registered(part)
            model = self._load(path)
            from tensorkiln.frontends.keras.frontend import KerasFrontend

            return KerasFrontend(model, options, None, None)

    def _located(self, main: Path) -> tuple[Path, Any]:
        """What to give Keras, which goes by the suffix, and the model's configuration."""
        content = self.model if isinstance(self.model, bytes) else self.model.read(self.model.path)
        try:
            if content[:2] == b"PK":
                with zipfile.ZipFile(main) as archive, archive.open("config.json") as member:
                    path, text = main.with_name("model.keras"), member.read(_MAX_CONFIG_BYTES)
            elif main.name == "model.weights.h5" and main.with_name("config.json").exists():
                return main.parent, json.loads(main.with_name("config.json").read_bytes())
            elif content.find(b"model_config") < 0:
                raise ModelError(f"{self.what} is {foreign.describe_file(content, getattr(self.model, 'path', None))}")
            else:
                import h5py

                with h5py.File(main) as file:
                    path, text = main.with_name("model.h5"), file.attrs["model_config"]
            return main.replace(path), json.loads(text)
        except (ModelError, ImportError):
            raise
        except Exception as error:  # Each of the readers has its own.
            raise ModelError(f"{self.what} is a Keras file that is cut off or damaged: {_cause(error)}.") from None

    def _check(self, part: dict[str, Any]) -> None:
        kind, config = part.get("class_name"), part.get("config")
        layer = f"the {kind} layer '{config.get('name')}'" if isinstance(config, dict) else f"a {kind} layer"
        if kind in _LOADERS:
            raise UnsupportedError(f"{self.what} has {layer}, which loads other files. {_COMPILE_IN_MEMORY}.")
        is_lambda = kind == "Lambda" and not (isinstance(config, dict) and _is_harmless(config.get("function")))
        if is_lambda or kind == "__lambda__":
            raise UnsupportedError(
                f"{self.what} has Python code in {layer}, and code from a file is never run. {_COMPILE_IN_MEMORY}."
            )

    def _load(self, path: Path) -> Any:
        """In a stateless scope no weight is initialised, so one takes memory only if the file has its values."""
        import keras
        from keras.src.backend.common import global_state

        try:
            with keras.StatelessScope(initialize_variables=False) as scope:
                model = keras.saving.load_model(path, compile=False, safe_mode=True)
        except ImportError:
            raise
        except Exception as error:  # Keras raises whatever a layer's constructor does.
            raise self._failure(error) from None
        finally:
            # Keras would initialise them all as the next scope ends, even those of a model that failed.
            deferred = global_state.get_global_attribute("uninitialized_variables", [])
            global_state.set_global_attribute("uninitialized_variables", [])
        for variable in deferred:
            if (value := scope.get_current_value(variable)) is not None:
                variable._initializer = lambda shape, dtype: value
            variable._deferred_initialize()
        return model

    def _failure(self, error: BaseException) -> ModelError | UnsupportedError:
        while error.__context__ and "Exception encountered" in str(error):
            error = error.__context__
        if any(text in str(error) for text in ("Could not locate", "Unknown layer", "cannot be imported")):
            return UnsupportedError(
                f"{self.what} needs Python code that is not in it: {_cause(error).partition('. ')[0]}. Register that "
                "with `keras.saving.register_keras_serializable` first, or give `kiln.compile` the loaded model."
            )
        return ModelError(f"Keras cannot load {self.what}: {_cause(error)}.")


def _objects_in(config: Any) -> Iterator[dict[str, Any]]:
    waiting = [config]
    while waiting:
        if isinstance(part := waiting.pop(), dict):
            yield part
            waiting += part.values()
        elif isinstance(part, list):
            waiting += part


def _is_registered(part: dict[str, Any]) -> bool:
    """Whether it is a class or a function of the program's own, which is known as "package>name"."""
    names = [part.get(key) for key in ("registered_name", "class_name", "config", "activation")]
    return any(isinstance(name, str) and ">" in name and not name.startswith("keras") for name in names)


def _is_harmless(function: Any) -> bool:
    """Keras looks a function of any other package up only among those that the program has registered."""
    if not isinstance(function, dict) or function.get("class_name") != "function":
        return False
    module = f"{function.get('module')}."
    return not module.startswith("keras") or module.startswith(_HARMLESS_MODULES)


def _cause(error: BaseException) -> str:
    text = " ".join(str(error).partition("Full object config")[0].split()).rstrip(".") or type(error).__name__
    return text if len(text) <= _MAX_CAUSE_LENGTH else f"{text[:_MAX_CAUSE_LENGTH]}.."
