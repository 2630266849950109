"""`InferenceSession`, and `IOBinding` for inputs and outputs in memory that the program keeps from run to run."""

from __future__ import annotations

import ctypes
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from tensorkiln.dtypes import Array
from tensorkiln.errors import Error
from tensorkiln.ort.environment import PROVIDER, Providers, check_providers
from tensorkiln.ort.errors import Fail, translated
from tensorkiln.ort.memory import OrtMemoryInfo
from tensorkiln.ort.model_file import ModelFile, ModelMetadata, NodeArg
from tensorkiln.ort.options import RunOptions, SessionOptions
from tensorkiln.ort.values import OrtValue, check_device_type, numpy_type, unwrapped

if TYPE_CHECKING:
    from tensorkiln.api.model import Model
    from tensorkiln.ort.profiling import SessionTrace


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
        from tensorkiln.ort.compiling import openmp_pause_for

        check_providers(providers, provider_options)
        self._file = ModelFile(path_or_bytes)
        self._options = options = sess_options or SessionOptions()
        self._trace = self._open_trace() if options.enable_profiling else None
        # Programs read these, although ONNX Runtime keeps them to itself.
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None

        self._model = self._compile()
        self._pause_openmp = openmp_pause_for(self._model)
        #: For runs that feed more than a scalar where the file declares one, by the ranks that they feed.
        self._variants: dict[tuple[tuple[str, int], ...], Model] = {}
        tensors = (port for port in self._model.inputs if port.key_dtype is None and not port.is_container)
        self._scalar_inputs = [port.name for port in tensors if not port.shape]
        self._input_names = frozenset(port.name for port in self._model.inputs)
        self._output_names = [port.name for port in self._model.outputs]
        self._known_outputs = frozenset(self._output_names)
        if options.optimized_model_filepath:
            self._save_optimized(Path(options.optimized_model_filepath))
        if self._trace:
            self._trace.add_span("session_initialization", self._trace.start)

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

    def get_input_memory_infos(self) -> list[OrtMemoryInfo]:
        return [OrtMemoryInfo() for _ in self._model.inputs]

    def get_output_memory_infos(self) -> list[OrtMemoryInfo]:
        return [OrtMemoryInfo() for _ in self._model.outputs]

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

    def set_ep_dynamic_options(self, options: Mapping[str, str]) -> None:
        """The provider has none."""

    create_ortvalue_from_shape_and_type = staticmethod(OrtValue.ortvalue_from_shape_and_type)

    def end_profiling(self) -> str:
        """Writes the trace of the runs so far, and gives its path. Later runs are not recorded."""
        trace, self._trace = self._trace, None
        try:
            return trace.close() if trace else ""
        except OSError as error:
            raise Fail(f"cannot write '{error.filename}': {error.strerror}.") from None

    def get_profiling_start_time_ns(self) -> int:
        return self._trace.start if self._trace else 0

    def _open_trace(self) -> SessionTrace:
        from tensorkiln.ort.profiling import SessionTrace

        trace = SessionTrace(self._options.profile_file_prefix)
        weakref.finalize(self, trace.close)
        return trace

    def _save_optimized(self, path: Path) -> None:
        from tensorkiln.runtime.files.atomic import check_destination, replacing

        if path.suffix == ".ort":
            raise Fail(f"cannot write '{path}': only the ONNX format is written. Give a name that ends in .onnx.")
        try:
            check_destination(path, self._file.paths())
            with replacing(path) as file:
                file.write(self._file.edited(self._options).SerializeToString())
        except OSError as error:
            raise Fail(f"cannot write '{path}': {error.strerror}.") from None
        except Error as error:
            raise Fail(str(error)) from None

    def _compile(self, ranks: Mapping[str, int] | None = None) -> Model:
        from tensorkiln.ort.compiling import compile_for_session

        options, content = self._options, self._file.content
        is_edited = (
            ranks
            or options.initializers
            or options.external_files
            or (options.external_folder and isinstance(content, bytes))
        )
        shapes = self._file.shapes(options.sizes_by_name, options.sizes_by_denotation)
        threads = options.intra_op_num_threads if options.intra_op_num_threads > 0 else None
        try:
            return compile_for_session(self._file.edited(options, ranks) if is_edited else content, threads, shapes)
        except Error as error:
            self._file.proto  # noqa: B018 - A file that is not ONNX at all has an exception of its own.
            raise translated(error) from None

    @cached_property
    def _overridable_names(self) -> frozenset[str]:
        return frozenset(initializer.name for initializer in self._file.overridable())

    def _has_input(self, name: str) -> bool:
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
        is_plain = options is None and out is None and type(feeds) is dict and self._knows(names) and not self._trace
        # Not in a `with` statement, whose null context would slow the shortest calls.
        if self._pause_openmp:
            self._pause_openmp.begin_call()
        try:
            if not is_plain or (results := self._model.specializer.try_execute(feeds)) is None:
                results = self._convert_and_run(names or None, feeds, options, out)
        except Error as error:
            raise translated(error) from None
        if self._pause_openmp:
            self._pause_openmp.end_call()
        return [results[name] for name in names or self._output_names]

    def _knows(self, names: Sequence[str] | None) -> bool:
        try:
            return names is None or (type(names) is list and self._known_outputs.issuperset(names))
        except TypeError:
            return False

    def _convert_and_run(
        self,
        names: Sequence[str] | None,
        feeds: Mapping[str, Any],
        options: RunOptions | None,
        out: Mapping[str, Array] | None,
    ) -> dict[str, Any]:
        if feeds.keys() != self._input_names:
            self._check_complete(feeds)
            # One dict may then serve models with and without some input.
            feeds = {name: value for name, value in feeds.items() if value is not None or name in self._input_names}
        feeds = {name: unwrapped(value) for name, value in feeds.items()}
        model, trace = self._model_for(feeds), self._trace
        if options is None and trace is None:
            return model.run(feeds, names, out=out)
        from tensorkiln.runtime.hooks import Instruments, TimingLog

        _check_terminate(options)
        cancel = partial(_check_terminate, options)
        if trace is None:
            return model.specializer.run(feeds, names, out, Instruments(cancel=cancel))
        dispatches, log = model.specializer.resolve(feeds)[0].executable.runner.program["dispatches"], TimingLog()
        start = time.time_ns()
        results = model.specializer.run(feeds, names, out, Instruments(timing_log=log, cancel=cancel))
        trace.add_run(start, log.entries(), dispatches)
        return results

    def _model_for(self, feeds: Mapping[str, Any]) -> Model:
        """ONNX Runtime takes a tensor of any rank for an input that is declared as a scalar."""
        ranks = tuple((name, rank) for name in self._scalar_inputs if (rank := np.ndim(feeds[name])))
        if ranks and ranks not in self._variants:
            self._variants[ranks] = self._compile(dict(ranks))
        return self._variants[ranks] if ranks else self._model


