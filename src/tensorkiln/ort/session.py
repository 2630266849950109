"""`InferenceSession`."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorkiln import settings
from tensorkiln.dtypes import Array
from tensorkiln.errors import Error, ModelError
from tensorkiln.ort.binding import IOBinding
from tensorkiln.ort.description import ModelMetadata, NodeArg
from tensorkiln.ort.environment import PROVIDER, Providers, check_providers, current_seed
from tensorkiln.ort.errors import Fail, translated
from tensorkiln.ort.options import RunOptions, SessionOptions
from tensorkiln.ort.sources import ModelFile
from tensorkiln.ort.values import OrtValue, unwrapped

if TYPE_CHECKING:
    from tensorkiln.api.model import Model


class InferenceSession:
    """A model, compiled for the device and the precision that `TENSORKILN_DEVICE` and `TENSORKILN_PRECISION` name."""

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
        **unused: Any,
    ) -> None:
        check_providers(providers, provider_options)
        self._file = ModelFile(path_or_bytes)
        self._options = options = sess_options or SessionOptions()
        # Programs read these, although ONNX Runtime keeps them to itself.
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None

        self._replaced = {name: value.numpy() for name, value in options._initializers.items()}
        self._keywords: dict[str, Any] = {
            "device": settings.drop_in_device(),
            "precision": settings.drop_in_precision(),
            "threads": options.intra_op_num_threads if options.intra_op_num_threads > 0 else None,
            "shapes": self._file.shapes(options._sizes_by_name, options._sizes_by_denotation),
        }
        self._model = self._compile()
        self._model._group.random.seed = current_seed()
        self._input_names = frozenset(port.name for port in self._model.inputs)
        if options.optimized_model_filepath:
            self._save_optimized(Path(options.optimized_model_filepath))

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        """The outputs of these names, or all of them."""
        return self._run(output_names, input_feed, run_options)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        return [OrtValue(result) for result in self._run(output_names, input_dict_ort_values, run_options)]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Runs on another thread, which then calls `callback(outputs, user_data, error)`. No error is ""."""
        feeds = dict(input_feed)

        def work() -> None:
            try:
                results, failure = self._run(output_names, feeds, run_options), ""
            except Exception as error:
                results, failure = [], str(error)
            callback(results, user_data, failure)

        threading.Thread(target=work, name="tensorkiln-run-async").start()

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        iobinding._run(run_options)

    def get_inputs(self) -> list[NodeArg]:
        return [NodeArg.of(port) for port in self._model.inputs]

    def get_outputs(self) -> list[NodeArg]:
        return [NodeArg.of(port) for port in self._model.outputs]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return self._file.overridable()

    def get_modelmeta(self) -> ModelMetadata:
        return ModelMetadata(dict(self._model.metadata), self._file)

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_providers(self) -> list[str]:
        return [PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {PROVIDER: {}}

    def set_providers(
        self, providers: Providers | None = None, provider_options: Sequence[Mapping[Any, Any]] | None = None
    ) -> None:
        check_providers(providers, provider_options)

    def enable_fallback(self) -> None:
        """There is no other provider to fall back on."""

    disable_fallback = enable_fallback

    def end_profiling(self) -> str:
        """No file is written."""
        return ""

    def get_profiling_start_time_ns(self) -> int:
        return 0

    def _save_optimized(self, path: Path) -> None:
        from tensorkiln.runtime.files.atomic import check_destination, replacing

        try:
            check_destination(path, self._file.paths())
            with replacing(path) as file:
                file.write(self._file.edited(self._replaced).SerializeToString())
        except OSError as error:
            raise Fail(f"cannot write '{path}': {error.strerror}.") from None
        except Error as error:
            raise Fail(str(error)) from None

    def _compile(self) -> Model:
        from tensorkiln import compile

        source = self._file.edited(self._replaced) if self._replaced else self._file.content
        try:
            return compile(source, **self._keywords)
        except Error as error:
            if isinstance(error, ModelError):
                self._file.outline  # noqa: B018 - A file that cannot even be parsed has an exception of its own.
            raise translated(error) from None

    @cached_property
    def _overridable_names(self) -> frozenset[str]:
        return frozenset(initializer.name for initializer in self._file.overridable())

    def _takes(self, name: str) -> bool:
        return name in self._input_names or name in self._overridable_names

    def _check_complete(self, feeds: Mapping[str, Any]) -> None:
        if missing := [port.name for port in self._model.inputs if port.name not in feeds and not port.is_optional]:
            raise ValueError(f"Required inputs ({missing}) are missing from input feed ({list(feeds)}).")

    def _run(
        self,
        names: Sequence[str] | None,
        feeds: Mapping[str, Any],
        options: RunOptions | None,
        out: Mapping[str, Array] | None = None,
    ) -> list[Any]:
        if feeds.keys() != self._input_names:
            self._check_complete(feeds)
        feeds = {name: unwrapped(value) for name, value in feeds.items()}
        try:
            if options is None:
                results = self._model.run(feeds, names or None, out=out)
            else:
                from tensorkiln.runtime.hooks import Watch

                _obey(options)
                results = self._model._run(feeds, names or None, out, Watch(cancel=lambda: _obey(options)))
        except Error as error:
            raise translated(error) from None
        return [results[name] for name in names or self._model._output_names]


def _obey(options: RunOptions) -> None:
    if options.terminate:
        raise Fail("the run was ended because its options have `terminate` set.")
