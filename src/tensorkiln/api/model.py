"""`Model`: the public face of a compiled model. `Executable` runs its code, and `Specializer` compiles any more."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, SupportsIndex

from tensorkiln.api.build import save_artifact
from tensorkiln.api.specialize import Specializer
from tensorkiln.api.stream import Stream
from tensorkiln.errors import ArtifactError, UnsupportedError
from tensorkiln.frontends.source import CallingConvention
from tensorkiln.runtime.io import HostTensor, arrays_for, as_device_tensor, bind_arguments, to_device
from tensorkiln.runtime.opencl.tensors import DeviceTensor

if TYPE_CHECKING:
    from tensorkiln.diagnostics.profiling.profile import Profile
    from tensorkiln.diagnostics.tracing.trace import Trace


class Model:
    """What `kiln.compile` and `kiln.load` give. Several threads may call it at once, and it can be pickled.

    Attributes:
        inputs: Each with a `name`, a `dtype` and a `shape`, whose sizes are ints, or names where they vary.
        outputs: The same, for the outputs.
        metadata: The key-value pairs of the model's file.
    """

    def __init__(self, specializer: Specializer, convention: CallingConvention | None = None) -> None:
        #: For the rest of Tensorkiln. It is not part of the public interface.
        self.specializer = specializer
        self.inputs, self.outputs = specializer.inputs, specializer.outputs
        self.metadata = dict(specializer.metadata)
        self._convention = convention
        self._output_names = [port.name for port in self.outputs]
        #: A call with this many inputs overrides no initialiser, so it can go straight to the default executable.
        self._fast_path_inputs = len(self.inputs) if specializer.default and not specializer.edges else -1

    def run(
        self,
        feeds: Mapping[str, Any],
        outputs: Sequence[str] | None = None,
        *,
        out: Mapping[str, Any] | None = None,
        keep_on_device: bool = False,
    ) -> dict[str, Any]:
        """Runs the model once, and gives its outputs by name. They are the caller's own.

        Args:
            feeds: The inputs by name: arrays of any layout, anything with DLPack or `__array__`, or lists and numbers,
                which take the input's type. An initialiser that the file lists as an input may be among them.
                A tensor on the model's device is read where it is.
            outputs: The outputs to give, in this order. None gives all, in the model's order.
            out: Arrays or device tensors of the right type and shape to write outputs into, by name.
            keep_on_device: Whether to give tensors on the device, whose `numpy()` gives an array. The call may then
                return before the device has finished.
        """
        specializer = self.specializer
        if outputs is None and out is None and type(feeds) is dict and len(feeds) == self._fast_path_inputs:
            if not keep_on_device and (by_name := specializer.try_execute(feeds)) is not None:
                return by_name  # type: ignore[no-any-return]
            arrays = arrays_for(self.inputs, feeds, specializer.device)
            results = specializer.execute(arrays, None, None, keep_on_device)
            if keep_on_device and not specializer.device:
                results = list(map(as_device_tensor, results))
            return dict(zip(self._output_names, results))  # noqa: B905
        return specializer.run(feeds, outputs, out, None, keep_on_device)

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        """Runs the model on inputs by position or by name. Gives its one output, or a tuple of them."""
        if self._convention:
            return self._convention.call(self.run, self._convention.feeds(positional, named))
        if named or (results := self.specializer.try_execute(positional)) is None:
            by_name = self.run(bind_arguments(self.inputs, positional, named))
            results = list(map(by_name.__getitem__, self._output_names))
        return results[0] if len(results) == 1 else tuple(results)

    def to_device(self, array: Any) -> DeviceTensor | HostTensor:
        """Copies an array to the model's device, to serve as an input any number of times."""
        return to_device(array, self.specializer.device)

    def stream(self, state: Mapping[str, str], initial: Mapping[str, Any] | None = None) -> Stream:
        """Gives a stream, whose `run` feeds outputs back as the next call's inputs, and whose `reset` starts again.

        An output that is its input with new elements behind it along one axis, as a KV cache is, grows in place.

        Args:
            state: From the name of each such input to the name of its output.
            initial: First values, by input name. The default is zeros, with no elements along an axis that grows. Any
                other size that varies is taken from an input of the first call that gives it the same name.
        """
        if dependence := self.specializer.dependence:
            raise UnsupportedError(f"the model cannot be streamed: {dependence.explain()}")
        if self.specializer.edges:
            raise UnsupportedError("the model cannot be streamed: it has strings or maps among its inputs or outputs.")
        return Stream(self.specializer, state, {} if initial is None else initial)

    def profile(self, feeds: Mapping[str, Any], *, seconds: float = 1.0) -> Profile:
        """Runs the model for about that long, and says where the time of one run goes.

        The result has `dispatches`, each with `name`, `origins`, `calls`, `seconds`, `flops` and `bytes`; `overhead`,
        the share of a run that lies outside them; and `findings`, each with a `message` and a `remedy`.
        On OpenCL, its `device` has the `launches`, `gap_seconds`, `upload_seconds` and `download_seconds` of a run.
        """
        from tensorkiln.diagnostics.profiling.profiler import record

        specialization, feeds = self.specializer.resolve(feeds)
        return record(specialization.executable, feeds, seconds)

    def trace(self, feeds: Mapping[str, Any], keep: Sequence[str] = (), *, every_node: bool = False) -> Trace:
        """Runs the model, and says where the first NaN, infinity or collapse to zeros comes from.

        The result's `first_bad` is None, or has a `kind`, a `cause`, a `message`, the `origins` of the dispatch in
        which it shows, and the source `node` at fault. A model from `kiln.load` can name only the dispatch.

        Args:
            feeds: The inputs, as for `run`.
            keep: Names of tensors in the source, whose values the result's `tensors` will hold.
            every_node: Whether to check the results that no dispatch stores as well, by running the model in NumPy.
        """
        return self.specializer.tracer(feeds).trace(keep, every_node=every_node)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a `.kiln` file, which `kiln.load` opens with no compiling."""
        specializer, provenance = self.specializer, self.specializer.provenance
        if specializer.dependence:
            raise ArtifactError(f"the model cannot be saved: {specializer.dependence.explain()}")
        if not isinstance(path, str | os.PathLike):
            raise ArtifactError(f"save takes the path of a .kiln file, but this is of type {type(path).__name__}.")
        sources = provenance.paths if provenance else []
        save_artifact(specializer.executable.artifact, path, specializer.config, sources, is_fresh=bool(provenance))

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, ports)) or "nothing" for ports in (self.inputs, self.outputs))
        return f"<tensorkiln.Model from {inputs} to {outputs}>"

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        from tensorkiln.api.pickle import reduce_specializer

        return _restore, (*reduce_specializer(self.specializer, int(protocol)), self._convention)

    def __copy__(self) -> Self:
        """It shares the code and the weights, which never change, and the sequence of random numbers."""
        duplicate = object.__new__(type(self))
        vars(duplicate).update(vars(self), metadata=dict(self.metadata))
        return duplicate

    def __deepcopy__(self, memo: object) -> Self:
        return self.__copy__()


def _restore(restore: Callable[..., Specializer], state: Sequence[Any], convention: CallingConvention | None) -> Model:
    return Model(restore(*state), convention)