def _check_terminate(options: RunOptions | None) -> None:
    if options and options.terminate:
        raise Fail("the run was ended because its options have `terminate` set.")


class IOBinding:
    def __init__(self, session: InferenceSession) -> None:
        self._session = session
        self._feeds: dict[str, Any] = {}
        #: In the order of binding. None leaves the memory to the run.
        self._destinations: dict[str, OrtValue | None] = {}
        self._results: list[OrtValue] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        if not self._session._has_input(name):
            raise RuntimeError(f"the model has no input {name!r}.")
        self._feeds[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, unwrapped(ortvalue))

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: DTypeLike | int,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        check_device_type(device_type)
        self.bind_cpu_input(name, _array_at(buffer_ptr, element_type, shape))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: DTypeLike | int | None = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        check_device_type(device_type)
        if buffer_ptr is None:
            self._destinations[name] = None
        elif element_type is None or shape is None:
            raise ValueError(f"binding {name!r} to an address needs element_type and shape too.")
        else:
            self._destinations[name] = OrtValue(_array_at(buffer_ptr, element_type, shape))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._destinations[name] = ortvalue

    def get_outputs(self) -> list[OrtValue]:
        return list(self._results)

    get_outputs_as_ortvaluevector = get_outputs

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [result.numpy().copy() if result.is_tensor() else unwrapped(result) for result in self._results]

    def clear_binding_inputs(self) -> None:
        self._feeds.clear()

    def clear_binding_outputs(self) -> None:
        self._destinations.clear()
        self._results = []

    def synchronize_inputs(self) -> None:
        """There is never anything to wait for."""

    synchronize_outputs = synchronize_inputs

    def _run(self, options: RunOptions | None) -> None:
        if not self._destinations:
            raise RuntimeError("no output is bound. Call bind_output for each one that is wanted.")
        bound = {name: value.numpy() for name, value in self._destinations.items() if value is not None}
        results = self._session._run(list(self._destinations), self._feeds, options, bound)
        self._results = [
            destination or OrtValue(result)
            for destination, result in zip(self._destinations.values(), results, strict=True)
        ]


def _array_at(address: int, element_type: DTypeLike | int, shape: Sequence[int]) -> Array:
    """The program vouches for the memory, and keeps it alive."""
    dtype = numpy_type(element_type)
    if not (count := math.prod(shape)):
        return np.empty(shape, dtype)
    if not address:
        raise RuntimeError(f"a tensor of shape {tuple(shape)} cannot be at the address 0.")
    memory = memoryview((ctypes.c_byte * (count * dtype.itemsize)).from_address(address))
    return np.frombuffer(memory, dtype).reshape(shape)
